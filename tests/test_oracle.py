"""The emulator against what PyTorch's real CUDA host code does."""

import re
from importlib.metadata import version

import pytest
from helpers.paths import SCRIPTS, TESTS

from samedevice.versions import release

TOOLS, RECORDED = SCRIPTS / "oracle", TESTS / "oracle"
OTHER_TABLES = ("out", "backward", "autocast")
as_recorded = pytest.mark.skipif(
    release(version("torch")) < (2, 13), reason="older CUDA code differs; see docs/versions.md"
)


@as_recorded
def test_every_probe_agrees(cli):
    run = cli("run", TOOLS / "probes.py", RECORDED / "device-rules.jsonl")
    assert run.stdout == "438 of 438 agree\n"
    assert "Traceback" not in run.stderr  # hundreds of errors were raised, and all were handled


def compare(cli, *words):
    """Return how many verdicts agree, how many there are, and how many are false alarms, for each table."""
    run = cli("run", TOOLS / "sweep.py", "compare", *words)
    figures = re.findall(r"agree=(\d+) total=(\d+) false_alarms=(\d+)", run.stdout)
    return [tuple(map(int, table)) for table in figures], run.stdout


@pytest.mark.slow
@as_recorded
def test_every_operator_agrees(cli):
    [(agree, total, false_alarms)], output = compare(cli, RECORDED / "placements.tsv.gz")
    assert total > 9000
    assert (agree, false_alarms) == (total, 0), output


@pytest.mark.slow
def test_a_part_of_each_other_table_agrees(cli):
    names = r"^(arange|dot|clamp_min|stft|linalg.pinv|\w+_(copy|scatter)|\w+batch_norm|nn.functional.(conv2d|linear))$"
    tables, output = compare(cli, *(RECORDED / f"{name}.tsv.gz" for name in OTHER_TABLES), "--only", names)
    assert [(total > 100, agree == total) for agree, total, _ in tables] == [(True, True)] * 3, output


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OTHER_TABLES)
def test_the_other_tables_agree(cli, name):
    [(agree, total, false_alarms)], output = compare(cli, RECORDED / f"{name}.tsv.gz")
    assert total > 6000
    assert (agree / total >= 0.999, false_alarms) == (True, 0), output


@pytest.mark.exhaustive
@pytest.mark.skipif(release(version("torch")) < (2, 14), reason="the kernels took fewer calls before torch 2.14")
@pytest.mark.parametrize("card", ["p100", "t4", "a100", "a10", "h100"])
def test_each_card_has_the_same_attention_kernels(cli, card):
    run = cli("run", "--card", card, TOOLS / "attention.py", "compare", RECORDED / "attention.json")
    assert run.stdout == "600 of 600 agree\n"
