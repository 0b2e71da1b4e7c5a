"""What other programs write during a rehearsal stays, and whatever was not undone is named."""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from helpers.files import WAITS, start
from helpers.processes import gone, posix_only

from samedevice.supervisor.files import survey


@pytest.fixture
def meanwhile(tmp_path, tmp_path_factory):
    """Runs a job's first part, then the block, then the rest. Gives a dict that is filled with the report's `files`."""

    @contextmanager
    def run(first, then=""):
        report, files = tmp_path_factory.mktemp("report") / "report.json", {}
        source = f"import os, shutil, sqlite3\n{first}\nprint(flush=True); input()\n{then}"
        command = ["samedevice", "run", "--json", report, sys.executable, "-c", source]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
            assert process.stdout.readline(), process.stderr.read()
            yield files
            assert "Traceback" not in process.communicate("\n")[1]
        files.update(json.loads(report.read_text())["files"])

    return run


def kept(home):
    return sorted(path.read_text() for path in home.glob("*/kept-*/**/*") if path.is_file())


def test_files_added_to_a_folder_that_the_job_made(meanwhile, tmp_path):
    (tmp_path / "older.pt").write_text("older")
    with meanwhile("os.makedirs('out/1'); open('out/1/model.pt', 'w').close()") as files:
        (tmp_path / "out/notes.md").write_text("notes")
        (tmp_path / "older.pt").rename(tmp_path / "out/older.pt")
    assert sorted(os.listdir(tmp_path / "out")) == ["notes.md", "older.pt"]
    assert files["left"] == ["out", "older.pt"] and "not everything in it" in files["problems"][0]


@pytest.mark.parametrize("then", ["shutil.rmtree('out')", "os.rename('out', 'done')", "open('out/notes.md', 'w')"])
@pytest.mark.slow
def test_a_file_that_was_added_and_that_the_job_then_changes(meanwhile, tmp_path, then):
    with meanwhile("os.mkdir('out')", then):
        (tmp_path / "out/notes.md").write_text("notes")
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out/notes.md").read_text() == "notes"


@pytest.mark.parametrize("then", ["", "open('config.yaml', 'w').write('again')", "os.remove('config.yaml')"])
def test_an_edit_to_a_file_that_the_job_wrote_stays_and_the_original_is_kept(meanwhile, tmp_path, home, then):
    (file := tmp_path / "config.yaml").write_text("original")
    with meanwhile("with open('config.yaml', 'w') as file: file.write('job')", then) as files:
        file.write_text("edited by the user")
    assert (file.read_text(), kept(home), files["left"]) == ("edited by the user", ["original"], ["config.yaml"])
    assert Path(files["problems"][1].rpartition(" is in ")[2]).read_text() == "original"


def test_lines_added_to_a_log_that_the_job_has_open(meanwhile, tmp_path):
    (log := tmp_path / "train.log").write_text("old\n")
    with meanwhile("log = open('train.log', 'a')", "print('job', file=log)"), log.open("a") as file:
        file.write("real run\n")
    assert log.read_text() == "old\nreal run\n"


def test_with_its_descriptor_out_every_change_to_a_file_counts_as_the_jobs(meanwhile, tmp_path):
    (log := tmp_path / "train.log").write_text("old\n")
    with meanwhile("log = open('train.log', 'a'); log.fileno()") as files, log.open("a") as file:
        file.write("real run\n")
    assert log.read_text() == "old\n" and Path(files["folder"], "train.log").read_text() == "old\nreal run\n"


@pytest.mark.slow
def test_what_a_guardian_leaves_is_told_by_the_next_command(cli, tmp_path, home):
    (tmp_path / "best.pt").write_text("original")
    process, _ = start(tmp_path, "import os, sys, time\nopen('best.pt', 'w').close()\n" + WAITS, "never")
    (tmp_path / "best.pt").write_text("edited")
    children = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    while not gone([child.pid for child in children]):
        time.sleep(0.05)
    assert "after a rehearsal that was killed" in cli("restore").stdout and kept(home) == ["original"]
    assert cli("restore").stdout == "Nothing is left to put back.\n"


def query(path, text):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(text).fetchall()


OPENS = "study = sqlite3.connect('study.db')\n"
INSERTS = "with study: study.execute('insert into trials values (?)', ['job'])\n"


@pytest.fixture(params=["delete", "wal"])
def study(tmp_path, request):
    query(tmp_path / "study.db", f"pragma journal_mode = {request.param}")
    query(tmp_path / "study.db", "create table trials (name)")
    return tmp_path / "study.db"


@pytest.mark.parametrize(
    ("first", "then", "rows"),
    [
        ("study.execute('select * from trials').fetchall()", "", ["user"]),
        ("", INSERTS, ["user"]),
        (INSERTS, "", ["job", "user"]),
        (INSERTS, INSERTS, ["job", "user"]),
    ],
)
@pytest.mark.slow
def test_rows_that_another_program_adds_to_a_database(meanwhile, study, first, then, rows):
    with meanwhile(OPENS + first, then):
        query(study, "insert into trials values ('user')")
    assert [name for (name,) in query(study, "select * from trials")] == rows
    assert query(study, "pragma integrity_check") == [("ok",)]


@pytest.mark.parametrize("ending", ["", "study.close()", "study.execute('vacuum')", "os._exit(1)"])
@pytest.mark.slow
def test_a_database_that_only_the_job_writes_to_is_put_back(meanwhile, tmp_path, study, ending):
    before = study.read_bytes()
    with meanwhile(OPENS + INSERTS, INSERTS + ending) as files:
        assert query(study, "select * from trials") == [("job",)]
    assert study.read_bytes() == before and os.listdir(tmp_path) == ["study.db"] and not files["problems"]


@pytest.mark.slow
def test_a_database_is_not_replaced_under_another_program(meanwhile, study, cli):
    with closing(sqlite3.connect(study)) as reader, meanwhile(OPENS + INSERTS) as files:
        reader.execute("begin")
        reader.execute("select * from trials").fetchall()
    assert "another program has the database open" in files["problems"][0]
    cli("restore")
    # With a write-ahead log, the reader has written to the database by closing it.
    has_log = query(study, "pragma journal_mode") == [("wal",)]
    assert query(study, "select * from trials") == ([("job",)] if has_log else [])


@posix_only
def test_what_a_shell_command_changes_is_named(rehearse, tmp_path):
    for name in ("gone", "edited", "data/same", ".git/index", "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    run = rehearse(
        "import os\nopen('own', 'w')\nos.system('rm gone; echo >> edited; mkdir new; touch new/a data/b .git/a env/a')"
    )
    assert run.report["files"]["left"] == ["data/b", "edited", "gone", "new"]
    assert "data/b, edited, gone, new changed during the run and cannot be put back" in " ".join(run.stderr.split())


@posix_only
def test_a_file_that_a_command_made_and_the_job_deleted_is_not_known_to_be_the_jobs(rehearse, tmp_path):
    run = rehearse("import os\nos.system('echo > data.zip')\nos.remove('data.zip')")
    assert (tmp_path / "data.zip").exists() and run.report["files"]["left"] == ["data.zip"]


def test_a_survey_that_runs_out_of_time_does_the_small_folders_and_names_the_rest(tmp_path, monkeypatch):
    for name in ("code/deep/config", *(f"data/{number}" for number in range(300))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    ticks = iter(range(10**6))
    monkeypatch.setattr(survey, "_LARGE", 50)
    monkeypatch.setattr(survey.time, "monotonic", lambda: next(ticks) * survey.BUDGET_S / 100)
    before = survey.Survey(str(tmp_path), skipped=[])
    (tmp_path / "code/deep/config").write_text("edited")
    os.utime(tmp_path / "data", (0, 0))  # as when a file is added
    found = before.differences(touched=[], explained=[])
    assert found.changed == [str(tmp_path / "code/deep/config"), str(tmp_path / "data")]
    assert found.unseen == [str(tmp_path / "data")] and next(ticks) < 150
