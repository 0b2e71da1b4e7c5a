"""The parts of torch.cuda.memory that hand out memory without a tensor, or from a pool of their own."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from samedevice.job.gpus import machine
from samedevice.job.gpus.compat import C, cuda
from samedevice.job.gpus.memory import reserving
from samedevice.job.patching import supply
from samedevice.job.state import job


class _RawBlocks(dict[int, torch.Tensor]):
    """The tensor behind each address that caching_allocator_alloc has given out."""


def _allocate(size: int, stream: int) -> int:
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    job.lasting[_RawBlocks][block.data_ptr()] = block
    return block.data_ptr()


def _free(address: int) -> None:
    if job.lasting[_RawBlocks].pop(address, None) is None and address:
        raise RuntimeError(f"invalid device pointer: {address:#x}")


class MemPool:
    """Tensors that are made while a pool is in use count towards their GPU like any others."""

    def __init__(self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        self.allocator, self.id, self.users = allocator, (0, id(self)), 1

    def use_count(self) -> int:
        return self.users

    def snapshot(self, include_traces: bool = True) -> Any:
        return cuda.memory_snapshot()


@contextlib.contextmanager
def _use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    machine.locate(machine.as_device("cuda" if device is None else device))
    pool.users += 1
    try:
        yield
    finally:
        pool.users -= 1


class _ActivePools(list[MemPool]):
    """The pools of the MemPoolContext objects that are alive, with the newest last."""


class MemPoolContext:
    """Only older releases of torch have this class."""

    def __init__(self, pool: MemPool) -> None:
        job.lasting[_ActivePools].append(pool)
        weakref.finalize(self, job.lasting[_ActivePools].remove, pool)

    @staticmethod
    def active_pool() -> MemPool | None:
        return next(reversed(job.lasting[_ActivePools]), None)


def _host_statistics() -> dict[str, Any]:
    """Pinned memory is not counted."""
    counted = ("allocations", "active_requests", "allocated_bytes", "active_bytes", "reserved_bytes")
    return {
        **{name: dict.fromkeys(("current", "peak", "allocated", "freed"), 0) for name in counted},
        **{
            f"host_{name}_time": dict.fromkeys(("total", "max", "min", "count", "avg"), 0) for name in ("alloc", "free")
        },
        **dict.fromkeys(("num_host_alloc", "num_host_free"), 0),
    }


def _set_options(text: str) -> None:
    if job.exact_counter:
        reserving.change_options(text)


def install() -> None:
    for module in (cuda, cuda.memory):
        supply(module, MemPool=MemPool, use_mem_pool=_use_mem_pool)
        if hasattr(module, "MemPoolContext"):
            supply(module, MemPoolContext=MemPoolContext)
    supply(
        C,
        _cuda_cudaCachingAllocator_raw_alloc=_allocate,
        _cuda_cudaCachingAllocator_raw_delete=_free,
        _cuda_hostMemoryStats=_host_statistics,
        _cuda_resetAccumulatedHostMemoryStats=lambda: None,
        _cuda_resetPeakHostMemoryStats=lambda: None,
        _cuda_cudaCachingAllocator_set_allocator_settings=_set_options,  # the name in older releases
        _host_emptyCache=lambda: None,
        _cuda_isHistoryEnabled=lambda: False,
        _cuda_attach_out_of_memory_observer=lambda _: job.unchecked(
            "the out-of-memory observer, which is never called"
        ),
    )
