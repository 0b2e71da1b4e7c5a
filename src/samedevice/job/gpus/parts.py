"""Installs the parts of the virtual GPUs."""

from __future__ import annotations

import torch

from samedevice import system
from samedevice.job import signals
from samedevice.job.gpus import machine
from samedevice.job.gpus.cuda import (
    allocation,
    comm,
    cudart,
    generators,
    local_nccl,
    profiler,
    runtime,
    settings,
    streams,
    unsupported,
)
from samedevice.job.gpus.dispatch import choice, common_calls, compilers, custom_ops, mode, optimizer_loops, threads
from samedevice.job.gpus.dispatch.handlers import Handlers
from samedevice.job.gpus.kernels import batch_norm, cuda_only, determinism, rnn, splitting, sync_batch_norm  # noqa: F401 (they register ops)
from samedevice.job.gpus.kernels.attention import choice as attention
from samedevice.job.gpus.memory import statistics
from samedevice.job.gpus.placement import grouping
from samedevice.job.gpus.tensors import (
    autograd,
    default_device,
    factories,
    host_arguments,
    labels,
    legacy_types,
    moves,
    properties,
    sharing,
    storage,
)
from samedevice.job.patching import attempt
from samedevice.job.state import job

_CUDA = (runtime, cudart, settings, statistics, allocation, streams, generators, comm, local_nccl, profiler)
_KERNELS = (rnn, batch_norm, cuda_only, attention)
_DISPATCH = (compilers, custom_ops, common_calls, optimizer_loops)
_TENSORS = (storage, sharing, properties, grouping, moves, host_arguments, factories, default_device, legacy_types)


def _install_nccl() -> None:
    from samedevice.job.gpus.nccl import ddp, dtensor, groups, process_group, stores

    for part in (process_group, groups, ddp, dtensor):
        part.install()
    if system.WINDOWS:
        stores.install()


def install(exact_memory: bool, shapes_only: bool) -> None:
    """Make torch see the job's machine. A part that does not fit this torch is reported, and the rest go on."""
    signals.FORKED.listen(machine.break_after_fork)
    if shapes_only:
        from samedevice.job.gpus.hollow import parts as hollow

        hollow.choose_backend()
    for part in (labels, *_CUDA, unsupported, *_KERNELS, *_TENSORS, autograd, *_DISPATCH):
        attempt(part.__name__, part.install)
    if torch.distributed.is_available():
        attempt(f"{__package__}.nccl", _install_nccl)
    job.lasting[Handlers].choose = choice.handler_for
    attempt(mode.__name__, lambda: mode.shorten_detour(torch.nn.functional, torch._tensor))
    mode.enter_mode()
    job.on_close(mode.leave_mode)
    attempt(threads.__name__, threads.install)
    if shapes_only:
        from samedevice.job.gpus.weights import parts as weights

        hollow.install()
        weights.install()
    if exact_memory or shapes_only:
        count_memory_exactly()


def count_memory_exactly() -> None:
    if job.exact_counter is None:
        from samedevice.job.gpus.memory.exact import blocks, counting, fused, survey  # noqa: F401 (fused registers its ops)

        counting.install()
        blocks.install()
        attempt(survey.__name__, survey.install)
