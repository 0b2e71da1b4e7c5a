"""samedevice run as a command: what the program sees, how it ends, and wrong usage."""

import json
import os
import signal
import subprocess
import sys
import time
import venv

import pytest
from helpers.processes import gone, posix_only

import samedevice

ON_GPU = "import torch\ntorch.ones(1).cuda()\n"
MISMATCH = "import torch\nx = torch.ones(2)\nx + torch.ones(2).cuda()\n"
SLEEPS = """
import os, signal, subprocess, sys, time, torch
torch.nn.Linear(1, 1).cuda()(torch.ones(1, 1).cuda())
stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(300)"
child = subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True)
print(os.getpid(), child.pid, flush=True)
time.sleep(300)
"""


def test_program_sees_what_it_would_without_us(rehearse, tmp_path):
    source = ON_GPU + "import os, sys\nprint([__name__, sys.argv, sys.path[0], os.getcwd(), input()])"
    run = rehearse(source, "train.py", "--gpus", "x y", "--", "-h", stdin="typed\n")
    run.assert_clean()
    assert (
        run.stdout
        == f"{['__main__', ['train.py', '--gpus', 'x y', '--', '-h'], str(tmp_path), str(tmp_path), 'typed']}\n"
    )


def test_report_follows_the_contract(rehearse):
    run = rehearse(MISMATCH)
    assert (run.code, run.report["schema"], run.report["verdict"], run.report["outcome"]) == (
        1,
        1,
        "findings",
        "crashed",
    )
    (failure,) = run.report["failures"]
    assert (failure["type"], failure["file"], failure["line"], failure["rank"]) == ("RuntimeError", "train.py", 3, 0)
    assert (run.rules, run.lines, run.report["findings"][0]["severity"]) == (["created-on-cpu"], [3, 2], "error")
    assert [(gpu["index"], gpu["peak_bytes"]) for gpu in run.report["gpus"]] == [(0, 512), (1, 0)]
    assert "\x1b" not in run.stderr


@pytest.mark.warm
def test_coverage_is_the_last_thing_said(rehearse):
    run = rehearse("""
        import torch
        model = torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(5, 2)).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "model.pt")
    """)
    covered, verdict = run.stderr.splitlines()[-2:]
    assert covered == "covered: 2 of 2 GPUs, 1 process, 3 optimizer steps, saving; not reached: evaluation, loading"
    assert verdict.startswith("clean in ")
    assert [gpu["samples"] for gpu in run.report["gpus"]] == [9, 6]


@pytest.mark.slow
def test_tracebacks_and_warnings_show_none_of_our_frames(rehearse):
    run = rehearse("""
        import threading, traceback, torch
        torch.tensor(torch.ones(1).cuda())
        def fail():
            torch.nn.functional.embedding(torch.tensor([0]), torch.ones(1, 1).cuda())
        try:
            fail()
        except RuntimeError:
            traceback.print_exc()
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
        fail()
    """)
    assert os.path.dirname(samedevice.__file__) not in run.stderr
    assert "train.py:2: UserWarning" in run.stderr
    assert run.stderr.count("in embedding") == run.stderr.count("Traceback") == 3
    assert "handle_torch_function" not in run.stderr


@posix_only
@pytest.mark.parametrize("script", ["export PYTHONPATH=.\npython -m train\necho done\n", "python train.py &\n"])
@pytest.mark.slow
def test_faults_are_found_through_a_shell_script(rehearse, tmp_path, script):
    (tmp_path / "run.sh").write_text(script)
    run = rehearse(MISMATCH, "run.sh")
    assert (run.code, run.lines) == (1, [3, 2])


@pytest.mark.warm
def test_a_finding_spans_files_and_looks_through_libraries(rehearse, tmp_path):
    (tmp_path / "data.py").write_text("import torch\n\ndef rows():\n    return torch.ones(2, 3)\n")
    run = rehearse(
        "import torch, data\nmodel = torch.nn.Sequential(torch.nn.Linear(3, 1)).cuda()\nmodel(data.rows())\n"
    )
    (finding,) = run.report["findings"]
    assert [(place["file"], place["line"]) for place in (finding["location"], finding["causes"][0])] == [
        ("train.py", 3),
        ("data.py", 4),
    ]


@pytest.mark.parametrize(
    "ending",
    [
        "sys.excepthook = lambda *error: print('oops')\nfail()",
        "try:\n    fail()\nexcept Exception:\n    sys.exit(1)",
    ],
    ids=["own hook", "exit in handler"],
)
@pytest.mark.slow
def test_a_crash_is_seen_however_the_program_reports_it(rehearse, ending):
    run = rehearse("import sys, torch\ndef fail():\n    torch.ones(2) + torch.ones(2).cuda()\n" + ending)
    assert (run.code, run.lines[0]) == (1, 3)


@pytest.mark.parametrize(
    ("source", "outcome", "reason"),
    [
        (ON_GPU + "1 / 0", "crashed", "train.py:3 for a reason that no rule explains: ZeroDivisionError"),
        ("raise SystemExit(4)", "crashed", "exited with status 4"),
        ("import torch\ntorch.ones(1)", "passed", "never put a tensor on a GPU"),
        ("print()", "passed", "never imported torch"),
        (ON_GPU + "torch.cuda.CUDAGraph()", "unsupported", "needs CUDA graphs at train.py:3"),
        ("import flash_attn.layers.rotary", "unsupported", "needs a part of flash-attn"),
        ("import apex", "unsupported", "torch.autocast"),
        (
            ON_GPU + "torch._cudnn_init_dropout_state(0.1, True, 0, dtype=torch.uint8, device='cuda')",
            "unsupported",
            "not emulated",
        ),
    ],
)
@pytest.mark.slow
def test_what_is_not_checked_is_inconclusive(rehearse, source, outcome, reason):
    run = rehearse(source, "--no-rerun", "train.py")
    assert (run.code, run.report["verdict"], run.report["outcome"], run.rules) == (3, "inconclusive", outcome, [])
    assert reason in run.stderr


@pytest.mark.warm
def test_a_bug_that_one_gpu_has_too_is_not_blamed_on_data_parallel(rehearse):
    run = rehearse("import torch\ntorch.nn.DataParallel(torch.nn.Linear(3, 1).cuda())(torch.ones(4, 5))")
    assert (run.code, run.rules) == (3, [])


@pytest.mark.slow
def test_timeout_gives_a_report_and_leaves_nothing(rehearse):
    run = rehearse(SLEEPS, "--timeout", "8", "train.py")
    assert (run.code, run.report["outcome"], run.report["gpus"][0]["used"]) == (3, "interrupted", True)
    assert "ran out of time" in run.stderr
    assert len(run.stdout.split()) == 2 and gone(run.stdout.split())


@posix_only
@pytest.mark.parametrize("send", ["ctrl-c", "terminate"])
@pytest.mark.slow
def test_a_signal_gives_a_report_and_leaves_nothing(tmp_path, send):
    (tmp_path / "train.py").write_text(SLEEPS)
    command = ["samedevice", "run", "--json", "report.json", "train.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        pids = job.stdout.readline().split()
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGINT) if send == "ctrl-c" else job.terminate()
        assert job.wait(30) == 3
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["outcome"], report["failures"]) == ("interrupted", [])
    assert len(pids) == 2 and gone(pids)


@pytest.mark.parametrize(
    ("words", "sentence"),
    [
        (["run"], "Name the job"),
        (["run", "missing.py"], "The script 'missing.py' does not exist."),
        (["run", "python", "-u", "missing.py"], "The script 'missing.py' does not exist."),
        (["run", "no-such-launcher"], "The command 'no-such-launcher' was not found."),
        (["run", "--gpus", "0", "x.py"], "--gpus must be a whole number from 1 to 64, not 0."),
        (["run", "--gpus", "65", "x.py"], "from 1 to 64"),
        (["run", "--gpus", "two", "x.py"], "'two' is not a valid integer"),
        (["run", "--card", "z9", "x.py"], "--card must be one of"),
        (["run", "--timeout", "0", "x.py"], "above 0"),
        (["run", "--ignore", "double-warp", "x.py"], "did you mean 'double-wrap'?"),
        (["run", "--json", "no/where.json", "x.py"], "a folder that exists"),
        (["explain", "no-such-rule"], "there is no rule"),
        (["explain", "../../cli"], "Cannot read '../../cli'"),
    ],
)
def test_wrong_usage_gets_one_sentence(cli, words, sentence):
    run = cli(*words)
    assert (run.code, len(run.stderr.splitlines())) == (2, 1)
    assert sentence in run.stderr


@posix_only
def test_a_python_without_samedevice_gets_one_sentence(rehearse, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    direct = rehearse("print()", "other/bin/python", "train.py")
    hidden = rehearse("print()", "sh", "-c", "other/bin/python train.py")
    assert (direct.code, hidden.code) == (2, 3)
    for run in (direct, hidden):
        assert len(run.stderr.splitlines()) == 1 and "samedevice is" in run.stderr


@pytest.mark.parametrize(("version", "sentence"), [("1.13.1", "too old"), ("2.13.0", "internals")])
def test_an_unsupported_torch_gets_one_sentence(rehearse, tmp_path, version, sentence):
    (tmp_path / "torch.py").write_text(f"__version__ = '{version}'")
    run = rehearse("import torch\nprint('went on')")
    assert (run.code, run.report["outcome"], run.stdout, len(run.stderr.splitlines())) == (3, "unsupported", "", 1)
    assert sentence in run.stderr


@pytest.mark.warm
@pytest.mark.slow
def test_an_ignored_crash_is_not_clean(rehearse, tmp_path):
    by_flag = rehearse(MISMATCH, "--ignore", "created-on-cpu", "train.py")
    by_comment = rehearse(MISMATCH.replace("ones(2)\n", "ones(2)  # samedevice: ignore[bare-cuda, created-on-cpu]\n"))
    (tmp_path / "pyproject.toml").write_text('[tool.samedevice]\nignore = ["created-on-cpu"]\ngpus = 3\n', "utf-8-sig")
    by_project = rehearse(MISMATCH)
    assert [(run.code, run.rules) for run in (by_flag, by_comment, by_project)] == [(3, [])] * 3
    assert len(by_project.report["gpus"]) == 3


@pytest.mark.parametrize("table", ["gpu = 2", 'gpus = "2"', 'ignore = "double-wrap"', "gpus = "])
def test_bad_settings_name_their_file(rehearse, tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(f"[tool.samedevice]\n{table}\n")
    run = rehearse("print()")
    assert run.code == 2 and "pyproject.toml" in run.stderr


@pytest.mark.warm
def test_source_is_shown_as_text(rehearse):
    run = rehearse(MISMATCH.replace("ones(2)\n", "ones(2)  # [bold red]é[/] \x1b[2J\n"), env={"FORCE_COLOR": "1"})
    assert "# [bold red]é[/]  [2J" in run.stderr and "\x1b[1;31merror" in run.stderr
    assert "31m" not in rehearse(MISMATCH, env={"FORCE_COLOR": "1", "NO_COLOR": "1"}).stderr


@posix_only
def test_nvidia_smi(cli):
    script = "nvidia-smi -L | wc -l; nvidia-smi --query-gpu=name,memory.total --format=csv,noheader -i 2"
    assert cli("run", "--gpus", "3", "--card", "T4", "sh", "-c", script).stdout.split("\n")[:2] == [
        "3",
        "Tesla T4, 15360 MiB",
    ]


def test_explain(cli):
    assert cli("explain", "double-wrap").stdout.startswith("# double-wrap (error)")
    assert "per-gpu-loss" in cli("explain").stdout


def test_nothing_is_attached_outside_a_run_and_the_command_needs_no_torch():
    code = (
        "import sys; assert 'samedevice' not in sys.modules; import samedevice.cli; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
