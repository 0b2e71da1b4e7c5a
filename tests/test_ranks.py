"""Jobs of several processes: correct ones, hangs, and ranks that die."""

import time

import pytest
from helpers.paths import JOBS
from helpers.processes import gone, posix_only
from helpers.ranks import START, accelerate_launch, torchrun
from score_cases import free_port


@pytest.mark.warm
@pytest.mark.slow
def test_nccl_accepts_and_refuses_and_a_slow_rank_is_no_hang(cli):
    # It sends GPU tensors as objects, and gathers onto GPU 0, on purpose.
    run = cli("run", "--ignore", "memory-on-other-gpu", "--json", "report.json", *torchrun(3), JOBS / "nccl.py")
    run.assert_clean()
    assert (run.stdout, run.report["covered"]["processes"], run.unchecked) == ("ok\n", 3, [])


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (2, "ddp ddp-hook zero sync-batch-norm"),
        (2, "fsdp1"),
        (3, "fsdp1-offload"),
        (3, "fsdp2 fsdp2-offload fsdp2-bf16"),
        (4, "tensor-parallel two-dimensions"),
    ],
)
def test_strategies_reach_the_weights_of_one_process(cli, ranks, names):
    run = cli("run", "--json", "report.json", *torchrun(ranks), JOBS / "strategies.py", *names.split())
    run.assert_clean()
    assert (run.stdout.split()[::2], run.unchecked) == (names.split(), [])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "framework",
    ["trainer", *(pytest.param(name, marks=pytest.mark.warm) for name in ("accelerate", "lightning", "fabric"))],
)
def test_frameworks_are_clean(cli, framework, strategy):
    launcher = {"accelerate": accelerate_launch(), "trainer": torchrun(2)}.get(framework, [])
    run = cli("run", "--json", "report.json", *launcher, JOBS / "frameworks.py", framework, strategy)
    run.assert_clean()
    assert (run.report["covered"]["processes"], run.report["covered"]["saving"], run.unchecked) == (
        2,
        True,
        [],
    )


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "test_script",
        "test_ops",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("test_sync", "test_distributed_data_loop")),
    ],
)
def test_accelerates_own_multi_gpu_tests(cli, name):
    run = cli("run", "--json", "report.json", *accelerate_launch(), "-m", f"accelerate.test_utils.scripts.{name}")
    run.assert_clean()
    assert run.report["covered"]["processes"] >= 2


@pytest.mark.slow
def test_spawned_ranks_are_clean(rehearse):
    source = f"""
        import torch, torch.distributed as dist

        def work(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), [rank])
            model(torch.full((1, 1), 2.0 * rank)).backward()
            assert model.module.weight.grad.item() == 1
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=torch.cuda.device_count())
        """
    run = rehearse(source)
    run.assert_clean()
    assert run.report["covered"]["processes"] == 2


@posix_only
@pytest.mark.slow
def test_two_nodes_from_a_shell_script_each_have_their_gpus(rehearse, tmp_path):
    node = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    (tmp_path / "run.sh").write_text(f"{node} 1 train.py &\n{node} 0 train.py\nwait\n")
    run = rehearse(START + "dist.all_reduce(x)\nassert x.tolist() == [2, 2]", "--gpus", "1", "run.sh")
    run.assert_clean()


@pytest.mark.slow
def test_a_hang_ends_within_five_seconds_and_leaves_nothing(rehearse):
    body = (
        "print(f'{os.getpid()} {time.time()}\\n', end='', flush=True)\ndist.barrier() if rank else dist.broadcast(x, 0)"
    )
    run = rehearse(
        START + "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + body, "--no-rerun", *torchrun(2), "train.py"
    )
    pids, times = zip(*map(str.split, run.stdout.splitlines()), strict=True)
    assert time.time() - max(map(float, times)) < 5
    assert (run.code, run.report["outcome"], run.rules) == (1, "hung", ["collective-mismatch"])
    assert "rank 0: waiting in broadcast" in run.stderr and "rank 1: waiting in barrier" in run.stderr
    assert gone(pids)


HANGS = {
    "dtypes": ("dist.all_reduce(x.double() if rank else x)", "collective-mismatch", "float32 against [2] float64"),
    "asynchronous": (
        "dist.all_reduce(x[rank:], async_op=True).wait()",
        "collective-mismatch",
        "[2] float32 against [1]",
    ),
    "message sizes": (
        "dist.recv(x[1:], 0) if rank else dist.send(x, 1)",
        "collective-mismatch",
        "rank 1: waiting in recv",
    ),
    "two groups": (
        "groups = [None, dist.new_group()]\nfor group in groups[::-1] if rank else groups:\n"
        "    dist.all_reduce(x, group=group)",
        "collective-cycle",
        "ranks 0, 1: waiting in all_reduce",
    ),
    "nccl and gloo": (
        "host = dist.new_group(backend='gloo')\ndist.barrier(host) if rank else dist.barrier()",
        "collective-cycle",
        "waiting in barrier",
    ),
    "fsdp state_dict": (
        "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
        "model = FSDP(torch.nn.Linear(2, 2).cuda())\nif rank == 0:\n    model.state_dict()",
        "missing-collective",
        "inside state_dict()",
    ),
    "ddp forward on one rank": (
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1).cuda())\n"
        "if rank == 0:\n    model(x[:, None])\ndist.barrier()",
        "collective-mismatch",
        "takes this branch",
    ),
    "skipped step": (
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())\nfor step in range(3):\n"
        "    if x.device.index == step:\n        continue\n    model(x).backward()\n    dist.all_reduce(x * step)\n"
        "    if step == 0 and x.device.index:\n        break",
        "missing-collective",
        "takes this branch",
    ),
    "iterable dataset": (
        "class Rows(torch.utils.data.IterableDataset):\n    def __iter__(self):\n"
        "        return iter(range(3 + 2 * rank))\n"
        "for _ in torch.utils.data.DataLoader(Rows()):\n    dist.all_reduce(x)",
        "uneven-batches",
        "at least 4 batches against 3 on rank 0",
    ),
}


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize("name", HANGS)
def test_hangs_are_explained(rehearse, name):
    body, rule, words = HANGS[name]
    run = rehearse(START + body, *torchrun(2), "train.py")
    assert (run.report["outcome"], run.rules) == ("hung", [rule]), run.stderr
    assert words in run.stderr


@pytest.mark.warm
def test_equal_findings_merge_and_the_first_real_failure_leads(rehearse):
    run = rehearse(START + "dist.barrier()\nx + torch.ones(2)", *torchrun(2), "train.py")
    (finding,) = run.report["findings"]
    assert finding["rule"] == "created-on-cpu" and set(finding["ranks"]) <= {0, 1} and finding["ranks"]
    assert [failure["type"] for failure in run.report["failures"]][-2:] == ["RuntimeError", "ChildFailedError"]


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "words"), [("os.getpid()", "killed by SIGKILL"), ("os.getppid()", "killed by SIGKILL")]
)
def test_a_killed_rank_or_launcher_leaves_a_report_and_no_process(rehearse, victim, words):
    body = "os.write(1, b'%d ' % os.getpid())\ndist.barrier()\n"
    body += f"if rank:\n    os.kill({victim}, 9)\n    time.sleep(300)\ndist.barrier()"
    run = rehearse(START + body, *torchrun(2), "train.py")
    assert (run.code, run.report["outcome"], run.rules) == (3, "crashed", [])
    assert words in run.stderr
    assert len(run.stdout.split()) == 2 and gone(run.stdout.split())


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "words"), [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "rank 1 was killed")]
)
def test_a_dead_rank_is_no_hang_when_no_launcher_notices(rehearse, tmp_path, ending, words):
    (tmp_path / "run.sh").write_text("for n in 0 1; do RANK=$n LOCAL_RANK=$n python train.py & done\nwait\n")
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run = rehearse(START + f"dist.barrier()\nif rank:\n    {ending}\ndist.barrier()", "run.sh", env=env)
    assert (run.code, run.report["outcome"], run.rules) == (3, "crashed", [])
    assert words in run.stderr.splitlines()[-3]


@pytest.mark.exhaustive
@pytest.mark.parametrize("attempt", range(30))
def test_no_flake_at_exit(cli, attempt):
    cli("run", "--json", "report.json", *torchrun(2), JOBS / "strategies.py", "ddp").assert_clean()
