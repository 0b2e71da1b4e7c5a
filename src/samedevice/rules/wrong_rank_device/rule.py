"""A rank puts a tensor on the GPU of another rank."""

from samedevice.detection import clashes, frameworks, libraries, set_device
from samedevice.detection.crashes import arrival, fails, origin, own_device, quoted, stray_and_other
from samedevice.detection.frameworks import Framework
from samedevice.detection.libraries import LibraryError
from samedevice.detection.logs import GPUS_MEET, LoggedError, has_ranks
from samedevice.detection.rule import Rule, Tier
from samedevice.events.crash import Crash
from samedevice.events.sites import Arrival
from samedevice.report.model import Finding
from samedevice.source.flow import devices
from samedevice.source.flow.events import Called, Clash, SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Items,
    constant,
    is_a,
)

rule = Rule(
    __name__,
    advice="use this rank's device everywhere: torch.device('cuda', local_rank)",
    tier=Tier.INFERRED,
    before=["fixed-device-in-replica"],
)


def _advice_for_log(error: LoggedError) -> str:
    if error.framework is Framework.PLAIN:
        return f"{set_device.ADVICE}; do not name a GPU by a fixed index"
    return 'take the device from an input or a weight, not from a fixed index such as "cuda:0"'


rule.in_log(GPUS_MEET, position=1, advice=_advice_for_log, when=has_ranks)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    own = f"cuda:{crash.process.local_gpu}"
    if not (pair := stray_and_other(crash)) or own not in (pair[0].device, pair[1].device):
        return None
    stray, other = pair if pair[1].device == own else pair[::-1]
    if stray.device == "cpu" or arrival(stray) not in (Arrival.CREATED, Arrival.MOVED):
        return None
    message = f"rank {crash.rank} works on {own}, and puts {quoted(stray)} on {stray.device}"
    advice = set_device.ADVICE if stray.origin and stray.origin.bare else rule.advice
    if frameworks.of(crash) in (Framework.ACCELERATE, Framework.LIGHTNING):
        advice = f"use {own_device(crash)}, which is this rank's GPU"
    return rule.finding(message, fails(crash), origin(stray), origin(other), advice=advice)


_ERRORS = (
    LibraryError(
        "torch",
        "Inconsistent compute device and `device_id` on rank",
        "the model is on another GPU than the device_id that FSDP was given",
        "call torch.cuda.set_device(local_rank) first, and leave the model on the CPU or on that GPU",
        ("cuda",),
    ),
)
libraries.explain(rule, _ERRORS)


@rule.on_source(WalkEvent.DEVICES_CLASHED)
def _clash(walk: Walk, clash: Clash) -> bool:
    pair = clashes.gpus(clash)
    if not pair or not any(device.of_rank for device in pair):
        return False
    fixed = next(device for device in pair if not device.of_rank)
    message = f"every rank puts one of these tensors on cuda:{fixed.index or 0}, and the other on its own GPU"
    lines = (clash.at, "fails here"), (clashes.placed_at(clash, fixed), "is the same GPU in every rank")
    rule.report(walk, message, *lines, advice=set_device.ADVICE if fixed.bare else "")
    return True


@rule.on_source(Called("DistributedDataParallel"))
def _wrapped(walk: Walk, call: SourceCall) -> None:
    ids, model = call.argument(1, "device_ids"), call.argument(0, "module")
    if not (type(ids) is Items and len(ids.values) == 1 and walk.facts.get(ProcessFact.GROUP_ON_SOME_PATH)):
        return
    if type(index := constant(ids.values[0])) is int and not walk.uses("CUDA_VISIBLE_DEVICES"):
        message = f"device_ids makes every rank send its inputs to cuda:{index}"
        rule.report(walk, message, (call.at, "is the same GPU in every rank"), advice="pass device_ids=[local_rank]")
    # Under NCCL, the constructor fails first, and shared-gpu says so.
    elif is_a(model, InstanceKind.MODULE) and not walk.facts.get(ProcessFact.NCCL_GROUP_AT):
        own, device = devices.named_by(ids.values[0]), model[Fact.DEVICE]
        if own and own.of_rank and device and device.gpu and devices.are_different(walk, own, device):
            message = f"every rank puts its model on cuda:{device.index or 0}, and its inputs on its own GPU"
            lines = (call.at, "sends the inputs there"), (model[Fact.MOVED_AT], "is the same GPU in every rank")
            rule.report(walk, message, *lines, advice="move the model to the GPU that device_ids names")
