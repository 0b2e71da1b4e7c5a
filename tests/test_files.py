"""A rehearsal leaves the user's files as they were."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from test_command import gone, posix_only

CHANGES = """
import os, pathlib, shutil, sqlite3, sys, time
pathlib.Path("log.txt").open("a").write("more")
pathlib.Path("new é.txt").write_text("new")
pathlib.Path("best.tmp").write_text("rehearsed")
os.replace("best.tmp", "best.pt")
os.rename("runs", "runs.old")
pathlib.Path("runs.old/a/one.txt").write_text("changed after the move")
shutil.rmtree("cache")
os.makedirs("cache/deep")
pathlib.Path("cache/deep/part").write_text("truncated")
sqlite3.connect("study.db").execute("create table trials (n)").connection.commit()
assert pathlib.Path("best.pt").read_text() == "rehearsed"
"""
WAITS = "print(os.getpid(), flush=True)\nwhile not os.path.exists(sys.argv[1]):\n    time.sleep(0.02)\n"


def state(folder):
    def facts(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {str(path.relative_to(folder)): facts(path) for path in folder.rglob("*") if path.name != "train.py"}


@pytest.fixture
def before(tmp_path):
    for name in ("log.txt", "best.pt", "runs/a/one.txt", "runs/two.txt", "cache/deep/part", "cache/other"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"the real {name}")
    return state(tmp_path)


def start(folder, source, *arguments):
    (folder / "train.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "-m", "samedevice", "run", "train.py", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    process = subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes)
    return process, int(process.stdout.readline())


@pytest.mark.parametrize("ending", ["", "1 / 0", "os._exit(1)"])
def test_files_are_put_back_and_the_programs_versions_kept(rehearse, tmp_path, before, ending):
    run = rehearse(CHANGES + ending)
    assert state(tmp_path) == before
    kept = Path(run.report["files"]["folder"])
    assert str(kept) in run.stderr and "best.pt" in run.report["files"]["restored"]
    assert [(kept / name).read_text() for name in ("best.pt", "log.txt")] == ["rehearsed", "the real log.txtmore"]


def test_libraries_that_write_from_native_code(rehearse, tmp_path, before):
    source = """
        import torch, safetensors.torch, tokenizers
        weights = {"w": torch.ones(2).cuda()}
        torch.save(weights, "best.pt")
        safetensors.torch.save_file(weights, "log.txt")
        torch.jit.script(torch.nn.Linear(1, 1)).save("runs/two.txt")
        tokenizers.Tokenizer(tokenizers.models.BPE()).save("runs/tokenizer.json")
        assert torch.load("best.pt")["w"].is_cuda and safetensors.torch.load_file("log.txt")
    """
    rehearse(source).assert_clean()
    assert state(tmp_path) == before


@posix_only
@pytest.mark.parametrize(("send", "number"), [("killpg", "SIGINT"), ("kill", "SIGKILL"), ("killpg", "SIGKILL")])
def test_interrupt_and_kill(tmp_path, before, send, number):
    process, job = start(tmp_path, CHANGES + WAITS, "never")
    (guardian,) = (child for child in psutil.Process(process.pid).children() if child.pid != job)
    assert state(tmp_path) != before
    getattr(os, send)(process.pid, getattr(signal, number))
    process.communicate(timeout=60)
    for _ in range(600):
        if gone([guardian.pid]):
            break
        time.sleep(0.05)
    assert state(tmp_path) == before and gone([job])


@posix_only
@pytest.mark.parametrize("command", [["restore"], ["run", "true"]])
def test_after_a_power_cut_the_next_command_restores_but_spares_newer_work(cli, tmp_path, before, command):
    process, _ = start(tmp_path, CHANGES + WAITS, "never")
    for child in psutil.Process(process.pid).children():
        child.suspend()
    for each in [*psutil.Process(process.pid).children(), process]:
        process.send_signal(signal.SIGSTOP)
        each.kill()
    process.communicate()
    (tmp_path / "best.pt").write_text("trained since")
    os.utime(tmp_path / "best.pt", (time.time() + 3600,) * 2)

    run = cli(*command)
    assert {**state(tmp_path), "best.pt": None} == {**before, "best.pt": None}
    assert (tmp_path / "best.pt").read_text() == "trained since"
    original = (run.stdout + run.stderr).partition("before that rehearsal is in ")[2].splitlines()[0]
    assert Path(original).read_text() == "the real best.pt"


@pytest.mark.parametrize("first", [0, 1])
def test_two_rehearsals_at_once(tmp_path, tmp_path_factory, before, first):
    flags = [tmp_path_factory.mktemp("flags") / "stop" for _ in range(2)]
    head = "import os, sys, time\nos.makedirs('out', exist_ok=True)\n"
    writes = "for name in ('best.pt', 'out/model.pt'):\n    open(name, 'w').write(sys.argv[1])\n"
    processes = [start(tmp_path, head + writes + WAITS + writes, flag)[0] for flag in flags]
    for index in (first, 1 - first):
        flags[index].touch()
        assert "Traceback" not in processes[index].communicate(timeout=60)[1]
    assert state(tmp_path) == before


@posix_only
def test_with_no_room_for_the_original_the_program_may_not_touch_it(rehearse, tmp_path):
    (tmp_path / "best.pt").write_bytes(content := bytes(range(256)) * 4096)
    source = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\nopen('best.pt', 'w')"
    run = rehearse(source)
    assert run.code == 3 and "could not save the original of" in run.report["doubts"][0]
    assert (tmp_path / "best.pt").read_bytes() == content


OPERATIONS = [
    "open({0!r}, 'w').write('x')",
    "open({0!r}, 'a').write('y')",
    "os.remove({0!r})",
    "os.makedirs({0!r})",
    "os.replace({0!r}, {1!r})",
    "shutil.rmtree({0!r})",
    "shutil.copytree({0!r}, {1!r}, symlinks=True)",
    "os.symlink(os.path.abspath({0!r}), {1!r})",
    "os.chmod({0!r}, 0o700)",
    "os.truncate({0!r}, 2)",
    "os.link({0!r}, {1!r})",
]


@posix_only
@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_operations_is_undone(rehearse, tmp_path, before, seed):
    draw = random.Random(seed)
    (tmp_path / "latest").symlink_to("runs")
    before = state(tmp_path)
    names = [*before, "fresh", "fresh/x", "runs/fresh", "latest/two.txt", "cache/a", "cache/a/one.txt", "log.txt/x"]
    steps = (draw.choice(OPERATIONS).format(*draw.sample(names, 2)) for _ in range(80))
    run = rehearse(
        "import contextlib, os, shutil\n" + "".join(f"with contextlib.suppress(OSError): {each}\n" for each in steps)
    )
    assert run.report["files"]["restored"] and not run.report["files"]["problems"]
    assert state(tmp_path) == before


@posix_only
def test_output_that_the_shell_redirects_stays(tmp_path):
    (tmp_path / "train.py").write_text("open('/dev/stdout', 'a').write('result')")
    subprocess.run("samedevice run train.py > out.txt", shell=True, cwd=tmp_path, stderr=subprocess.DEVNULL)
    assert (tmp_path / "out.txt").read_text() == "result"


def test_download_caches_shared_paths_and_keep_files(rehearse, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.samedevice]\nshared = ["data"]\n')
    names = ["hf/hub/blob", "data/mnist", "hf/datasets/mapped.arrow", "out/model"]
    source = (
        f"import os\nfor name in {names}:\n    os.makedirs(os.path.dirname(name), exist_ok=True)\n    open(name, 'w')"
    )
    rehearse(source, env={"HF_HOME": str(tmp_path / "hf")})
    assert [(tmp_path / name).exists() for name in names] == [True, True, False, False]
    rehearse(source, "--keep-files", "train.py")
    assert (tmp_path / "out/model").exists()


def test_twice_finds_a_fault_in_resuming(rehearse, tmp_path):
    source = """
        import os, torch
        weight = torch.ones(2).cuda()
        if os.path.exists("last.pt"):
            weight += torch.load("last.pt", map_location="cpu")
        torch.save(weight, "last.pt")
    """
    run = rehearse(source, "--twice", "train.py")
    assert run.code == 1 and run.report["findings"][0]["message"].startswith("in the second run")
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.slow
def test_uploads_are_refused_and_trackers_are_off(rehearse):
    source = "import os, huggingface_hub\nprint(os.environ['WANDB_MODE'])\nhuggingface_hub.create_repo('a/b')"
    run = rehearse(source, env={"WANDB_MODE": "online", "HF_HUB_OFFLINE": "1"})
    assert (run.code, run.stdout) == (3, "disabled\n") and "a rehearsal refuses" in run.report["doubts"][0]


def test_a_journal_of_format_1_is_restored(cli, tmp_path, home):
    from samedevice.files.journal import Journal

    run, target = home / "run-20260101-000000-old", tmp_path.resolve() / "best.pt"
    (run / "journal").mkdir(parents=True)
    target.write_text("rehearsed")
    (run / "alive").touch()
    (run / "journal/working-folder").write_bytes(os.fsencode(target.parent))
    entry = {"path": str(target), "kind": "file", "recorded": 1, "mode": 0o644, "inode": 0, "modified": 10**18}
    Journal(run)._file(str(target), ".json").write_text(json.dumps({"format": 1, **entry, "target": ""}))
    Journal(run)._file(str(target), ".original").write_text("real")
    assert (cli("restore").stdout, target.read_text()) == ("put back best.pt\n", "real")
