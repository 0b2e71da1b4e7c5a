"""--quick."""

import os
import re
import subprocess
import sys

import pytest
from helpers.paths import JOBS
from helpers.processes import posix_only
from helpers.ranks import START, torchrun

STYLES = ["epochs", "endless", "cycled", "trainer", "lightning"]
TRAINS = """
import itertools, torch
model = torch.nn.Linear(1, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0)
def step(x=1.0):
    model(torch.tensor([[float(x)]]).cuda()).backward()
    optimizer.step()
"""


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("style", STYLES)
def test_a_long_job_is_caught_late_and_its_twin_is_clean(cli, style, ranks):
    def rehearse(*fault):
        launcher = torchrun(2) if ranks == 2 else ["--gpus", 1]
        return cli(
            "run", "--quick", "--timeout", 200, "--json", "report.json", *launcher, JOBS / "long.py", style, *fault
        )

    broken, twin = rehearse(["evaluation", "saving"][(STYLES.index(style) + ranks) % 2]), rehearse()
    print(f"{style} on {ranks}: {broken.report['seconds']} s, twin {twin.report['seconds']} s")
    assert broken.rules == ["gpu-to-numpy"], broken.stderr
    twin.assert_clean()
    covered = twin.report["covered"]
    assert covered["evaluation"] and covered["saving"] and 0 < covered["optimizer_steps"] < 80, twin.stderr
    assert twin.report["shortcuts"] and "shortcut: " in twin.stderr


ITERATIONS = """
def iterations(items, body=step):
    seen = []
    for number, item in enumerate(items):
        body()
        seen.append((number, item))
    return seen
"""


def assert_clean_at_once(run):
    run.assert_clean()
    assert "running again" not in run.stderr, run.stderr


@pytest.mark.slow
def test_what_is_cut_and_what_is_left_whole(rehearse, tmp_path):
    (tmp_path / "own.py").write_text("def run(step):\n    return [step() or n for n in range(3)]\n")
    source = f"""{TRAINS}{ITERATIONS}
import sys, tqdm, own
def evaluate():
    with torch.no_grad():
        model(torch.ones(1, 1).cuda())

seen = iterations(range(10**9))
assert len(seen) < 9 and seen[-1] == (10**9 - 1, 10**9 - 1)
assert iterations(tqdm.tqdm([*range(100)], disable=True))[-1] == (99, 99)
assert iterations(f"item {{n}}" for n in range(500))[-1] == (499, "item 499")
assert len(iterations(name for name in "abcdefg")) == 7
assert iterations(itertools.count())
assert len(iterations(range(10**9), evaluate)) < 20
assert len(iterations(range(40), evaluate)) == 40
assert len(iterations(range(1000), list)) == 1000
assert [n for n in range(100) if n % 50 == 0] == [0, 50] and "%d" % 3 == "3" and 1 < 2 < 3 != 4

layers, x = [torch.nn.Linear(1, 1).cuda() for _ in range(60)], torch.ones(1, 1).cuda()
used = []
for layer in layers:
    used.append(layer(x))
assert len(used) == 60

class Cleaner:
    def clean(this):
        del this
        for n in range(20):
            print(end="")
Cleaner().clean()
assert len(own.run(step)) == 3
print(__name__, __file__, sys.argv)
"""
    run = rehearse(source, "--quick", "train.py", "x")
    assert_clean_at_once(run)
    assert run.stdout == f"__main__ {tmp_path / 'train.py'} ['train.py', 'x']\n"
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.warm
def test_every_branch_is_reached_with_true_values(rehearse):
    source = f"""{TRAINS}
import types
seen, state = [], types.SimpleNamespace(a=0)
for b in range(50_000):
    if state.a % 7000 == 123:
        seen.append(("offset", state.a, b))
    step()
    state.a += 1
    if b == 31_234:
        seen.append(("once", state.a))
    if b in (40_000, 45_000):
        seen.append(("listed", b))
    if b / 50_000 > 0.95 and ("late",) not in [entry[:1] for entry in seen]:
        seen.append(("late", b))
assert state.a == 50_000
assert seen == [
    ("offset", 123, 123), ("offset", 7123, 7123), ("once", 31_235), ("listed", 40_000), ("listed", 45_000),
    ("late", 47_501),
], seen

c, rounds = 0, []
while c < 900_000:
    for _ in range(300):
        step()
        c = c + 1
        if not c % 25_000:
            rounds.append(c)
assert (c, rounds[:2]) == (900_000, [25_000, 50_000]), (c, rounds)

pending = updates = 0
for _ in range(10_000):
    model(model.bias).backward()
    pending += 1
    if pending == 500:
        optimizer.step()
        pending = 0
        updates += 1
assert updates >= 2 and pending < 500
"""
    run = rehearse(source, "--quick", "train.py")
    assert_clean_at_once(run)
    assert run.report["covered"]["optimizer_steps"] < 200 and not run.report["unchecked"], run.stderr


@pytest.mark.warm
def test_a_loader_keeps_its_length_and_gives_its_last_batch(rehearse):
    source = f"""{TRAINS}{ITERATIONS}
import tqdm
from torch.utils.data import DataLoader
def relayed(batches):
    yield from batches

for workers in (0, 2):
    loader = DataLoader(range(100_001), 2, num_workers=workers)
    assert len(loader) == 50_001
    for items in (loader, relayed(loader)):
        seen = iterations(items)
        assert len(seen) < 9 and seen[-1][0] == 50_000
        assert all(batch[0] == 2 * number for number, batch in seen)

loader = DataLoader(range(100_001), 2)
number, batch = iterations(tqdm.tqdm(enumerate(loader), disable=True))[-1][1]
assert (number, batch.tolist()) == (50_000, [100_000])
number, batch = iterations(zip(range(1000), loader))[-1][1]
assert (number, batch.tolist()) == (999, [1998, 1999])
assert iterations(itertools.islice(loader, 100))[-1][1].tolist() == [198, 199]
batches = iter(loader)
assert len([step(next(batches)[0]) for _ in range(30)]) == 30
assert len([step() for _ in loader]) < 9
"""
    assert_clean_at_once(rehearse(source, "--quick", "train.py"))


@pytest.mark.warm
def test_a_loader_that_is_read_with_next_keeps_up_with_the_loop(rehearse):
    source = f"""{TRAINS}
batches, number, seen = iter(torch.utils.data.DataLoader(range(100_001), 2)), 0, []
while (batch := next(batches, None)) is not None:
    step()
    seen.append((number, batch.tolist()))
    number += 1
assert len(seen) < 12 and seen[-1] == (50_000, [100_000]), seen
"""
    assert_clean_at_once(rehearse(source, "--quick", "train.py"))


@pytest.mark.warm
def test_a_count_of_updates_reaches_its_interval_in_a_later_epoch(rehearse):
    source = f"""{TRAINS}
updates, saved = 0, set()
for epoch in range(500):
    for number in range(4000):
        model(model.bias).backward()
        if number % 4 == 3:
            optimizer.step()
            updates += 1
        if updates % 12_345 == 0:
            saved.add(updates)
assert 12_345 in saved, saved
"""
    assert_clean_at_once(rehearse(source, "--quick", "train.py"))


SLOW_MODEL = """
import time, torch
from torch.utils.data import DataLoader
class Slow(torch.nn.Linear):
    calls = 0
    def forward(self, x):
        Slow.calls += 1
        time.sleep(0.2)
        return {"scores": super().forward(x)}
net, scores = Slow(1, 1).cuda().eval(), {}
"""


@pytest.mark.warm
def test_evaluation_gets_every_row_without_running_the_model_on_each(rehearse):
    source = f"""{SLOW_MODEL}
with torch.no_grad():
    for ids in DataLoader(range(803), 4):
        scores.update(zip(ids.tolist(), net(ids[:, None].float().cuda())["scores"].tolist(), strict=True))
assert sorted(scores) == [*range(803)] and Slow.calls < 10
"""
    run = rehearse(source, "--quick", "train.py")
    assert_clean_at_once(run)
    assert "outputs were repeated" in run.stderr and "mean nothing under --quick" in run.stderr


@pytest.mark.warm
def test_a_repeated_output_can_be_changed_in_place(rehearse):
    source = """
        import time, torch

        class Slow(torch.nn.Linear):
            def forward(self, x):
                time.sleep(0.1)
                return super().forward(x)

        net = Slow(1, 1).cuda().eval()
        for _ in range(100):
            net(torch.ones(1).cuda()).mul_(2)
    """
    run = rehearse(source, "--quick", "train.py")
    assert_clean_at_once(run)
    assert "outputs were repeated" in run.stderr


@pytest.mark.warm
@pytest.mark.slow
def test_a_model_with_a_hook_is_never_answered_for(rehearse):
    source = f"""{SLOW_MODEL}
features = []
net.register_forward_hook(lambda *arguments: features.append(1))
with torch.no_grad():
    for number in range(20):
        scores[number] = net(torch.ones(1).cuda())
assert len(features) == len(scores)
"""
    assert_clean_at_once(rehearse(source, "--quick", "train.py"))


LATE_MOVE = """
late, actions = torch.nn.Linear(1, 1), [list] * 100
actions[60] = late.cuda
for epoch in range(100):
    step()
    actions[epoch]()
late(torch.ones(1).cuda())
"""


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [LATE_MOVE, "done = []\nfor n in range(99):\n    done.append(step())\nassert len(done) == 99"]
)
def test_a_failure_that_a_shortcut_caused_goes_away_in_a_rerun(rehearse, tmp_path, body):
    run = rehearse(f"{TRAINS}open('made', 'x').close()\n{body}", "--quick", "train.py")
    run.assert_clean()
    assert run.stderr.count("running again") == 1 and not (tmp_path / "made").exists()


@pytest.mark.warm
@pytest.mark.slow
def test_a_rerun_confirms_a_finding_that_depends_on_sizes(rehearse):
    body = "for n in range(99):\n    step()\ntorch.ones(3).cuda()[torch.tensor([5]).cuda()]"
    run = rehearse(TRAINS + body, "--quick", "train.py")
    assert (run.rules, run.report["shortcuts"]) == (["device-assert"], []), run.stderr


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "kept = []\nfor n in range(10**9):\n    kept.append(step() or n)\n"
            "torch.tensor(kept).cuda()[torch.arange(999).cuda()]",
            "without --quick",
        ),
        (
            "kept = []\nfor n in range(10**9):\n    kept.append(step())\n"
            "    if len(kept) % 10**7 == 5000000:\n        model(torch.ones(1))",
            "train.py:10: --quick did not reach",
        ),
        ("for item in (n for n in range(10**12)):\n    step()", "did not reach the last iteration"),
        (
            "for n in range(10**9):\n    model(model.bias).backward()\n    if str(n) == '500':\n        step()",
            "never took an optimizer step",
        ),
    ],
)
def test_what_cannot_be_reached_or_confirmed_is_inconclusive(rehearse, body, words):
    run = rehearse(TRAINS + body, "--quick", "train.py")
    assert (run.code, run.rules) == (3, []) and words in run.stderr, run.stderr
    assert "job/quick/" not in run.stderr.replace("\\", "/")


@pytest.mark.warm
def test_updates_by_hand_need_no_optimizer(rehearse):
    source = """
import torch
weight = torch.ones(2, device="cuda", requires_grad=True)
for _ in range(10**9):
    weight.square().sum().backward()
    weight.data -= 0.1 * weight.grad
"""
    assert_clean_at_once(rehearse(source, "--quick", "train.py"))


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(("others", "outcome"), [("str(n).endswith('70000')", "passed"), ("False", "hung")])
def test_all_ranks_go_to_the_iterations_that_one_of_them_needs(rehearse, others, outcome):
    source = f"""{START}{TRAINS}
for n in range(1, 10**9):
    step()
    dist.all_reduce(x)
    if (n % 100_000 == 70_000) if rank == 0 else {others}:
        dist.broadcast(x, 0)
dist.destroy_process_group()
"""
    run = rehearse(source, "--quick", *torchrun(2), "train.py")
    assert (run.report["outcome"], run.code) == (outcome, int(outcome == "hung")), run.stderr


STREAM = (
    "class Rows(torch.utils.data.IterableDataset):\n    def __iter__(self):\n        return iter(range(90 + rank))\n"
)


@pytest.mark.warm
@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "words"),
    [
        ("torch.utils.data.DataLoader(range(10**6 + 4 * rank))", "1000004 batches against 1000000"),
        ("range(10**9 + rank)", "missing-collective"),
        ("torch.utils.data.DataLoader(Rows())", "missing-collective|uneven-batches"),
    ],
)
def test_uneven_counts_still_hang(rehearse, items, words):
    source = f"{START}{TRAINS}{STREAM}for _ in {items}:\n    step()\n    dist.all_reduce(x)"
    run = rehearse(source, "--quick", *torchrun(2), "train.py")
    assert (run.code, run.report["outcome"]) == (1, "hung") and re.search(words, run.stderr), run.stderr


@pytest.mark.warm
@pytest.mark.slow
def test_skipped_batches_do_not_hide_that_each_epoch_has_the_same_order(rehearse):
    source = f"""{START}{TRAINS}
rows = torch.randn(400_000, 1)
loader = torch.utils.data.DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows))
model = torch.nn.parallel.DistributedDataParallel(model)
for epoch in range(5):
    for batch in loader:
        model(batch.cuda()).mean().backward()
        optimizer.step()
dist.destroy_process_group()
"""
    run = rehearse(source, "--quick", *torchrun(2), "train.py")
    assert run.rules == ["same-order-every-epoch"], run.stderr


@pytest.mark.warm
@pytest.mark.slow
def test_trainer_resumes_in_a_second_run(cli, tmp_path):
    run = cli("run", "--quick", "--twice", "--json", "report.json", JOBS / "long.py", "trainer")
    run.assert_clean()
    assert (run.report["covered"]["optimizer_steps"], run.report["covered"]["loading"]) == (16, True)
    assert not (tmp_path / "out").exists()


@posix_only
@pytest.mark.exhaustive
def test_a_long_run_shows_progress_on_a_terminal_and_suggests_quick(tmp_path):
    (tmp_path / "train.py").write_text(TRAINS + "while True:\n    step()")
    ours, theirs = os.openpty()
    subprocess.run(
        [sys.executable, "-m", "samedevice", "run", "--timeout", "21", "train.py"], cwd=tmp_path, stderr=theirs
    )
    os.close(theirs)
    shown = os.read(ours, 4000).decode()
    os.close(ours)
    assert re.search(r"samedevice: 20 s, covered: 1 of 2 GPUs.*--quick", shown) and "hint: " in shown


@pytest.mark.warm
def test_each_stage_of_a_schedule_is_reached(rehearse):
    source = """
        import torch
        model = torch.nn.Linear(1, 1).cuda()
        for step in range(6 * 10**6):
            name = "abcdef"[step // 10**6]
            model(torch.ones(1).cuda()).backward()
            print(name)
    """
    assert set(rehearse(source, "--quick", "train.py").stdout.split()) == set("abcdef")
