"""A rehearsal leaves the user's files as they were."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers.commands import call, save
from helpers.files import WAITS, start, state
from helpers.processes import gone, posix_only

FILES = ("log.txt", "best.pt", "runs/a/one.txt", "runs/two.txt", "cache/deep/part", "cache/other")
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


@pytest.fixture
def before(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"the real {name}")
    return state(tmp_path)


@pytest.mark.parametrize("ending", ["", "1 / 0", "os._exit(1)"])
def test_files_are_put_back_and_the_programs_versions_kept(rehearse, tmp_path, before, ending):
    run = rehearse(CHANGES + ending)
    assert state(tmp_path) == before
    kept = Path(run.report["files"]["folder"])
    assert str(kept) in run.stderr and "best.pt" in run.report["files"]["restored"]
    assert [(kept / name).read_text() for name in ("best.pt", "log.txt")] == ["rehearsed", "the real log.txtmore"]


ENDINGS = (
    [("kill", "SIGTERM")] if os.name == "nt" else [("killpg", "SIGINT"), ("kill", "SIGKILL"), ("killpg", "SIGKILL")]
)


@pytest.mark.parametrize(("send", "number"), ENDINGS)
def test_interrupt_and_kill(tmp_path, before, send, number):
    process, job = start(tmp_path, CHANGES + WAITS, "never")
    descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert state(tmp_path) != before
    getattr(os, send)(process.pid, getattr(signal, number))
    process.communicate(timeout=60)
    for _ in range(600):
        if gone(descendants):
            break
        time.sleep(0.05)
    assert state(tmp_path) == before and gone([job])


@pytest.mark.parametrize("command", [["restore"], ["run", "python", "-c", "pass"]])
def test_after_a_power_cut_the_next_command_restores_but_spares_newer_work(cli, tmp_path, before, command):
    process, _ = start(tmp_path, CHANGES + WAITS, "never")
    victims = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):  # on Windows, a launcher takes its child with it
                stop(victim)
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


@posix_only
@pytest.mark.parametrize("home_is_elsewhere", [False, True])
@pytest.mark.slow
def test_hard_links_and_other_spellings_of_a_path(rehearse, tmp_path, before, home_is_elsewhere):
    for name in ("twin.pt", "runs/third.pt"):
        os.link(tmp_path / "best.pt", tmp_path / name)
    (tmp_path / "latest").symlink_to("runs")
    before, inode = state(tmp_path), (tmp_path / "runs/a/one.txt").stat().st_ino
    source = """
        import os
        for name in ("best.pt", "twin.pt", "latest/two.txt", "cache/../runs//two.txt"):
            open(name, "w").write(name)
        os.remove("best.pt"), os.remove("twin.pt")
        os.mkdir("archive"), os.rename("runs/a", "archive/a")
    """
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if home_is_elsewhere and os.path.isdir("/dev/shm") else None
    ) as home:
        run = rehearse(source, env={"SAMEDEVICE_HOME": home})
    assert state(tmp_path) == before and not run.report["files"]["problems"]
    assert (tmp_path / "twin.pt").stat().st_nlink == 3 and (tmp_path / "runs/a/one.txt").stat().st_ino == inode


def test_files_and_folders_that_are_read_only(tmp_path, before):
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    unprivileged = ["setpriv", "--bounding-set", "-all", "--inh-caps", "-all"] if is_root else []
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("modes do not bind root")
    for name in ("best.pt", "cache/other"):
        (tmp_path / name).chmod(0o444)
    before = state(tmp_path)
    source = """
        import os
        if os.name == "nt":
            os.chmod("cache/other", 0o644)
        os.remove("cache/other")
        os.chmod("best.pt", 0o644), open("best.pt", "w").close(), os.chmod("best.pt", 0)
        os.makedirs("out/deep"), open("out/deep/model", "w").close(), open("runs/new", "w").close()
        for folder in ("out/deep", "out", "runs"):
            os.chmod(folder, 0o400)
    """
    save(tmp_path / "train.py", source)
    run = call(tmp_path, *unprivileged, "samedevice", "run", "--json", "report.json", "train.py")
    assert state(tmp_path) == before and not run.report["failures"] and not run.report["files"]["problems"]
    assert os.access(tmp_path / "runs", os.X_OK) and (tmp_path / "runs").stat().st_mode & 0o200


LATE_WRITES = {
    "never closed": "log = open('log.txt', 'a')\nlog.write('last words')\ndef main(): ...",
    "unbuffered": "open('best.pt', 'wb', 0).write(b'x')\nimport io; io.FileIO('log.txt', 'w').write(b'x')",
    "many writes": "with open('log.txt', 'w') as log:\n    for n in range(2100): print(n, file=log, flush=True)",
    "memory map": "import numpy\nbank = numpy.memmap('best.pt', mode='w+', shape=9)\n"
    "import time; time.sleep(0.1)\nbank[:] = 1",
    "by descriptor": "import numpy\nnumpy.ones(9).tofile('best.pt')\nnumpy.save('new.npy', 1)",
    "redirected child": "import subprocess\nwith open('log.txt', 'w') as log:\n"
    "    child = subprocess.Popen('sleep 0.1; echo x', shell=True, stdout=log)\nchild.wait()",
    "redirected output": "import os\nwith open('log.txt', 'w') as log:\n    os.dup2(log.fileno(), 1)\nprint('x')",
    "several processes": "import multiprocessing as m\nlog = open('log.txt', 'a')\n"
    "def work():\n    for n in range(200): print(n, file=log, flush=True)\n"
    "for _ in range(3): m.get_context('fork').Process(target=work).start()",
    "from a temporary folder": "import os, shutil, tempfile\nfolder = tempfile.mkdtemp()\n"
    "open(f'{folder}/model', 'w').write('x')\nshutil.move(folder, 'out')\n"
    "file = tempfile.NamedTemporaryFile('w', dir='.', delete=False)\nfile.write('x'), file.close()\n"
    "os.replace(file.name, 'best.pt')",
    "into a temporary folder": "import shutil, tempfile\nwith tempfile.TemporaryDirectory() as folder:\n"
    "    open(shutil.move('best.pt', folder), 'w').write('x')",
    "imported": "import os\nos.mkdir('made')\nopen('made/code.py', 'w').close()\nimport made.code",
}


@pytest.mark.parametrize("way", LATE_WRITES)
@pytest.mark.slow
def test_every_way_of_writing_counts_as_the_jobs(rehearse, tmp_path, before, way):
    if os.name == "nt" and way == "several processes":
        pytest.skip("it forks")
    files = rehearse(LATE_WRITES[way], env={"PYTHONDONTWRITEBYTECODE": ""}).report["files"]
    assert state(tmp_path) == before and files["restored"] and not files["problems"]
    if way == "never closed":
        assert Path(files["folder"], "log.txt").read_text().endswith("last words")


@posix_only
@pytest.mark.slow
def test_a_worker_forked_while_an_original_is_saved_holds_no_lock(rehearse, tmp_path):
    (tmp_path / "last.pt").write_bytes(bytes(50_000_000))
    source = """
        import multiprocessing, sys, threading, time
        saving, forked = threading.Event(), threading.Event()
        def pause(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".original"):
                saving.set(), forked.wait()
        sys.addaudithook(pause)
        def work():
            open("worker.txt", "w").close()
            time.sleep(60)
        (saver := threading.Thread(target=lambda: open("last.pt", "w").close())).start()
        saving.wait()
        multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
        forked.set(), saver.join()
        while not __import__("os").path.exists("worker.txt"):
            open("metrics.txt", "w").close()
        print("finished")
    """
    assert rehearse(source, "--timeout", "30", "train.py").stdout == "finished\n"
    assert (tmp_path / "last.pt").stat().st_size == 50_000_000 and not (tmp_path / "worker.txt").exists()


def orphan(process, job):
    """Kills the command and its guardian, and leaves the job running."""
    for victim in [*(child for child in psutil.Process(process.pid).children() if child.pid != job), process]:
        victim.kill()
    process.wait()


def test_restore_ends_an_orphaned_job_first(cli, tmp_path, before):
    process, job = start(tmp_path, CHANGES + WAITS, "never")
    orphan(process, job)
    assert cli("restore").code == 0 and gone([job]) and state(tmp_path) == before
    process.communicate()


@posix_only
@pytest.mark.slow
def test_a_journal_stays_while_a_process_that_cannot_be_found_is_alive(cli, tmp_path, before, tmp_path_factory):
    # Its environment no longer shows whose it is, as after `setproctitle`, or on another machine.
    hides = (
        "import ctypes\nvariable = ctypes.CDLL(None).getenv\nvariable.restype = ctypes.c_void_p\n"
        "ctypes.memset(variable(b'SAMEDEVICE_JOURNAL'), 0, 1)\n"
    )
    stop = tmp_path_factory.mktemp("flags") / "stop"
    process, job = start(tmp_path, CHANGES + hides + WAITS + "open('best.pt', 'w').write('later')", stop)
    orphan(process, job)
    run = cli("restore")
    assert run.code == 1 and "is still running" in run.stdout
    stop.touch()
    process.communicate()
    assert cli("restore").code == 0 and state(tmp_path) == before


@posix_only
def test_output_that_the_shell_redirects_stays(tmp_path):
    (tmp_path / "train.py").write_text("open('/dev/stdout', 'a').write('result')")
    subprocess.run("samedevice run train.py > out.txt", shell=True, cwd=tmp_path, stderr=subprocess.DEVNULL)
    assert (tmp_path / "out.txt").read_text() == "result"


@pytest.mark.slow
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


@posix_only
def test_a_journal_of_format_1_is_restored(cli, tmp_path, home):
    left = json.loads(Path(__file__).with_name("files").joinpath("journal-format-1.json").read_text("utf-8"))
    run = home / left["run"]
    for folder, files in ((tmp_path, left["project"]), (run / "journal", left["journal"])):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace("PROJECT", str(tmp_path.resolve())))
    (tmp_path / "out/notes.md").write_text("the user's own")
    (run / "alive").touch()

    restored = cli("restore")
    assert restored.code == 0 and "put back best.pt\n" in restored.stdout
    files = {name: facts for name, facts in state(tmp_path).items() if facts}
    assert files.pop("latest") == "runs" and not (tmp_path / "out").exists()
    assert {name: facts[0] for name, facts in files.items()} == {name: f"the real {name}".encode() for name in FILES}
    # That format does not tell who made what is in a new folder.
    assert [file.read_text() for file in home.glob("*/kept-*/out/notes.md")] == ["the user's own"]
    assert cli("restore").stdout == "Nothing is left to put back.\n"


def test_a_journal_from_a_later_release_is_left_alone(cli, home):
    cli("run", sys.executable, "-c", "pass")
    (journal := home / "samedevice-state/run-later/journal").mkdir(parents=True)
    (journal / "about").write_text('{"format": 3}')
    run = cli("restore")
    assert run.code == 1 and "written by a newer samedevice" in run.stdout and (journal / "about").exists()
