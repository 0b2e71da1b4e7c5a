"""Installs the observers."""

from __future__ import annotations

import torch

from samedevice.events.crash import Crash
from samedevice.job.observers import (
    checkpoints,
    evaluation,
    loaders,
    modules,
    optimizers,
    precision,
    relays,
    sharding,
    updates,
    usage,
    wrappers,
)
from samedevice.job.observers.caught import sources as caught
from samedevice.job.observers.silent import (
    augmentation,
    bare_model,
    collected,
    contrast,
    epoch_losses,
    folders,
    gradients,
    inputs,
    members,
    metrics,
    missed_shards,
    noise,
    outbox,
    passes,
    replicas,
    resources,
    results,
    rows,
    schedules,
    solo,
    totals,
    untrained,
    writes,
)
from samedevice.job.patching import attempt

_FACTS = (updates, usage, evaluation, modules, precision, optimizers, wrappers, loaders, checkpoints, relays, caught)
_SILENT_FAULTS = (
    outbox,
    passes,
    members,
    inputs,
    rows,
    noise,
    augmentation,
    collected,
    metrics,
    contrast,
    replicas,
    solo,
    totals,
    untrained,
    epoch_losses,
    gradients,
    missed_shards,
    schedules,
    resources,
    writes,
    folders,
    results,
    bare_model,
)


def install(trace_seed: int | None) -> None:
    """With a seed, the job is also traced for `compare`."""
    for part in (*_FACTS, *([sharding] if torch.distributed.is_available() else []), *_SILENT_FAULTS):
        attempt(part.__name__, part.install)
    if trace_seed is not None:
        from samedevice.job.observers import trace

        trace.install(trace_seed)


def describe_crash(error: BaseException) -> Crash:
    from samedevice.job.observers import crash  # a job that passes never needs it

    return crash.describe(error)
