"""Releases of torch other than the installed one, played by giving it another number."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from samedevice import versions

ROOT = Path(__file__).parent.parent
PRETEND = """
import sys, types

def pretend(release):
    real = next(finder for finder in sys.meta_path if getattr(finder, "__name__", "") == "PathFinder")

    def find_spec(name, path=None, target=None):
        if name != "torch.version":
            return None
        spec = real.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), setattr(module, "__version__", release))
        return spec

    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
"""
INCOMPATIBLE = """
from samedevice.job.imports import after_import
after_import("samedevice.job.gpus.tensors.storage", lambda part: setattr(part, "install", lambda: part.gone))
"""
JOB = "import torch\nprint(torch.cuda.is_initialized(), torch.ones(1, device=1).device, torch.ones(1).cuda().device)\n"


@pytest.mark.slow
def test_a_newer_torch_gets_a_self_check_and_a_warning(rehearse):
    run = rehearse(f"{PRETEND}pretend('2.99.0')\n{JOB}")
    run.assert_clean()
    (warning,) = run.report["warnings"]
    assert re.fullmatch(r"torch 2.99.0 is newer than .*; the 12 checks of its self-check passed", warning)
    assert (f"warning: {warning}" in run.stderr, run.stdout) == (True, "False cuda:1 cuda:0\n")


@pytest.mark.slow
def test_a_failed_self_check_lets_the_job_run_but_is_never_clean(rehearse):
    run = rehearse(f"{PRETEND}pretend('2.99.0')\n{INCOMPATIBLE}\n{JOB}")
    assert (run.code, run.stdout) == (3, "False cuda:1 cuda:0\n"), run.stderr
    assert "the self-check failed on: checkpoints" in run.report["doubts"][-1]


@pytest.mark.slow
def test_an_older_torch_is_refused(rehearse):
    run = rehearse(f"{PRETEND}pretend('2.5.1')\n{JOB}")
    assert (run.code, run.stdout, "torch 2.5.1 is too old" in run.stderr) == (3, "", True)


def test_the_table_has_a_row_for_each_tested_release():
    rows = re.findall(r"^\| (2\.\d+\.\d+) \|", (ROOT / "docs" / "versions.md").read_text(), re.MULTILINE)
    assert tuple(map(versions.release, rows)) == versions.TESTED


@pytest.mark.exhaustive
def test_one_command_gives_a_row(python):
    release = version("torch").partition("+")[0]
    run = python(ROOT / "scripts" / "versions.py", release, "--venv", sys.prefix, "--cases", "wrapped-again-by")
    assert run.code == 0, run.stdout + run.stderr
    assert re.search(rf"^\| {release} \|.* of 438 .*\| 1 of 1 \|$", run.stdout, re.MULTILINE)
