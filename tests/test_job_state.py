"""The job's one owner of state, its patches and listeners, and --debug."""

import collections
import re

import pytest

TRAINING = """
import torch
from torch import nn

def train():
    torch.manual_seed(0)
    model = nn.DataParallel(nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(torch.rand(8, 4), batch_size=4):
        optimizer.zero_grad()
        (loss := model(batch.cuda()).sum()).backward()
        optimizer.step()
    return loss.item()
"""
FAILING_LISTENERS = """
from samedevice.job import hooks, signals

calls = []

def at_once(*args, **kwargs):
    calls.append("at once")
    raise ZeroDivisionError("too early")

def afterwards(*args, **kwargs):
    yield
    calls.append("afterwards")
    raise ZeroDivisionError("too late")
"""


@pytest.mark.warm
def test_a_listener_that_raises_is_switched_off_and_the_run_says_why(rehearse):
    job = """
expected = train()
signals.AFTER_STEP.listen(at_once)
signals.TORCH_CALLED.listen(at_once)
signals.MODULE_CALLED.listen(afterwards)
hooks.listen(torch.optim.Optimizer, "zero_grad")(afterwards)
print(train() == expected, *sorted(calls), sep=", ")
"""
    run = rehearse(TRAINING + FAILING_LISTENERS + job)
    assert run.stdout == "True, afterwards, afterwards, at once, at once\n", run.stderr
    assert (run.code, run.report["verdict"], run.report["outcome"]) == (3, "inconclusive", "passed")
    assert len(run.report["doubts"]) == 4 and "Traceback" not in run.stderr
    assert any(re.search("optimizer steps.*ZeroDivisionError: too early", doubt) for doubt in run.report["doubts"])
    assert any(re.search("Optimizer.zero_grad.*ZeroDivisionError: too late", doubt) for doubt in run.report["doubts"])


@pytest.mark.slow
def test_a_failed_listener_lowers_each_verdict_until_the_state_is_closed(python):
    job = """
import samedevice
with samedevice.virtual_gpus(2, quiet=True) as outer:
    signals.AFTER_STEP.listen(at_once)
    train()
    with samedevice.virtual_gpus(2, quiet=True) as inner:
        train()
with samedevice.virtual_gpus(2, quiet=True) as later:
    train()
print(outer.verdict, inner.verdict, later.verdict)
"""
    run = python("job.py", job=TRAINING + FAILING_LISTENERS + job)
    assert run.stdout == "inconclusive inconclusive clean\n", run.stderr


@pytest.mark.slow
def test_debug_shows_the_events_and_that_nothing_is_patched_twice(rehearse):
    everything = "import accelerate, safetensors.torch, torch.distributed.fsdp, torch.distributed.tensor\ntrain()"
    run = rehearse(TRAINING + everything, "--debug", "--quick", "--memory", "1GiB", "train.py")
    run.assert_clean()
    patches = collections.Counter(re.findall(r"(?m)^debug: .* \[(pid \d+)\] patched (\S+)$", run.stderr))
    assert len(patches) > 200 and [name for (_, name), count in patches.items() if count > 1] == []
    for expected in ("listens to the end of optimizer steps", "activated libraries/accelerate", "sent Usage("):
        assert expected in run.stderr


@pytest.mark.warm
def test_every_op_rule_names_an_op_of_this_torch(rehearse):
    job = """
        import importlib.util, pkgutil, torch
        from samedevice.job import gpus
        from samedevice.job.gpus import ops

        for module in pkgutil.walk_packages(gpus.__path__, f"{gpus.__name__}."):
            importlib.import_module(module.name)
        if importlib.util.find_spec(lazy := "torch.nn.modules.linear_cross_entropy"):
            importlib.import_module(lazy)  # it registers its ops at their first use
        print(ops.unknown())
        ops.rule(ops.Aspect.PLACEMENT, "add adddmm add.Tenser")(print)
        print(ops.unknown())
    """
    run = rehearse(job)
    assert run.stdout == "[]\n['adddmm', 'add.Tenser']\n", run.stderr


def test_no_module_of_the_job_keeps_state_in_its_globals(python):
    job = """
import collections.abc, importlib, pkgutil, samedevice.job
from samedevice.job.state import job

found = pkgutil.walk_packages(samedevice.job.__path__, "samedevice.job.")
names = [module.name for module in found if ".mlflow." not in module.name and ".triton." not in module.name]
modules = list(map(importlib.import_module, names))
CONTAINERS = collections.abc.MutableMapping, collections.abc.MutableSequence, collections.abc.MutableSet

def state():
    return {
        (module.__name__, name): (id(value), len(value) if isinstance(value, CONTAINERS) else None)
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("__") and not isinstance(value, type(torch))
    }

before = state()
with samedevice.virtual_gpus(2):
    with torch.autocast("cuda"):
        train()
    during = state()
print(len(before) > 1000, [key for key in during if during[key] != before.get(key)])
print(*filter(None, [*job.lasting.values(), *job.program.values()]), "is left")
"""
    run = python("job.py", job=TRAINING + job)
    assert run.stdout == "True []\nis left\n", run.stderr
