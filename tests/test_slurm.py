"""Batch jobs run on stand-ins for SLURM, and nothing reaches a real cluster."""

import json
import os
import sys

import pytest
from helpers.commands import save
from helpers.processes import posix_only
from score_cases import free_port

from samedevice.slurm import allocation, hostlist, options, submission
from samedevice.slurm.allocation import Shape
from samedevice.slurm.options import SlurmError
from samedevice.slurm.script import Script

DDP = """
import os, torch, torch.distributed as dist
rank, size, local = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "LOCALID"))
dist.init_process_group("nccl", rank=rank, world_size=size)
torch.cuda.set_device(local)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.arange(32.0).view(8, 4)[rank::size].cuda()).mean().backward()
optimizer.step()
dist.destroy_process_group()
"""
SHOW = "echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $(hostname -i) $CUDA_VISIBLE_DEVICES"


def printed(run):
    return [line for line in run.stdout.splitlines() if not line.startswith("Submitted batch job")]


@pytest.fixture
def batch(cli, tmp_path):
    """Saves a script with these #SBATCH options as job.sh, and rehearses it."""

    def run(directives, body, *words, command="run", **keywords):
        head = "".join(f"#SBATCH {option}\n" for option in directives.split())
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{head}{body}\n")
        return cli(command, "--json", "report.json", *(words or ["sbatch", "job.sh"]), **keywords)

    return run


@pytest.fixture
def training(batch, tmp_path):
    def run(directives, source, *words, launcher="srun python", **keywords):
        save(tmp_path / "train.py", source)
        head = "$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)"
        body = f"export MASTER_ADDR={head} MASTER_PORT={free_port()}\n{launcher} train.py\necho done"
        return batch(directives, body, *words, **keywords)

    return run


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("", Shape(1, 1, None)),
        ("-N2 --ntasks-per-node 4 --gres=gpu:a100:4", Shape(2, 8, 4)),
        ("--nodes=2-4 --tasks-per-node=1 --gpus-per-node=v100:2,t4:1", Shape(2, 2, 3)),
        ("-n 6 --ntasks-per-node=3 --gpus-per-task=1", Shape(2, 6, 3)),
        ("-G 4 --gpus-per-task=2", Shape(1, 2, 4)),
        ("--gpus=8 --gpus-per-node=4", Shape(2, 2, 4)),
        ("--gres=tmp:10G,gpu", Shape(1, 1, 1)),
        ("--gres=gpu:a100", Shape(1, 1, 1)),
        ("--gres gres/gpu:3g.20gb:2 --ntasks-per-gpu=2", Shape(1, 4, 2)),
        ("-n2 --tres-per-task=cpu=4,gres/gpu=2", Shape(1, 2, 4)),
        ("--gres=lscratch:10 --exclusive=user -lK1 --part gpu -w n[1-3]", Shape(3, 3, None)),
        ("-N 4 -n 2", Shape(2, 2, None)),
    ],
)
def test_the_options_give_the_nodes_tasks_and_gpus(text, shape):
    given, rest = options.parse("srun", [*text.split(), "python", "-n", "9"])
    assert (allocation.shape_of(given), rest) == (shape, ["python", "-n", "9"])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("--nodes=$NODES", "--nodes must be a whole number"),
        ("--gres=gpu:<count>", "must end in a number of GPUs"),
        ("--gpu=2", "job.sh:2: the option --gpu is ambiguous"),
        ("--job-name=two words", "job.sh:2: 'words' is no option"),
        ("--nodes", "needs a value"),
        ("-N1 -n8 --ntasks-per-node=2", "is more than"),
        ("hetjob", "heterogeneous"),
    ],
)
def test_a_wrong_option_is_named(line, error, tmp_path):
    save(tmp_path / "job.sh", f"#!{sys.executable}\n#SBATCH {line}\n")
    with pytest.raises(SlurmError, match=error):
        submission.of_sbatch({}, [str(tmp_path / "job.sh")]).check()


def test_only_the_lines_before_the_first_command_count():
    lines = ["#!/bin/bash", "", "#SBATCH\t-J 'a b' # it's a name", "##SBATCH -N3", "# SBATCH -N4", "ls", "#SBATCH -N5"]
    script = Script("job.sh", "\r\n".join(lines).encode("utf-8-sig"))
    assert script.options() == ({"job-name": "a b"}, [])
    assert ["Windows line breaks" in script.warnings()[0], script.warnings()[1][:9]] == [True, "job.sh:7:"]


def test_lists_of_hosts_and_types_of_gpu():
    assert hostlist.expand("a[08-10,3],b[1-2]x[5]") == ["a08", "a09", "a10", "a3", "b1x5", "b2x5"]
    cards = [allocation.card({"gres": f"gpu:{kind}:1"}) for kind in ("tesla_v100", "A100_40GB", "rtx_4090", "a1000")]
    assert cards == ["v100", "a100-40gb", "rtx4090", None]


@posix_only
@pytest.mark.parametrize("words", [["sbatch", "job.sh", "a b"], ["bash", "-c", "cd . && bash -u job.sh 'a b'"]])
@pytest.mark.slow
def test_each_task_gets_its_node_and_gpus(batch, words):
    body = f"""
        module load cuda
        echo "$1" $SLURM_NNODES $SLURM_TASKS_PER_NODE $SLURM_MEM_PER_NODE $X $(scontrol show hostnames)
        srun bash -c '{SHOW}' | sort
        srun --ntasks-per-node=1 --gres=gpu:2 bash <<< '{SHOW}' | sort
        srun -N1 -n1 -w 127.0.0.2 bash -c '{SHOW}; nvidia-smi -L | cut -c 8-15'
    """
    run = batch("-N2 --ntasks-per-node=2 --gres=gpu:t4:2 --gpus-per-task=1 --mem=2G --export=ALL,X=y", body, *words)
    assert printed(run) == [
        "a b 2 2(x2) 2048 y 127.0.0.1 127.0.0.2",
        *("0/4 0 127.0.0.1 0", "1/4 1 127.0.0.1 1", "2/4 0 127.0.0.2 0", "3/4 1 127.0.0.2 1"),
        *("0/2 0 127.0.0.1 0,1", "1/2 0 127.0.0.2 0,1"),
        *("0/1 0 127.0.0.2 0", "Tesla T4", "Tesla T4"),
    ], run.stderr
    assert len(run.report["gpus"]) == 4 and any("`module` loaded nothing" in entry for entry in run.unchecked)


@posix_only
def test_steps_that_run_together_get_different_gpus(batch):
    wait = "touch $SLURM_TMPDIR/$SLURM_STEP_ID; until [ -e $SLURM_TMPDIR/0 -a -e $SLURM_TMPDIR/1 ]; do sleep 0.1; done"
    step = f"srun --exact -n1 --gres=gpu:1 bash -c '{wait}; echo $CUDA_VISIBLE_DEVICES'"
    assert sorted(printed(batch("-n2 --gres=gpu:2", f"{step} & {step} & wait"))) == ["0", "1"]


@posix_only
def test_the_count_of_the_user_resizes_the_job(batch):
    body = "srun bash -c 'echo $SLURM_NTASKS_PER_NODE $CUDA_VISIBLE_DEVICES'"
    run = batch("-N16 --ntasks-per-node=8 --gres=gpu:8", body, "--gpus", "2", "sbatch", "-N1", "job.sh")
    assert printed(run) == ["2 0,1"] * 2 and "asks for 8 GPUs on each node, but --gpus" in run.report["warnings"][0]
    assert "make it smaller" in batch("-N16 --ntasks-per-node=8 --gres=gpu:8", body).stderr


@posix_only
def test_srun_inside_a_real_job_takes_its_size(cli):
    real = {"SLURM_JOB_NUM_NODES": "1", "SLURM_NTASKS": "2", "SLURM_GPUS_ON_NODE": "3"}
    assert sorted(printed(cli("run", "srun", "bash", "-c", SHOW, env=real))) == [
        "0/2 0 127.0.0.1 0,1,2",
        "1/2 1 127.0.0.1 0,1,2",
    ]


@posix_only
def test_arrays_and_jobs_that_jobs_submit(batch, tmp_path):
    body = """
        sbatch --dependency=afterok:$SLURM_JOB_ID --wrap "echo after $SLURM_ARRAY_TASK_ID" > /dev/null
        sbatch job.sh > /dev/null
        echo task $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT
    """
    run = batch("--array=1-19:2%3 --output=%A.out", body)
    assert printed(run) == ["task 1 of 10", "after 1", "task 19 of 10", "after 19"]
    assert "only 1 and 19 ran" in run.unchecked[0] and "submits itself again" in run.unchecked[1]
    assert os.listdir(tmp_path) == ["job.sh"]


@posix_only
def test_a_script_that_sbatch_would_refuse_runs_with_a_warning(cli, tmp_path):
    (tmp_path / "job.slurm").write_bytes(b"#!/bin/bash\r\n#SBATCH -n 2\r\n\r\nsrun \\\r\n echo hello\r\n")
    run = cli("run", "job.slurm")
    assert run.stdout == "hello\nhello\n" and "the real sbatch refuses" in run.stderr
    save(tmp_path / "job.slurm", "#SBATCH -n 2\n#SBATCH --account=your account\nsrun echo hello")
    run = cli("run", "job.slurm")
    assert run.stdout == "hello\nhello\n" and "job.slurm:2: 'account' is no option" in run.stderr
    assert (run := cli("run", "sbatch", "job.slurm")).code == 2 and "job.slurm:2" in run.stderr
    save(tmp_path / "job.slurm", "#SBATCH -n 2\nsrun echo hello")
    assert (run := cli("run", "sbatch", "job.slurm")).code == 2 and "first line must be" in run.stderr


@posix_only
@pytest.mark.warm
def test_what_slurm_refuses_or_hides_is_not_clean(rehearse, tmp_path):
    save(
        tmp_path / "all.sh",
        """
        python train.py
        first=$(sbatch --parsable --wrap 'exit 4')
        sbatch -d afterok:$first --wrap 'echo ran'
        salloc -N1 srun -N2 true
        srun no-such-program
        true
        """,
    )
    run = rehearse("import torch\ntorch.ones(1).cuda()", "bash", "all.sh")
    assert run.code == 3 and "ran\n" not in run.stderr and "afterok was not met" in run.unchecked[0]
    assert run.report["doubts"] == [
        "the job of the command of --wrap exited with status 4",
        "srun failed: the step asks for 2 nodes, and the job has 1",
        "srun failed: cannot start 'no-such-program': No such file or directory",
    ]


@posix_only
@pytest.mark.parametrize("on_path", [True, False])
@pytest.mark.slow
def test_nothing_reaches_the_real_commands(cli, tmp_path, tmp_path_factory, on_path):
    real = tmp_path_factory.mktemp("slurm")
    for name in ("sbatch", "srun", "salloc", "scancel", "scontrol"):
        save(real / name, f'#!/bin/sh\necho {name} "$(cat "$SLURM_CONF")" >> {real}/calls\n')
        (real / name).chmod(0o755)
    calls = [["sbatch", "--wrap", "echo python"], [f"{real}/scancel", "1"]]
    text = f"""
        export PATH={real}:$PATH
        X=1 srun echo bash; {real}/salloc echo absolute; id=$(sbatch --parsable --wrap 'scontrol requeue 1')
        scancel $id
        python -c 'import subprocess; [subprocess.run(call, env={{}}) for call in {json.dumps(calls)}]' 2>&1 | tail -1
        echo 1 | xargs {real}/scancel
    """
    save(tmp_path / "all.sh", text)
    variables = {"PATH": f"{real}{os.pathsep}{os.environ['PATH']}"} if on_path else {}
    assert cli("run", "bash", "all.sh", env=variables).stdout == "bash\nabsolute\npython\n"
    assert printed(cli("run", f"{real}/sbatch", "--wrap", "srun echo command", env=variables)) == ["command"]
    # The one call that no hook sees has no controller to turn to.
    assert (real / "calls").read_text() == "scancel # A rehearsal by samedevice has no cluster.\n"


@posix_only
@pytest.mark.warm
def test_ranks_on_different_nodes_do_not_share_a_gpu(training):
    run = training("--nodes=2 --ntasks-per-node=1 --gres=gpu:1", DDP)
    run.assert_clean()
    assert [gpu["used"] for gpu in run.report["gpus"]] == [True, True]


@posix_only
@pytest.mark.warm
@pytest.mark.parametrize(
    ("directives", "mistake", "rule", "says"),
    [
        ("-n8 --gres=gpu:8", ("set_device(local)", "set_device(0)"), "shared-gpu", "same GPU"),
        ("-n2 --gpus-per-task=1", ("", ""), "invalid-device", "only its own 1 GPU"),
        ("-N2 --gres=gpu:1", ("set_device(local)", "set_device(rank)"), "invalid-device", "by SLURM_LOCALID"),
        ("-n2 --gres=gpu:2", ("rank=rank, ", ""), "missing-launcher", "srun does not set RANK"),
    ],
)
@pytest.mark.slow
def test_a_mistake_under_srun_is_explained_in_its_terms(training, directives, mistake, rule, says):
    smaller = ["--gpus", "2"] if "gpu:8" in directives else []
    run = training(directives, DDP.replace(*mistake), *smaller, "sbatch", "job.sh")
    finding = run.report["findings"][0]
    assert run.rules == [rule] and says in f"{finding['message']} {finding['fix']}", run.stderr


@posix_only
@pytest.mark.warm
@pytest.mark.exhaustive
@pytest.mark.parametrize("through_torchrun", [False, True])
def test_a_rerun_has_one_node_and_one_task(training, through_torchrun):
    source = DDP + "assert size == 1\n"
    launcher = "srun python"
    if through_torchrun:
        launcher = "srun torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT"
        source = source.replace('f"SLURM_{name}"', "name").replace('"PROCID", "NTASKS"', '"RANK", "WORLD_SIZE"')
        source = source.replace('"LOCALID"', '"LOCAL_RANK"')
    run = training("-N2 --gres=gpu:1", source, launcher=launcher)
    assert run.rules == ["fails-only-on-gpus"] and "not on one GPU" in run.stderr, run.stderr


@posix_only
@pytest.mark.warm
@pytest.mark.exhaustive
def test_compare_and_fix_take_a_batch_job(training, tmp_path):
    directives = "--ntasks-per-node=2 --gres=gpu:2"
    run = training(directives, DDP, command="compare")
    run.assert_clean()
    assert run.report["comparison"]["gpus"] == [1, 2]
    faulty = DDP.replace("torch.cuda.set_device(local)\n", "")
    run = training(directives, faulty, "--apply", "bash", "job.sh", command="fix")
    assert run.code == 0 and "set_device" in (tmp_path / "train.py").read_text(), run.stderr
