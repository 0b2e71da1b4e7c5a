"""Finds optimizers that step without any gradient, and gradients that are clipped shard by shard."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samedevice.events.evidence import ShardsClipped, SteppedInVain
from samedevice.events.made_up import Question
from samedevice.events.ranks import Collective
from samedevice.events.sites import Site
from samedevice.job import signals
from samedevice.job.frames import user_site
from samedevice.job.gpus.compat import in_backward, modes_off
from samedevice.job.hooks import listen
from samedevice.job.observers import sharding
from samedevice.job.observers.graphs import nodes_behind
from samedevice.job.observers.optimizers import MadeAt, weights_of
from samedevice.job.observers.silent import checksums, outbox
from samedevice.job.observers.unanswered import can_answer
from samedevice.job.state import job


class _Watch:
    has_gradients = has_clipped = False
    crosses_collective = False  # backward passes nothing on there, and DDP makes zeros of that
    backward: Site | None = None
    gathered: Site | None = None
    record: SteppedInVain | None = None


def _on_backward(outputs: Any, /, *args: Any, **kwargs: Any) -> None:
    watch = job.program[_Watch]
    if not watch.has_gradients and kwargs.get("accumulate_grad") and not in_backward():
        if watch.gathered and watch.backward is None:
            with modes_off():
                watch.crosses_collective = any("WarnNotImplemented" in node.name() for node in nodes_behind(outputs))
        watch.backward = user_site()


def _on_collective(facts: Collective, ranks: list[int], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    watch = job.program[_Watch]
    if watch.backward is None and "gather" in facts.name and any(tensor.grad_fn for tensor in inputs):
        watch.gathered = facts.origin.site


def _is_zero(gradient: Tensor) -> bool:
    return checksums.is_plain(gradient) and can_answer(Question.GATHERED, gradient) and not gradient.any()


def _note_gradients(optimizer: torch.optim.Optimizer) -> None:
    watch = job.program[_Watch]
    if not watch.has_gradients:
        with modes_off():
            gradients = (weight.grad for weight in weights_of(optimizer) if weight.grad is not None)
            watch.has_gradients = any(not (watch.crosses_collective and _is_zero(gradient)) for gradient in gradients)
        if watch.has_gradients and watch.record:
            watch.record.withdrawn = True
            outbox.changed(watch.record)


def _replaced_at(optimizer: torch.optim.Optimizer) -> Site | None:
    models, held = job.lasting[sharding.Sharded], set(map(id, weights_of(optimizer)))
    if any(id(weight) in held for model in models for weight in model.parameters()):
        return None
    return next((known.site for known in models.values()), None)


def _after_step(optimizer: torch.optim.Optimizer) -> None:
    """A closure computes the gradients inside the step."""
    _note_gradients(optimizer)
    watch = job.program[_Watch]
    if not (watch.has_gradients or watch.record) and watch.backward:
        made = job.lasting[MadeAt].get(optimizer)
        watch.record = SteppedInVain(made, watch.backward, watch.gathered, _replaced_at(optimizer))
        outbox.changed(watch.record)


def _holds_shards(model: Any) -> bool:
    """FSDP2's gradients are DTensors, whose norm covers all ranks."""
    strategy, state = (getattr(vars(model).get(name), "name", "") for name in ("sharding_strategy", "training_state"))
    return strategy not in ("", "NO_SHARD") and state != "SUMMON_FULL_PARAMS" and model.world_size > 1


def _on_clip(parameters: Any, /, *args: Any, **kwargs: Any) -> None:
    watch = job.program[_Watch]
    if watch.has_clipped or not sharding.is_used() or type(parameters) is not list:
        return
    clipped = {id(weight) for weight in parameters if getattr(weight, "_fsdp_flattened", False)}
    for model, known in job.lasting[sharding.Sharded].items() if clipped else ():
        if _holds_shards(model) and any(id(weight) in clipped for weight in model.parameters()):
            watch.has_clipped = True
            job.emit(ShardsClipped(user_site(), known.site))
            return


def install() -> None:
    listen(torch.autograd, "_engine_run_backward")(_on_backward)
    listen(torch.nn.utils.clip_grad, "_clip_grads_with_norm_")(_on_clip)
    signals.COLLECTIVE_ISSUED.listen(_on_collective)
    signals.BEFORE_STEP.listen(_note_gradients)
    signals.AFTER_STEP.listen(_after_step)
