"""NCCL refuses two ranks on one GPU."""

import re

from samedevice.detection import frameworks, libraries, set_device, syntax
from samedevice.detection.crashes import fails, origin
from samedevice.detection.frameworks import Framework
from samedevice.detection.logs import Clue, Symptom
from samedevice.detection.rule import Rule, Tier
from samedevice.events.crash import Crash
from samedevice.events.refusals import RanksShareGpu
from samedevice.report.model import Finding
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    is_a,
    on_gpu,
)

_ALL_ON_GPU_0 = 'without set_device, "cuda" is GPU 0 on every rank, and NCCL refuses two ranks on one GPU'
rule = Rule(
    __name__,
    advice="call torch.cuda.set_device(local_rank) at the start, and put the model and the data on that GPU",
    tier=Tier.WRAPPER,
    depends_on_gpu_count=True,
)
_ONE_EACH = "start no more processes on a node than it has visible GPUs"
rule.in_log(
    "invalid usage, NCCL version|ncclInvalidUsage",
    cause="NCCL refuses the group, which most often means that two ranks use the same GPU",
    advice="call torch.cuda.set_device(local_rank) first, and start no more processes on a node than it has GPUs",
)


def _advice(framework: Framework) -> str:
    """A framework calls set_device itself."""
    if framework in (Framework.PLAIN, Framework.DROP_IN):
        return rule.advice
    return "let the framework place the model, and do not name a GPU by a fixed index"


rule.in_log(
    Symptom("Duplicate GPU detected", Clue.DECISIVE), advice=lambda error: f"{_advice(error.framework)}; {_ONE_EACH}"
)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not isinstance(crash.refusal, RanksShareGpu):
        return None
    process, advice = crash.process, _advice(frameworks.of(crash))
    chosen = process.group_joined, set_device.NOTE
    if process.gpus == 1:
        advice = f"{_ONE_EACH}, and let each rank see a GPU of its own"
    elif called := syntax.last_call(filter(None, [process.group_joined, *crash.stack]), "set_device"):
        chosen = called, "the current GPU is chosen here"
        advice = f"use this rank's LOCAL_RANK as the index, in set_device and wherever a GPU is named; {_ONE_EACH}"
        if re.search(r"\.local_rank\b", syntax.text(called)) and libraries.setting(
            crash, "--local_rank", "--local-rank"
        ):
            advice = 'torchrun passes no --local_rank, so it keeps its default: read int(os.environ["LOCAL_RANK"])'
    lines = fails(crash), *map(origin, crash.conflict), chosen
    return rule.finding("two ranks use the same GPU, which NCCL refuses", *lines, advice=advice)


@rule.on_source(Called("DistributedDataParallel"))
def _wrapped(walk: Walk, call: SourceCall) -> None:
    model = call.argument(0, "module")
    device = model[Fact.DEVICE] if is_a(model, InstanceKind.MODULE) else getattr(model, "device", None)
    if not (device and walk.facts.get(ProcessFact.NCCL_GROUP_AT)):
        return
    moved = model[Fact.MOVED_AT] if is_a(model, InstanceKind.MODULE) else None
    if device.index is not None and not walk.uses("CUDA_VISIBLE_DEVICES"):
        message = f"every rank puts its model on cuda:{device.index}, and NCCL refuses two ranks on one GPU"
        rule.report(walk, message, (call.at, "fails here"), (moved, "moves it there"))
    elif device.bare and set_device.is_missing(walk):
        rule.report(
            walk,
            _ALL_ON_GPU_0,
            (call.at, "fails here"),
            (moved, "moves it to GPU 0"),
            (walk.facts[ProcessFact.NCCL_GROUP_AT], set_device.NOTE),
            edit=set_device.edit(walk),
        )


@rule.on_source(Called("all_reduce", "broadcast"))
def _collective(walk: Walk, call: SourceCall) -> None:
    tensor = call.argument(0, "tensor")
    if (
        call.path.startswith("torch.distributed.")
        and on_gpu(tensor)
        and tensor.device.bare
        and set_device.is_missing(walk)
    ):
        lines = (call.at, "fails here"), (walk.facts[ProcessFact.NCCL_GROUP_AT], set_device.NOTE)
        rule.report(walk, _ALL_ON_GPU_0, *lines, edit=set_device.edit(walk))
