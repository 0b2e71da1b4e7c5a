"""Finds an optimizer that holds other copies of FSDP2's parameters than the shards, which alone get gradients."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from samedevice.events.evidence import ShardsMissed
from samedevice.events.sites import Site
from samedevice.job import activity, signals
from samedevice.job.frames import user_site
from samedevice.job.gpus.compat import modes_off
from samedevice.job.hooks import after
from samedevice.job.imports import after_import
from samedevice.job.observers.optimizers import MadeAt, weights_of
from samedevice.job.state import job


class _Replacement(NamedTuple):
    original: weakref.ref[Tensor]
    site: Site | None


class _Replacements(weakref.WeakKeyDictionary[Any, _Replacement]):
    """What each FSDPParam has replaced, and where."""


def _watch(module: Any) -> None:
    @after(module.FSDPParam, "__init__")
    def on_made(result: None, managed: Any, /, param: Tensor, *args: Any, **kwargs: Any) -> None:
        job.lasting[_Replacements][managed] = _Replacement(weakref.ref(param), user_site())


def _on_step(optimizer: Optimizer) -> None:
    replacements = job.lasting[_Replacements]
    if not replacements or not activity.is_due(job.program[activity.Activity].next_step_of_stage()):
        return
    held, optimized = set(map(id, weights_of(optimizer))), set(map(id, weights_of(*job.lasting[MadeAt])))
    with modes_off():
        missed = [
            managed
            for managed, replacement in replacements.items()
            if id(managed.sharded_param) not in optimized
            and held & {id(replacement.original()), id(getattr(managed, "_unsharded_param", None))}
            and managed.sharded_param.grad is not None
        ]
    if missed:
        first = replacements[missed[0]]
        job.emit(
            ShardsMissed(job.lasting[MadeAt].get(optimizer), first.site, len(missed), id(first.original()) not in held)
        )


def install() -> None:
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param", _watch)
    signals.BEFORE_STEP.listen(_on_step)
