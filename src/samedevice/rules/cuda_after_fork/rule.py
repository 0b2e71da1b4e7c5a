"""A forked process cannot use CUDA once its parent has initialised it."""

from typing import Any

from samedevice.detection import loaders
from samedevice.detection.crashes import fails, loader_site, origin
from samedevice.detection.logs import LoggedError
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.refusals import CudaAfterFork
from samedevice.report.model import Finding
from samedevice.source.flow.events import WalkEvent
from samedevice.source.flow.facts import ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Device,
)
from samedevice.source.parsing import At

rule = Rule(
    __name__,
    advice="keep the dataset and collate_fn on the CPU, and move each batch in the training loop",
    before=["autocast-unsafe-loss", "pin-gpu-tensor"],
)


_MESSAGE = "a forked process uses CUDA, which its parent had already initialised"
_FORKS = "this loader forks its workers"
_OUTSIDE_LOADER = 'do not use CUDA until after the fork, or start the process with "spawn"'


def _advice_for_log(error: LoggedError) -> str:
    return _OUTSIDE_LOADER if error.frames and not error.passes_through("torch/utils/data/") else rule.advice


rule.in_log(
    r"re-initialize CUDA in forked|(?i:CUDA (runtime )?error)[ (3):]*initialization error", advice=_advice_for_log
)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    # An error that a worker process passes on arrives as text, without its refusal.
    relayed = "Cannot re-initialize CUDA in forked subprocess" in crash.messages
    if not isinstance(crash.refusal, CudaAfterFork) and not relayed:
        return None
    in_loader = "DataLoader worker" in crash.messages
    return rule.finding(
        _MESSAGE,
        fails(crash),
        *(origin(tensor) for tensor in crash.operands[:1] if tensor.device != "cpu"),
        (loader_site(crash) if in_loader else None, _FORKS),
        (crash.process.cuda_started, "CUDA is initialised here"),
        advice=rule.advice if in_loader else _OUTSIDE_LOADER,
    )


class _UseInDataset:
    at: At | None = None
    alternatives: object = None


@rule.on_source(WalkEvent.DEVICE_USED)
def _device_used(walk: Walk, at: At, device: Device) -> None:
    if device.gpu and any(getattr(frame.node, "name", "") == "__getitem__" for frame in walk.frames):
        use = walk.notes(_UseInDataset)
        use.at, use.alternatives = at, walk.context.alternatives


@rule.on_source(WalkEvent.ITERATION_STARTED)
def _iterated(walk: Walk, at: At, loader: Any) -> None:
    has_started = walk.facts.get(ProcessFact.CUDA_STARTED_AT)
    if has_started and loaders.has_workers(loader, "fork") and not walk.uses("set_start_method", "spawn"):
        use = walk.notes(_UseInDataset)
        use.at = None
        move = loaders.gpu_sample(walk, loader)
        if move := move or (use.at if use.alternatives == walk.context.alternatives else None):
            rule.report(walk, _MESSAGE, (move, "a worker needs CUDA for this"), (loader.at, _FORKS))
