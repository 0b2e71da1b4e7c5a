"""Every process and command of a job is accounted for, or the run is not clean."""

import sys
import textwrap

import pytest
from helpers.commands import call, save
from helpers.processes import posix_only

pytestmark = posix_only

STEP = """
import multiprocessing, os, signal, subprocess, sys, time
import torch

def step():
    model = torch.nn.Linear(4, 2).cuda()
    model(torch.ones(3, 4).cuda()).sum().backward()
"""


def program(text):
    return STEP + textwrap.dedent(text)


def assert_doubt(run, text):
    assert run.code == 3 and any(text in doubt for doubt in run.report["doubts"]), run.stderr


@pytest.fixture
def script(rehearse, tmp_path):
    """Rehearses a shell script beside a train.py that works."""

    def run(text, source="step()", shell="bash"):
        save(tmp_path / "job.sh", text)
        return rehearse(program(source), shell, "job.sh")

    return run


@pytest.mark.warm
@pytest.mark.parametrize(
    "line",
    [
        "no-such-launcher python train.py",
        "no-such-launcher python train.py 2> /dev/null || true",
        "/no/such/python train.py | cat",
        "run() { ./no-such.sh; echo ran; }; run",
        "nohup no-such-launcher",
    ],
)
@pytest.mark.slow
def test_a_command_that_cannot_start_is_named_with_its_line(script, line):
    assert_doubt(script(f"python train.py\n{line}\necho done"), "at job.sh:2 was not found")


@pytest.mark.warm
def test_a_command_that_cannot_start_is_seen_in_a_plain_sh_script(script):
    assert_doubt(script("python train.py\nno-such-launcher python other.py\ntrue", shell="sh"), "at job.sh:2 was not")


@pytest.mark.warm
def test_a_silenced_probe_for_a_command_is_only_listed(script):
    run = script("no-such-module load cuda 2> /dev/null || true\ncommand -v no-such-launcher\npython train.py")
    run.assert_clean()
    assert run.unchecked == ["the command `no-such-module load cuda` at job.sh:1 was not found or could not start"]


def test_bash_behaves_as_it_does_without_us(cli, tmp_path):
    save(tmp_path / "own.bash", "FROM_USER=yes")
    text = """
        set -eux -o pipefail
        echo one two; echo "$_ $FROM_USER"
        false || echo "$?"
        { false | true; } || echo "${PIPESTATUS[*]}"
        kill -0 99999999 || echo "$?"
        no-such-command || echo "$?"
        for i in 1 2 3 4 5; do nvidia-smi --version > /dev/null 2>&1 || true; done
    """
    save(tmp_path / "job.sh", text)

    variables = {"BASH_ENV": str(tmp_path / "own.bash")}
    plain, ours = call(tmp_path, "bash", "job.sh", env=variables), cli("run", "bash", "job.sh", env=variables)
    assert ours.stdout == plain.stdout == "one two\ntwo yes\n1\n1 0\n1\n127\n"

    def trace(run):
        return [line for line in run.stderr.splitlines() if line.startswith("+") and line != "+ true"]

    assert trace(ours) == trace(plain)


@pytest.mark.warm
def test_our_nvidia_smi_survives_a_reader_that_stops_early(script):
    query = "nvidia-smi --query-gpu=name --format=csv,noheader | head -n 1"
    script(f"set -e -o pipefail\nexport PYTHONUNBUFFERED=1\n{query}\n{query}\npython train.py").assert_clean()


@pytest.mark.parametrize(
    ("line", "ending", "doubt"),
    [
        ("python train.py | cat", "sys.exit(4)", "exited with status 4"),
        ("python train.py || true", "raise SystemExit(5)", "exited with status 5"),
        ("python train.py; true", "os.kill(os.getpid(), signal.SIGKILL)", "`python train.py` was killed"),
        ("python train.py; python typo.py; true", "", "`python typo.py` exited with status 2"),
    ],
)
@pytest.mark.slow
def test_a_failure_that_the_shell_hides_is_not_clean(script, line, ending, doubt):
    assert_doubt(script(line, f"step()\n{ending}"), doubt)


@pytest.mark.slow
def test_statuses_that_mean_no_failure_are_clean(script):
    source = """
        step()
        if not os.path.exists("requeued"):
            open("requeued", "w").close()
            sys.exit(99)
        try:
            sys.exit(1)
        except SystemExit:
            pass
    """
    text = """
        python -c "import sys, torch; sys.exit(torch.cuda.device_count() < 8)" || echo few
        python -c "import time; time.sleep(600)" &
        until python train.py; do :; done
        kill %1
    """
    script(text, source).assert_clean()


@pytest.mark.warm
def test_a_job_in_the_background_is_waited_for(script):
    source = "step()\nif sys.argv[1:]:\n    torch.ones(2).cuda() + torch.ones(2)"
    run = script("python train.py\n(sleep 2; nohup python train.py late) > /dev/null 2>&1 &", source)
    assert run.rules == ["created-on-cpu"], run.stderr


@pytest.mark.slow
def test_what_never_ends_in_the_background_is_named(script):
    run = script("python train.py\n(sleep 600; python train.py) > /dev/null 2>&1 &")
    assert_doubt(run, "`bash job.sh` was still running in the background")
    assert any("`sleep 600`" in line for line in run.unchecked)


@pytest.mark.parametrize(
    "start", ["subprocess.run(command, env={'A': 'b'})", "os.environ.clear(); os.execve(command[0], command, {})"]
)
@pytest.mark.slow
def test_a_child_with_its_own_environment_has_the_gpus(rehearse, start):
    source = f"""
        step()
        command = [sys.executable, __file__, "child"]
        if sys.argv[1:]:
            torch.ones(2).cuda() + torch.ones(2)
        {start}
    """
    assert rehearse(program(source)).rules == ["created-on-cpu"]


@pytest.mark.slow
def test_a_python_that_escapes_is_named(script):
    run = script(f"python train.py\nenv -i {sys.executable} -c 'import torch, time; time.sleep(1)'")
    assert_doubt(run, "ran without virtual GPUs")


@pytest.mark.slow
def test_workers_that_are_ended_while_they_wait_are_clean(rehearse):
    source = """
        def serve(requests, answers):
            while True:
                answers.put(torch.ones(requests.get()).cuda().sum().item())

        def work(size):
            return torch.ones(size).cuda().sum().item()

        context = multiprocessing.get_context("fork")
        requests, answers = context.Queue(), context.Queue()
        context.Process(target=serve, args=(requests, answers), daemon=True).start()
        requests.put(3)
        with context.Pool(3) as pool:
            print(answers.get(), pool.map(work, [1, 2]))
        manager = context.Manager()
        subprocess.run(["true"], preexec_fn=os.setsid)
        loader = torch.utils.data.DataLoader(range(99), num_workers=1, persistent_workers=True)
        batches = iter(loader)
        next(batches)
    """
    rehearse(program(source)).assert_clean()


@pytest.mark.parametrize(
    ("method", "wait", "doubt"),
    [("fork", "started.wait()", "before it had finished"), ("spawn", "pass", "before it had started train()")],
)
@pytest.mark.slow
def test_a_worker_that_is_ended_at_work_is_not_clean(rehearse, method, wait, doubt):
    source = f"""
        def train(started):
            step()
            started.set()
            time.sleep(600)

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            started = context.Event()
            worker = context.Process(target=train, args=(started,))
            worker.start()
            {wait}
            worker.terminate()
            step()
    """
    assert_doubt(rehearse(program(source)), doubt)


@pytest.mark.warm
def test_events_that_cannot_be_written_are_missed(rehearse):
    source = """
        import resource, threading
        step()
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, before[1]))  # as on a full disk
        thread = threading.Thread(target=lambda: torch.ones(2).cuda() + torch.ones(2))
        thread.start()
        thread.join()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    """
    assert_doubt(rehearse(program(source)), "could not report all that it did")


@pytest.mark.slow
def test_ranks_that_are_never_joined_are_not_clean(rehearse):
    source = """
        def train(rank):
            step()

        if __name__ == "__main__":
            step()
            torch.multiprocessing.spawn(train, nprocs=2, join=False, daemon=True)
    """
    assert_doubt(rehearse(program(source)), "before it had started train()")
