import functools
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("CUDA_VISIBLE_DEVICES", None)


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    report: dict

    @property
    def rules(self):
        return [finding["rule"] for finding in self.report["findings"] if finding["severity"] != "note"]

    @property
    def notes(self):
        return [finding["rule"] for finding in self.report["findings"] if finding["severity"] == "note"]

    @property
    def unchecked(self):
        """Without what every job of several ranks gets on 2.16."""
        return [each for each in self.report["unchecked"] if "new NCCL backend" not in each]

    @property
    def lines(self):
        """Those of the first finding: where it fails, then its causes."""
        finding = self.report["findings"][0]
        return [place["line"] for place in (finding["location"], *finding["causes"])]

    def assert_clean(self):
        assert (self.code, self.report.get("verdict")) == (0, "clean"), self.stderr


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SAMEDEVICE_HOME", str(folder))
    return folder


def call(folder, *words, stdin="", env=None, timeout=300):
    done = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    file = folder / "report.json"
    report = json.loads(file.read_text()) if file.exists() else {}
    file.unlink(missing_ok=True)
    return Run(done.returncode, done.stdout, done.stderr, report)


def save(file, source):
    file.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")


@pytest.fixture
def cli(tmp_path):
    """Call the installed command in an empty folder."""
    return functools.partial(call, tmp_path, "samedevice")


@pytest.fixture
def python(tmp_path):
    """Call Python there, after saving each keyword's text as a module of that name."""

    def run(*words, **modules):
        for name, source in modules.items():
            save(tmp_path / f"{name}.py", source)
        return call(tmp_path, sys.executable, *words)

    return run


@pytest.fixture
def rehearse(cli, tmp_path):
    """Save a program as train.py and run it, with these words in place of "train.py" if any are given."""

    def run(source, *words, command="run", **options):
        save(tmp_path / "train.py", source)
        return cli(command, "--json", "report.json", *(words or ["train.py"]), **options)

    return run
