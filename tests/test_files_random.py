"""Random file operations by a job and by another program, a kill at a random moment, and then a restore.

SAMEDEVICE_SEQUENCES sets how many sequences run.
"""

import contextlib
import json
import os
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import file_operations

from samedevice import environment
from samedevice.files.journal import Journal
from samedevice.supervisor.files import home, protection

HAS_SYMBOLIC_LINKS = os.name != "nt"  # there they need a privilege
SEQUENCES, BATCH = int(os.environ.get("SAMEDEVICE_SEQUENCES", "60")), 10
FILES = ["log.txt", "best.pt", "runs/a/one.txt", "runs/two.txt", "cache/deep/part", "cache/other"]
NAMES = [*FILES, "twin.pt", "latest", "latest/two.txt", "runs", "runs/a", "cache", "cache/deep", "cache/a/one.txt"]
NAMES += ["fresh", "fresh/x", "fresh/one.txt", "fresh/two.txt", "runs/fresh", "log.txt/x", "new.pt"]
BY_BOTH = """write write append append overwrite_start save_atomically remove make_folder make_folder rename rename
    hard_link""".split()  # noqa: SIM905
BY_BOTH += ["symbolic_link"] * HAS_SYMBOLIC_LINKS + ["change_mode"]
BY_THE_JOB = """open_log open_table write_to_open_files write_to_open_files copy copy_tree touch
    truncate""".split()  # noqa: SIM905
BY_THE_JOB[:0] = ["write_by_descriptor"] * (os.open in os.supports_dir_fd)
# It dies just before one of the calls with which it changes a file.
DYING_RESTORE = """
import os, sys
from samedevice.supervisor.files import protection
left = int(sys.argv[1])
def hear(event, arguments):
    global left
    if event.startswith("os.") or (event == "open" and arguments[2] & os.O_WRONLY):
        left -= 1
        if left < 0:
            os._exit(9)
import samedevice.supervisor.files.restore, samedevice.supervisor.files.file_notes, psutil
sys.addaudithook(hear)
protection.restore_earlier()
"""


def files_in(folder):
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return {path: path.read_bytes() for path in paths if not path.is_symlink()}


def tokens(contents):
    return {token for data in contents for token in re.findall(rb"<\d{5}>", data)}


def tokens_in(*folders):
    return tokens(data for folder in folders for data in files_in(folder).values())


def state(folder):
    def facts(path):
        if path.is_symlink():
            return os.readlink(path)
        found = path.stat()
        return (path.read_bytes(), found.st_mode, found.st_mtime_ns) if path.is_file() else found.st_mode

    paths = (Path(top, name) for top, folders, names in os.walk(folder) for name in folders + names)
    return {str(path.relative_to(folder)): facts(path) for path in paths}


class Sequence:
    def __init__(self, seed, project):
        self.draw, self.project, self.steps = random.Random(seed), project, []
        self.count = 0
        for name in FILES:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(self.token() + self.token())
        os.link("best.pt", "twin.pt")
        if HAS_SYMBOLIC_LINKS:
            os.symlink("runs", "latest")
        self.owed = tokens_in(project)
        self.theirs = {}  # the files that the other program wrote last

    def token(self):
        self.count += 1
        return f"<{self.count:05}>"

    def step(self, names, text):
        path, other = self.draw.sample(NAMES, 2)
        name = self.draw.choice(names)
        return [name if name != "copy_tree" or not other.startswith(path) else "copy", path, other, text]

    def send(self, job, names, count):
        steps = [self.step(names, "the job's") for _ in range(count)]
        self.steps += [("job", *step) for step in steps]
        job.stdin.write(json.dumps(steps) + "\n")
        job.stdin.flush()
        self.theirs = {}

    def act_from_outside(self):
        """What it destroys itself is no longer owed."""
        step = self.step(BY_BOTH, self.token())
        self.steps.append(("other", *step))
        files = files_in(self.project)
        time.sleep(0.005)  # some kernels stamp files with a coarse clock
        file_operations.perform(*step)
        now = files_in(self.project)
        before = tokens(data for path, data in files.items() if now.get(path) != data)
        after = tokens(data for path, data in now.items() if files.get(path) != data)
        self.owed = (self.owed - (before - after)) | (after & {step[3].encode()})
        self.theirs = {path: data for path, data in self.theirs.items() if now.get(path) == data}
        self.theirs |= {
            path: data for path, data in now.items() if step[3].encode() in data and files.get(path) != data
        }


def start_job(project, events):
    home.claim(home.state())
    run = home.new_run(home.state())
    (run / "alive").touch()
    Journal(run).create(str(project))
    variables = {
        **environment.for_children(events, 2, "a100"),
        environment.JOURNAL: str(run),
        environment.WORKING_FOLDER: os.getcwd(),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, file_operations.__file__], env={**os.environ, **variables}, **pipes)


def run_sequence(seed, project, events):
    sequence, is_alone = Sequence(seed, project), seed % 4 == 0
    draw, before = sequence.draw, state(project)
    names = BY_BOTH + BY_THE_JOB + ["write_through_a_map"] * is_alone
    with start_job(project, events) as job:
        for _ in range(draw.randint(1, 25)):
            sequence.send(job, names, draw.randint(1, 4))
            assert job.stdout.readline(), sequence.steps
            while not is_alone and draw.random() < 0.4:
                sequence.act_from_outside()
        sequence.send(job, names, 30)
        time.sleep(draw.random() * 0.02)
        job.kill()
    while not is_alone and draw.random() < 0.6:
        sequence.act_from_outside()
    if draw.random() < 0.2:
        subprocess.run([sys.executable, "-c", DYING_RESTORE, str(draw.randint(5, 90))])
    files = protection.restore_earlier()

    story = "\n".join(map(str, [f"seed {seed}", *sequence.steps, files]))
    assert not home.unfinished(home.state()), story
    lasting = list(home.state().glob("kept-*"))
    assert sequence.owed <= tokens_in(project, *lasting), story
    kept = [data for folder in lasting for data in files_in(folder).values()]
    for path, data in sequence.theirs.items():
        # Only a file that the job was killed in the middle of is taken for the job's.
        assert files_in(project).get(path) == data or data in kept, story
    if is_alone:
        assert state(project) == before and not files.problems, story
        assert os.path.samefile("best.pt", "twin.pt"), story


def query(text, *values):
    with contextlib.closing(sqlite3.connect("study.db", isolation_level=None)) as database:
        return database.execute(text, values).fetchall()


def run_database_sequence(seed, project, events):
    draw, rows, steps = random.Random(seed), set(), []
    query(f"pragma journal_mode = {draw.choice(['wal', 'delete', 'persist'])}")
    query("create table trials (name)")
    with start_job(project, events) as job:
        for number in range(draw.randint(1, 12)):
            steps.append(draw.choice(["connect", "disconnect", "insert", "insert", "select"]) if number else "connect")
            print(json.dumps([[steps[-1], "study.db", None, "job"]]), file=job.stdin, flush=True)
            assert job.stdout.readline(), steps
            if seed % 4 and draw.random() < 0.3:
                time.sleep(0.005)
                query("insert into trials values (?)", number)
                rows.add((number,))
                steps.append(number)
        if draw.random() < 0.5:
            job.kill()
    story = seed, steps, protection.restore_earlier()
    assert query("pragma integrity_check") == [("ok",)], story
    found = set(query("select * from trials"))
    assert rows <= found if rows else not found, story


@contextlib.contextmanager
def home_folder(seed, parent):
    """Every third one is on another file system, where originals cannot be kept as hard links."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if seed % 3 == 0 and os.path.isdir("/dev/shm") else parent) as name:
        yield name


@pytest.mark.parametrize(
    "first", [pytest.param(n, marks=[pytest.mark.slow] if n else []) for n in range(0, SEQUENCES, BATCH)]
)
@pytest.mark.parametrize("run", [run_sequence, run_database_sequence])
def test_no_byte_of_anyone_elses_is_lost(tmp_path, monkeypatch, first, run):
    for seed in range(first, first + BATCH):
        project, events = (tmp_path.resolve() / str(seed) / name for name in ("project", "events"))
        project.mkdir(parents=True)
        events.mkdir()
        monkeypatch.chdir(project)
        with home_folder(seed, tmp_path) as folder:
            monkeypatch.setenv("SAMEDEVICE_HOME", folder)
            run(seed, project, events)
