"""samedevice's own folder and reports, the folders that stay unprotected, and full disks."""

import json
import os
import subprocess
import sys
import time

import pytest
from helpers.commands import call, save

from samedevice.supervisor.files import home as homes

OVERWRITES = "open('best.pt', 'w').write('rehearsed')"


def finished_run(state, name, size=1, age_s=0):
    (state / name / "files").mkdir(parents=True)
    (state / name / "journal").mkdir()
    (state / name / "files/model.pt").write_bytes(bytes(size))
    homes.finish(state / name, prunable=True)
    for path in (state / name / "files/model.pt", state / name / "files", *(state / name).glob("finished*")):
        os.utime(path, (time.time() - age_s,) * 2)
    return state / name


def test_only_our_own_finished_runs_are_pruned(rehearse, home):
    homes.claim(state := homes.state())
    users = [home / "run-baseline/best.pt", state / "run-mine/best.pt", state / "kept-1/best.pt"]
    old, edited = (finished_run(state, name, age_s=homes.KEPT_S + 1) for name in ("run-old", "run-edited"))
    recent = [finished_run(state, f"run-{number}", age_s=number) for number in range(homes.KEPT_RUNS + 1)]
    time.sleep(0.02)
    for file in (*users, edited / "files/notes.md"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("the user's own")
        os.utime(file.parent, (1e9, 1e9))
    rehearse(OVERWRITES)
    assert all(path.exists() for path in (*users, edited)) and not old.exists()
    assert [run.exists() for run in recent] == [True] * (homes.KEPT_RUNS - 1) + [False] * 2


def test_the_oldest_runs_go_when_the_size_is_over_its_cap(monkeypatch):
    monkeypatch.setattr(homes, "KEPT_BYTES", 250_000)
    homes.claim(state := homes.state())
    runs = [finished_run(state, f"run-{number}", 100_000, age_s=number) for number in range(3)]
    homes.prune(state, spared=None)
    assert [run.exists() for run in runs] == [True, True, False]
    large = finished_run(state, "run-large", 300_000)
    assert homes.prune(state, spared=large) > homes.KEPT_BYTES and list(state.glob("run-*")) == [large]
    homes.prune(state, spared=None)
    assert not large.exists()


def test_a_folder_of_that_name_that_is_not_ours_is_refused(rehearse, home):
    (home / "samedevice-state").mkdir()
    (home / "samedevice-state/notes.md").touch()
    run = rehearse(OVERWRITES)
    assert run.code == 2 and "holds files that samedevice did not make" in run.stderr


@pytest.mark.parametrize("variable", ["SAMEDEVICE_HOME", "HF_HUB_CACHE", "TRANSFORMERS_CACHE", "TRITON_CACHE_DIR"])
@pytest.mark.parametrize("folder", [".", ".."])
@pytest.mark.slow
def test_no_variable_leaves_the_project_unprotected(tmp_path, variable, folder):
    (project := tmp_path / "models--mine" / "project").mkdir(parents=True)
    (project / "best.pt").write_text("real")
    run = call(project, "samedevice", "run", sys.executable, "-c", OVERWRITES, env={variable: str(project / folder)})
    assert (project / "best.pt").read_text() == "real" and "undid the changes to best.pt;" in run.stderr


def test_a_job_that_clears_out_the_folder_with_the_journal_is_stopped(rehearse, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/best.pt").write_text("real")
    run = rehearse("import shutil\nshutil.rmtree('out')", env={"SAMEDEVICE_HOME": str(tmp_path / "out")})
    assert run.code == 3 and "SAMEDEVICE_HOME" in run.report["doubts"][0]
    assert (tmp_path / "out/best.pt").read_text() == "real"


def test_changes_to_caches_and_shared_folders_stay_and_are_named(rehearse, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.samedevice]\nshared = ["data"]\n')
    names = ["hf/hub/blob", "data/mnist", "hf/datasets/mapped.arrow", "out/model"]
    source = f"""
        import os
        os.environ["HF_HOME"] = "hf"
        for name in {names}:
            os.makedirs(os.path.dirname(name), exist_ok=True)
            open(name, "w")
    """
    assert rehearse(source).report["files"]["problems"] == [
        f"the job's changes to {os.path.join('hf', 'hub')} stay, since HF_HOME makes it a cache",
        "the job's changes to data stay, since the `shared` setting names it",
    ]
    assert [(tmp_path / name).exists() for name in names] == [True, True, False, False]
    rehearse(source, "--keep-files", "train.py")
    assert (tmp_path / "out/model").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are those of Linux")
def test_the_default_folders(rehearse, tmp_path_factory):
    user = tmp_path_factory.mktemp("user")
    names = [".cache/huggingface/hub/a", ".cache/torch/hub/a", ".cache/pip/a", "nltk_data/a", "src/__pycache__/a"]
    (user / "src").mkdir()
    source = f"""
        import pathlib, tempfile
        for name in {[*names, ".cache/mine/a"]}:
            (path := pathlib.Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        print(tempfile.mkdtemp(), end="")
    """
    unset = [name for name in os.environ if name.startswith(("SAMEDEVICE_", "XDG_", "HF_", "TORCH_", "PIP_"))]
    run = rehearse(source, env={**dict.fromkeys(unset, ""), "HOME": str(user), "TMPDIR": str(user)})
    assert all((user / name).exists() for name in (*names, run.stdout)) and not (user / ".cache/mine").exists()
    assert run.report["files"]["folder"].startswith(str(user / ".local/state/samedevice/samedevice-state"))
    assert not run.report["files"]["problems"]


def test_keep_files_as_a_setting_is_named_in_the_report(rehearse, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.samedevice]\nkeep-files = true\n")
    assert "keep-files" in rehearse(OVERWRITES).report["files"]["problems"][0]


@pytest.mark.parametrize("words", [["check", "--json"], ["run", "--json"], ["run", "--html"], ["compare", "--json"]])
@pytest.mark.slow
def test_an_output_flag_does_not_replace_a_file_that_is_no_report(cli, tmp_path, words):
    files = {"train.py": "import torch", "__init__.py": "", "a.json": '{"schema": 1}', "a.html": "<!doctype html>"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        run = cli(*words, name, "train.py")
        assert run.code == 2 and f"'{name}'" in run.stderr and (tmp_path / name).read_text() == text


@pytest.mark.slow
def test_an_output_flag_replaces_a_report_or_an_empty_file(cli, tmp_path):
    (tmp_path / "a.json").touch()
    for _ in range(2):
        assert cli("run", "--json", "a.json", "--html", "a.html", sys.executable, "-c", "pass").code == 3
    assert cli("check", "--json", "a.json").code != 2 and "checked" in json.loads((tmp_path / "a.json").read_text())
    assert "different files" in cli("run", "--json", "b", "--html", "b", sys.executable).stderr
    run = cli("run", "--keep-files", "--json", "best.pt", sys.executable, "-c", OVERWRITES)
    assert run.code == 2 and (tmp_path / "best.pt").read_text() == "rehearsed"


def on_a_small_disk(folder, script, **variables):
    """Runs a shell script in a namespace of its own, in which `small` is a file system of 8 MB."""
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system lets no user mount a file system")
    (folder / "small").mkdir()
    return call(folder, "unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o size=8m none small; {script}", env=variables)


@pytest.mark.parametrize(("home_folder", "size"), [("home", 5_000_000), ("small/home", 3_500_000)])
@pytest.mark.parametrize("loses", ["open('small/best.pt', 'w')", "os.remove('small/best.pt')"])
@pytest.mark.slow
def test_restoring_on_a_disk_that_the_job_has_filled(tmp_path, home_folder, size, loses):
    (tmp_path / "real").write_bytes(os.urandom(size))
    save(
        tmp_path / "train.py", f"import os\n{loses}\nos.mkdir('small/z')\nopen('small/z/2.pt', 'wb').write(bytes(9**8))"
    )
    script = "cp real small/best.pt; samedevice run train.py; cmp real small/best.pt && test ! -e small/z"
    run = on_a_small_disk(tmp_path, script, SAMEDEVICE_HOME=home_folder)
    assert run.code == 0 and "No space left" in run.stderr and "could not undo" not in run.stderr, run.stderr


@pytest.mark.slow
def test_what_there_is_no_room_to_keep_is_left_for_a_later_restore(tmp_path):
    (tmp_path / "best.pt").write_text("real")
    save(tmp_path / "train.py", f"{OVERWRITES}\nopen('large.pt', 'wb').write(bytes(5_000_000))")
    script = """head -c 5000000 /dev/zero > small/filler; samedevice run train.py; cat best.pt; ls large.pt
        echo edited > best.pt; rm small/filler; samedevice restore; cat best.pt; find small -name large.pt -size +4M"""
    run = on_a_small_disk(tmp_path, script, SAMEDEVICE_HOME="small")
    assert "no room to keep it" in " ".join(run.stderr.split())
    assert (
        run.stdout.startswith("reallarge.pt\nput back large.pt\nedited\nsmall/")
        and not (tmp_path / "large.pt").exists()
    )
