"""The ranks' copies of one model grow apart."""

import functools
import math
from collections.abc import Iterator

from samedevice.detection.jobs import across_ranks, have_saved, ran_to_end, write_own_files
from samedevice.detection.places import NotedSite
from samedevice.detection.rule import Rule
from samedevice.events.evidence import Exchanged, Weights
from samedevice.events.job import Job
from samedevice.report.model import Finding
from samedevice.source.flow import modules
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.project import Gap
from samedevice.source.flow.values import (
    Instance,
    is_a,
)
from samedevice.source.parsing import At

rule = Rule(__name__, advice="put every trained parameter inside the module that DistributedDataParallel wraps")


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    histories: dict[object, list[list[Weights]]] = {}
    for states in across_ranks(job.all(Weights), lambda state: (state.stage, state.step)):
        if len(states) > 1:
            histories.setdefault((states[0].job, states[0].stage, states[0].stepped), []).append(states)
    for history in histories.values():
        history.sort(key=lambda states: states[0].step)
        if finding := _check(job, history, in_ddp=True) or _check(job, history, in_ddp=False):
            yield finding


def _differing(states: list[Weights], in_ddp: bool) -> list[str]:
    """The names of the weights, inside DDP or outside it, that differ between the ranks at one step."""
    first, names = states[0], []
    for other in states[1:]:
        if [weight.name for weight in other.weights] != [weight.name for weight in first.weights]:
            continue
        for mine, theirs in zip(first.weights, other.weights, strict=True):
            if mine.checksum is None or theirs.checksum is None:
                continue
            compared = other.rank in mine.group if in_ddp else not mine.group
            equal = math.isclose(mine.checksum, theirs.checksum, rel_tol=1e-6) or math.isnan(mine.checksum)
            if compared and not equal:
                names.append(mine.name)
    return list(dict.fromkeys(names))


def _have_same_gradients(states: list[Weights], name: str) -> bool:
    """If so, the ranks hold copies of one weight, and not parts of it."""
    gradients = {weight.gradient for state in states for weight in state.weights if weight.name == name}
    return len(gradients) == 1 and all(gradients)


def _check(job: Job, history: list[list[Weights]], in_ddp: bool) -> Finding | None:
    differing = [_differing(states, in_ddp) for states in history]
    start = next((index for index, names in enumerate(differing) if names), None)
    if start is None or not all(differing[start:]):
        return None  # The copies agree, or are made to agree again, as in local SGD.
    names, states, last = differing[start], history[start], history[-1][0]
    first = states[0]
    which = f"{len(names)} of {len(first.weights)} weights (`{names[0]}`{', ...' if len(names) > 1 else ''})"
    when = f"after optimizer step {first.step - 1}" if first.step > 1 else "from the start"
    message = f"the ranks' copies of the model differ in {which} {when}, and never agree again"
    stepped, wrapped = (first.stepped, "each rank takes its own step"), (last.wrapped, "wrapped here")
    if in_ddp and last.bypass:
        advice = "call the DDP wrapper: gradients are averaged only for a forward that went through it"
        return rule.finding(message, (last.bypass, "bypasses DDP"), wrapped, stepped, advice=advice, of=states)
    pids = {state.pid for state in states}
    exchanges = [event for event in job.all(Exchanged) if event.pid in pids and event.stage == first.stage]
    # The program may average the weights later, or join the ranks' parts of one model itself.
    may_be_joined = not all(event.gradients_only for event in exchanges) or not ran_to_end(job, states)
    if in_ddp:
        # An exchange after which DDP's copies still differed has not joined them.
        looked = {state.pid: state.time for state in history[-1]}
        is_pending = any(not event.gradients_only and event.time > looked.get(event.pid, 0) for event in exchanges)
        may_be_joined = is_pending or not ran_to_end(job, states)
        # --quick may have skipped the iteration that averages the weights after local steps.
        may_be_joined |= job.quick and not _have_same_gradients(history[-1], differing[-1][0])
        before = history[max(start - 1, 0)]
        advice, causes = _why_ddp_differs(before[0])
        if not causes and len(names) < len(first.weights) and not _have_same_gradients(before, names[0]):
            advice = (
                "DDP averages only the gradients of the parameters that were there and trainable when it was made: "
                f"add or unfreeze `{names[0]}` before wrapping, or wrap again; and {advice}"
            )
        return rule.finding(message, stepped, *causes, wrapped, advice=advice, of=states, certain=not may_be_joined)
    if first.step == 1 and _have_same_gradients(states, names[0]) and exchanges and not may_be_joined:
        advice = "broadcast the weights from rank 0 before training, since averaged gradients cannot make them equal"
        return rule.finding(message, stepped, advice=advice, of=states)
    return rule.finding(
        message, stepped, of=states, certain=not may_be_joined and _meant_to_agree(job, history, names, exchanges)
    )


def _why_ddp_differs(before: Weights) -> tuple[str, list[NotedSite]]:
    """Give the advice and its lines, from the last step before which the copies agreed."""
    if not before.unsynced:
        return "change the weights and their gradients alike on every rank, and use the same learning rate", []
    forward = before.unsynced, "the last forward before the step runs with gradient averaging off"
    if before.sync_set:
        advice = "set require_backward_grad_sync to True before the last forward of each step, since DDP reads it there"
        return advice, [forward, (before.sync_set, "sets the flag")]
    return "run the last forward and backward of each step outside no_sync(), since DDP decides in forward", [forward]


def _meant_to_agree(job: Job, history: list[list[Weights]], names: list[str], exchanges: list[Exchanged]) -> bool:
    """Without one of these signs, the ranks may hold the parts of one model, or separate experiments."""
    states, saved = history[0], have_saved(job, history[0])
    if (all(saved) and write_own_files(job, states)) or len({state.learning_rate for state in states}) > 1:
        return False
    began_equal = not _differing(states, in_ddp=False)
    if exchanges:  # The gradients that are not exchanged may belong to weights that each rank keeps for itself.
        return began_equal and (len(names) == len(states[0].weights) or (any(saved) and not all(saved)))
    if any(weight.group for weight in states[0].weights):
        return began_equal
    has_other_data = (
        began_equal
        and any(weight.gradient for weight in states[0].weights)
        and not _have_same_gradients(states, names[0])
    )
    return history[-1][0].sharded_data or has_other_data


@rule.on_source(Called("DistributedDataParallel"))
def _wrapped(walk: Walk, call: SourceCall) -> None:
    for layer in modules.with_weights(call.argument(0, "module")) if call.path.startswith("torch.") else ():
        walk.note(layer, {Fact.IN_DDP_AT: call.at})


class _CalledWrappers(set[At | None]):
    """Where each wrapper that the script calls was made."""


class _Bypasses(list[tuple[At, At]]):
    """The calls of a bare model since the last backward, each with the place where the model was wrapped."""


@rule.on_source(Called("__call__", "forward"))
def _model_called(walk: Walk, call: SourceCall) -> None:
    if is_a(call.receiver, InstanceKind.WRAPPER):
        walk.notes(_CalledWrappers).add(call.receiver.at)
    elif type(call.receiver) is Instance and call.receiver[Fact.IN_DDP_AT] and not walk.context.no_grad:
        walk.notes(_Bypasses).append((call.at, call.receiver[Fact.IN_DDP_AT]))


@rule.on_source(Called("backward"))
def _backward(walk: Walk, call: SourceCall) -> None:
    def is_never_called(wrapped: At) -> bool:
        return wrapped not in walk.notes(_CalledWrappers) and Gap.WRAPPER not in walk.lost and not walk.uses("grad")

    first = walk.notes(_Bypasses)[:1]
    walk.notes(_Bypasses).clear()
    for called, wrapped in first:
        rule.report(
            walk,
            "the model is trained without its DistributedDataParallel wrapper, so no gradients are exchanged",
            (called, "bypasses the wrapper"),
            (wrapped, "wrapped here"),
            advice="call the wrapper itself, and move what you call in its place into forward",
            provided=functools.partial(is_never_called, wrapped),
        )
