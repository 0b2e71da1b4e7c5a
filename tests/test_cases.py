"""Public bug reports, each as a broken and a fixed script, judged by cases/score.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cases.score import launcher, tomllib

SCORE = Path(__file__).with_name("cases") / "score.py"
CASES = sorted(file.parent for file in SCORE.parent.rglob("case.toml"))


def tiered(case):
    return pytest.param(case, id=case.name, marks=[pytest.mark.exhaustive] * (case.parent.name == "distributed"))


@pytest.mark.slow
@pytest.mark.parametrize("case", [tiered(each) for each in CASES])
def test_case_is_reproduced_explained_and_cured(case):
    done = subprocess.run([sys.executable, SCORE, case], capture_output=True, text=True)
    assert done.stdout.startswith(f"{case.name}: holds\n"), done.stdout + done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_quick_hides_no_fault_and_adds_none(case, cli, tmp_path):
    facts = tomllib.loads((case / "case.toml").read_text())
    options = ["--quick", "--gpus", facts["gpus"], *["--spawn"] * (facts.get("start_method") == "spawn")]
    for script, code in (("broken.py", 1), ("fixed.py", 0)):
        shutil.copy(case / script, tmp_path / "train.py")
        run = cli("run", *options, *launcher(facts, str(facts["gpus"])), "train.py")
        assert run.code == code, run.stderr
