"""Finds parameters that get gradients and never change."""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samedevice.events.evidence import Untrained, WhyUntrained
from samedevice.job import activity, signals
from samedevice.job.activity import Activity
from samedevice.job.containers import leaves
from samedevice.job.gpus.compat import in_backward, modes_off
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.tensors.contents import is_real, version_of
from samedevice.job.gpus.tensors.labels import gpu_of, slot_of
from samedevice.job.hooks import after, listen
from samedevice.job.observers import modules, sharding
from samedevice.job.observers.graphs import leaves_behind
from samedevice.job.observers.optimizers import MadeAt, weights_of
from samedevice.job.observers.silent import checksums, outbox
from samedevice.job.state import job

_GRAPHS = 2  # the number of autograd graphs whose leaves are searched
_STEPS = 3  # a parameter is reported only if it stayed the same for this many steps


@dataclass
class _Suspect:
    weight: weakref.ref[Tensor]
    state: object
    facts: Untrained


class _Search:
    def __init__(self) -> None:
        self.suspects: dict[int, _Suspect] = {}  # by the parameter's id
        self.graphs = 0  # how many were searched since the latest optimizer was made


def _optimized() -> dict[int, Tensor]:
    return {id(weight): weight for weight in weights_of(*job.lasting[MadeAt])}


def _held_by_models() -> set[int]:
    """Find the ids of the parameters that the attributes of modules in training mode lead to, registered or not."""
    pending, seen = modules.called(), set()
    found: set[int] = set()
    while pending:
        if id(module := pending.pop()) not in seen and module.training:
            seen.add(id(module))
            held = list(leaves(vars(module)))
            pending += [item for item in held if isinstance(item, nn.Module)]
            tensors = [item for item in held if isinstance(item, Tensor)]
            copies = [tensor for tensor in tensors if type(tensor.grad_fn).__name__.startswith(("ToCopy", "Clone"))]
            found.update(map(id, (*tensors, *leaves_behind(copies))))
    return found


def _is_abandoned(weight: Tensor) -> bool:
    """Whether no module holds the weight any longer."""
    holders = (holder for holder in gc.get_referrers(weight) if isinstance(holder, dict))
    return not any(isinstance(name, str) and item is weight for holder in holders for name, item in holder.items())


def _explain(suspect: _Suspect, weight: Tensor, held: set[int], stale: list[torch.Size]) -> None:
    facts = suspect.facts
    if facts.reason is WhyUntrained.OMITTED:
        # An optimizer that holds weights which no model has was built before they were replaced.
        is_replacement = any(shape[1:] == weight.shape[1:] for shape in stale)
        facts.reason = WhyUntrained.REPLACED if is_replacement else facts.reason
    elif id(weight) not in held:
        facts.reason = WhyUntrained.LOOSE


def _state(weight: Tensor) -> object:
    return checksums.of_weight(weight) if is_real(weight) else version_of(weight)


def _suspect(weight: Tensor, name: str) -> _Suspect:
    slot = slot_of(weight)
    moved = getattr(slot, "_copied", None) if gpu_of(weight) == HOST else None
    origin = moved or (slot._label and slot._label.origin)
    reason = WhyUntrained.OMITTED if name else WhyUntrained.MOVED if moved else WhyUntrained.UNREGISTERED
    facts = Untrained(
        name or f"a parameter of shape {list(weight.shape)}", weight.numel(), origin and origin.site, None, 0, reason
    )
    return _Suspect(weakref.ref(weight), _state(weight), facts)


def _on_backward(outputs: Any, /, *args: Any, **kwargs: Any) -> None:
    search = job.program[_Search]
    if search.graphs >= _GRAPHS or not job.lasting[MadeAt] or sharding.is_used():
        return
    if kwargs.get("accumulate_grad") and not in_backward():
        search.graphs += 1
        with modes_off():
            known, names = _optimized().keys() | search.suspects.keys(), modules.parameter_names()
            for leaf in leaves_behind(outputs):
                if type(leaf) is nn.Parameter and id(leaf) not in known and checksums.is_plain(leaf):
                    search.suspects[id(leaf)] = _suspect(leaf, names.get(id(leaf), ""))


def _review(optimizer: torch.optim.Optimizer | None = None) -> None:
    suspects, step = job.program[_Search].suspects, job.program[Activity].next_step_of_stage()
    if not suspects or (optimizer is not None and not activity.is_due(step)):
        return
    with modes_off():
        optimized, ripe = _optimized(), []
        for key, suspect in list(suspects.items()):
            if (weight := suspect.weight()) is None or not checksums.is_plain(weight):
                continue
            facts = suspect.facts
            is_frozen = not weight.requires_grad
            if key in optimized or _state(weight) != suspect.state or is_frozen or sharding.is_used():
                del suspects[key]
                if facts.steps >= _STEPS:
                    facts.withdrawn = True
                    outbox.changed(facts)
            elif optimizer is not None and weight.grad is not None and facts.steps < _STEPS:
                facts.steps, facts.optimizer = step, job.lasting[MadeAt].get(optimizer)
                ripe += [(suspect, weight)] if step >= _STEPS else []
        if ripe:
            held, stale = _held_by_models(), _stale_shapes(optimized)
            for suspect, weight in ripe:
                _explain(suspect, weight, held, stale)
                outbox.changed(suspect.facts)


def _stale_shapes(optimized: dict[int, Tensor]) -> list[torch.Size]:
    names = modules.parameter_names()
    unused = [weight for weight in optimized.values() if weight.grad is None and id(weight) not in names]
    return [weight.shape for weight in unused] if unused and _is_abandoned(unused[-1]) else []


def _on_optimizer(*args: Any, **kwargs: Any) -> None:
    job.program[_Search].graphs = 0


def install() -> None:
    listen(torch.autograd, "_engine_run_backward")(_on_backward)
    after(torch.optim.Optimizer, "__init__")(_on_optimizer)
    signals.BEFORE_STEP.listen(_review)
    signals.EVIDENCE_DUE.listen(_review)
