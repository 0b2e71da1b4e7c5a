"""A sampler that shuffles gives the same order in every epoch."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from samedevice.detection import loaders
from samedevice.detection.jobs import ran_to_end
from samedevice.detection.rule import Rule
from samedevice.events.evidence import Pass
from samedevice.events.job import Job
from samedevice.report.model import Finding
from samedevice.source import edits
from samedevice.source.flow.events import Called, SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Instance,
    is_a,
)
from samedevice.source.parsing import At

rule = Rule(__name__, advice="call sampler.set_epoch(epoch) before each epoch")

_ENOUGH = 8  # With this many indices, an equal order is no accident.
_STARTS = "starts an epoch"
_NEVER_SET = "this sampler's epoch never changes"


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    trained = (epoch for epoch in job.all(Pass) if epoch.trained and epoch.shuffles and epoch.ended)
    epochs = [epoch for epoch in trained if len(epoch.order) >= _ENOUGH]
    uses = Counter((epoch.pid, epoch.made, epoch.loader) for epoch in epochs)
    by_loader: dict[object, list[Pass]] = {}
    for epoch in epochs:
        # Loaders that are made anew for each epoch count as one. A new optimizer starts another training.
        loader = epoch.loader if uses[epoch.pid, epoch.made, epoch.loader] > 1 else None
        by_loader.setdefault((epoch.pid, epoch.made, epoch.stage, loader), []).append(epoch)
    for first, *later in by_loader.values():
        if later and all(_repeats(first, epoch) for epoch in later):
            message = f"the loader shuffles, yet each of {len(later) + 1} epochs has the same batches in the same order"
            lines = (first.looped, _STARTS), (first.sampler_made, _NEVER_SET), (first.made, "the loader is made here")
            # A program that sets the epoch may go over the data several times in each, and was stopped in the first.
            certain = not first.set_epoch_calls or len(later) > 1 or ran_to_end(job, [first])
            yield rule.finding(message, *lines, of=[first], certain=certain)


def _repeats(first: Pass, later: Pass) -> bool:
    """The program may shuffle the dataset itself, or the batches. Augmentation leaves at least the labels alike."""
    columns = zip(first.first_batch, later.first_batch, strict=False)
    same_samples = any(mine is not None and mine == theirs for mine, theirs in columns)
    same_feeding = all(mine == theirs for mine, theirs in zip(first.fed, later.fed, strict=False))
    return later.order == first.order and same_samples and same_feeding


@rule.on_source(WalkEvent.ITERATION_STARTED)
def _iterated(walk: Walk, at: At, loader: Any) -> None:
    if is_a(loader, InstanceKind.LOADER):
        walk.write(walk.facts, ProcessFact.LAST_ITERATED, (at, loader, walk.context.loops))


class _Samplers(dict[ast.AST, list[Instance]]):
    """The samplers that each call of set_epoch was seen to reach."""


@rule.on_source(Called("set_epoch"))
def _epoch_set(walk: Walk, call: SourceCall) -> None:
    if is_a(call.receiver, InstanceKind.SAMPLER):
        walk.notes(_Samplers).setdefault(call.at.node, []).append(call.receiver)


@rule.on_source(Called("backward"))
def _trained(walk: Walk, call: SourceCall) -> None:
    if not (iterated := walk.facts.get(ProcessFact.LAST_ITERATED)):
        return
    at, loader, loops = iterated
    sampler = loaders.distributed_sampler(loader)
    if not sampler or loader[Fact.IS_PREPARED]:
        return
    is_an_option = sampler[Fact.SHUFFLES] is None and not sampler.cls  # It has no effect after the first epoch.
    if not (sampler[Fact.SHUFFLES] == Const(True) or is_an_option):
        return
    if len(loops) <= len(sampler[Fact.CREATED_IN_LOOPS] or ()) or loops[-1] not in walk.context.loops:
        return

    def is_never_set() -> bool:
        calls = walk.project.calls(walk.start, "set_epoch")
        return all(sampler not in walk.notes(_Samplers).get(node, [sampler]) for node in calls)

    counts = getattr(getattr(getattr(loops[-1].node, "iter", None), "func", None), "id", "") == "range"
    counter = getattr(getattr(loops[-1].node, "target", None), "id", "")
    edit = _set_epoch(at, loops[-1], counter) if counts and counter else None
    lines = (at, _STARTS), (sampler.at, _NEVER_SET)
    rule.report(walk, "the sampler gives the same order in every epoch", *lines, edit=edit, provided=is_never_set)


def _set_epoch(batches: At, epochs: At, counter: str) -> edits.Fix | None:
    loop = batches.node
    if not isinstance(loop, ast.For) or not edits.is_simple(loop.iter) or loop not in epochs.node.body:
        return None
    sampler = f"{batches.at(loop.iter).text}.sampler"
    # On one GPU the loader may have a sampler without set_epoch.
    condition = f'if hasattr({sampler}, "set_epoch"):'
    return edits.unsafe(edits.insert_before(batches, condition, f"{sampler}.set_epoch({counter})"))
