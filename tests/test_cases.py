"""Public bug reports, each as a broken and a fixed script, judged by scripts/score_cases.py."""

import shutil
import sys

import pytest
from helpers import snapshots
from helpers.commands import call
from helpers.paths import SCRIPTS, TESTS
from score_cases import SCRIPT, alarms, launcher, run, score_fix, score_run, tomllib

CASES = sorted(file.parent for file in (TESTS / "cases").rglob("case.toml"))
# The broken scripts of these get no warm start. Between them, they use every launcher and every framework.
COLD = {
    "cuda-in-forked-worker",
    "early-stop-on-one-rank",
    "generate-called-on-data-parallel",
    "perplexity-index-left-on-cpu",
    "run-folder-named-by-each-ranks-clock",
    "unused-parameters",
    "visible-devices-set-too-late",
    "workers-without-a-main-guard",
}
# Floating-point values decide what these do. DDP's join() counts the ranks in a float, and so never ends without it.
DECIDED_BY_VALUES = {"early-stop-on-one-rank", "ranks-log-different-keys", "uneven-batch-counts"}
CAUSE_LOST_WHEN_HOLLOW = {"gpu-scalar-into-numpy"}


def facts_of(case):
    return tomllib.loads((case / "case.toml").read_text("utf-8"))


FOUNDING_CRASHES = [case for case in CASES if case.parent.name == "founding" and facts_of(case)["outcome"] == "crash"]


def test_every_case_names_its_rule_and_every_launcher_is_also_started_cold():
    assert all("rule" in facts_of(case) for case in CASES)
    assert COLD.issubset(case.name for case in CASES)
    launchers = {case.name: facts_of(case)["launch"] for case in CASES}
    assert {launchers[name] for name in COLD} == set(launchers.values())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_is_reproduced_explained_and_cured(case, tmp_path_factory, warm_servers):
    runs = []

    def samedevice(script, *arguments):
        folder = tmp_path_factory.mktemp(script.stem)
        shutil.copyfile(script, folder / SCRIPT)
        is_cold = script.stem == "broken" and case.name in COLD
        done = call(folder, "samedevice", *arguments, warm=None if is_cold else warm_servers)
        print(f"{script.name}: samedevice", *arguments, f"\n{done.stderr}")
        runs.append((folder, done))
        return done.code, done.report

    assert score_run(case, facts_of(case), samedevice) == {"reproduced": True, "explained": True, "clean": True}
    folder, broken = runs[0]
    check = call(folder, "samedevice", "check", "--json", "report.json", SCRIPT)
    snapshots.assert_matches(f"cases/{case.name}", {"run": broken.report, "check": check.report}, folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", FOUNDING_CRASHES, ids=lambda case: case.name)
def test_fix_cures_a_founding_crash(case):
    assert score_fix(case, facts_of(case)) == {"cured": True, "clean": True}


@pytest.mark.slow
def test_the_scorer_as_a_command_notices_another_rule(tmp_path):
    (original,) = (case for case in CASES if case.name == "gpu-scalar-into-numpy")
    file = shutil.copytree(original, tmp_path / "copy") / "case.toml"
    file.write_text(file.read_text("utf-8").replace('"gpu-to-numpy"', '"double-wrap"'), "utf-8")
    done = call(tmp_path, sys.executable, SCRIPTS / "score_cases.py", "copy")
    assert (done.code, done.stdout.splitlines()[0]) == (1, "copy: not explained"), done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_quick_hides_no_fault_and_adds_none(case, cli, tmp_path):
    facts = facts_of(case)
    options = ["--quick", "--gpus", facts["gpus"], *(["--spawn"] if facts.get("start_method") == "spawn" else [])]
    for script, code in (("broken.py", 1), ("fixed.py", 0)):
        shutil.copy(case / script, tmp_path / "train.py")
        done = cli("run", *options, *launcher(facts, str(facts["gpus"])), "train.py")
        assert done.code == code, done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_without_any_floating_point_values_a_crash_or_hang_is_still_explained(case, tmp_path_factory, warm_servers):
    def samedevice(script, verb, *arguments):
        folder = tmp_path_factory.mktemp(script.stem)
        shutil.copyfile(script, folder / SCRIPT)
        words, hollow = (
            ("samedevice", verb, "--shapes-only", "--timeout=90", *arguments),
            {"SAMEDEVICE_LARGE_FROM": "1"},
        )
        done = call(folder, *words, env=hollow, warm=warm_servers)
        print(f"{script.name}:\n{done.stderr[-3000:]}")
        return done.code, done.report

    facts = facts_of(case)
    if facts["outcome"] == "silent" or case.name in DECIDED_BY_VALUES:
        assert not alarms(run(samedevice, case / "fixed.py", facts, facts["gpus"])[1])
    else:
        explained = case.name not in CAUSE_LOST_WHEN_HOLLOW
        assert score_run(case, facts, samedevice) == {"reproduced": True, "explained": explained, "clean": True}
