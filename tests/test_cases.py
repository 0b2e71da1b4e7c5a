"""Public bug reports, each as a broken and a fixed script, judged by cases/score.py."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tomllib")  # which score.py needs
CASES = Path(__file__).with_name("cases")


@pytest.mark.slow
@pytest.mark.parametrize("case", [file.parent for file in sorted(CASES.rglob("case.toml"))], ids=lambda case: case.name)
def test_case_is_reproduced_explained_and_cured(case):
    done = subprocess.run([sys.executable, CASES / "score.py", case], capture_output=True, text=True)
    assert done.stdout.startswith(f"{case.name}: holds\n"), done.stdout + done.stderr
