"""Runs a command, and collects its output and the report that it wrote."""

import json
import os
import subprocess
import textwrap
from dataclasses import dataclass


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
        """Leaves out the entry that every job of several ranks gets on torch 2.16."""
        return [entry for entry in self.report["unchecked"] if "new NCCL backend" not in entry]

    @property
    def lines(self):
        """The line numbers of the first finding: its location, and then its causes."""
        finding = self.report["findings"][0]
        return [place["line"] for place in (finding["location"], *finding["causes"])]

    def assert_clean(self):
        assert (self.code, self.report.get("verdict")) == (0, "clean"), self.stderr


def call(folder, *words, stdin="", env=None, timeout=300, warm=None):
    """Pass the `warm` fixture on to give the job a warm start."""
    words = list(map(str, words))
    done = subprocess.run(
        words,
        cwd=folder,
        env={**os.environ, **(warm.variables(folder, words) if warm else {}), **(env or {})},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",  # Windows writes to a pipe in its own code page
        timeout=timeout,
    )
    file = folder / "report.json"
    report = json.loads(file.read_bytes()) if file.exists() else {}
    file.unlink(missing_ok=True)
    return Run(done.returncode, done.stdout, done.stderr, report)


def save(file, source):
    file.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
