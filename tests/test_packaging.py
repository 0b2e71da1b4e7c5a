"""An installed copy, away from the checkout, attaches and explains."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers.checkouts import commit, copy_of_source
from helpers.paths import ROOT

CASE = ROOT / "tests" / "cases" / "founding" / "wrapped-again-by-evaluation-during-training" / "broken.py"


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", copy_of_source(folder))  # by way of the sdist
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    commit(copy_of_source(folder))
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.exhaustive)])
def test_installed_copy_explains_a_founding_case(source, tmp_path):
    home = tmp_path / "env"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    python = shutil.which("python", path=paths["scripts"])
    call(sys.executable, "-m", "pip", "--python", python, "install", "-q", source(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    # Borrow torch. A folder named in a .pth file comes later, and its own .pth files are not read.
    Path(paths["purelib"], "torch.pth").write_text(sysconfig.get_paths()["purelib"])

    shutil.copy(CASE, tmp_path / "train.py")
    command = [shutil.which("samedevice", path=paths["scripts"]), "run", "--json", "report.json", "train.py"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 1
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["rule"], [cause["line"] for cause in finding["causes"]]) == ("double-wrap", [25, 13])

    (tmp_path / "test_it.py").write_text("import torch\ndef test_it():\n    torch.ones(1, device=2)\n")
    call(python, "-m", "pytest", "-q", "-Werror::pytest.PytestWarning", "--virtual-gpus", 3, cwd=tmp_path)
