"""Correct programs come out clean, with the values of a plain CPU run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted(file for file in Path(__file__).with_name("programs").glob("*.py") if file.stem != "common")
UNCHECKED = {
    "compiled": ["torch.compile ran eagerly"],
    "profiled": ["the profiler recorded no GPU times"],
    "torchscript": ["devices inside TorchScript code, and those of its results"],
}


def values(output):
    rows = [json.loads(line.partition(" ")[2]) for line in output.splitlines() if line.startswith("values ")]
    return [number for row in rows for tensor in row for number in tensor]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda file: file.stem)
def test_program_is_clean_and_computes_the_same(program, cli, tmp_path_factory):
    run = cli("run", "--json", "report.json", program)
    run.assert_clean()
    assert run.report["unchecked"] == UNCHECKED.get(program.stem, [])

    plain = subprocess.run(
        [sys.executable, program], cwd=tmp_path_factory.mktemp("cpu"), capture_output=True, text=True
    )
    assert plain.returncode == 0, plain.stderr
    assert values(plain.stdout)
    assert values(run.stdout) == pytest.approx(values(plain.stdout), rel=1e-4, abs=1e-5)
