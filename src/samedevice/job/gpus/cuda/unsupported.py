"""Features that need a physical GPU stop the program with their name, rather than fail obscurely or pass unchecked."""

from __future__ import annotations

import re
from types import BuiltinFunctionType
from typing import Any

import torch

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.gpus.compat import C, cuda
from samedevice.job.gpus.dispatch.handlers import Function
from samedevice.job.hooks import around
from samedevice.job.imports import after_import
from samedevice.job.patching import supply

_GRAPHS = Unsupported("CUDA graphs", "switch graph capture off for the rehearsal")
_KERNELS = Unsupported("custom CUDA kernels", "rehearse with the plain PyTorch path that most such code has")
_ALLOCATORS = Unsupported("custom CUDA allocators", "keep PyTorch's own allocator for the rehearsal")
_HANDLES = Unsupported(
    "the handles of cuBLAS and cuSOLVER", "call these libraries through PyTorch's ops for the rehearsal"
)
_DIRECT_STORAGE = Unsupported("GPUDirect Storage", "use torch.save and torch.load for the rehearsal")
_GREEN_CONTEXTS = Unsupported("green contexts", "use ordinary streams for the rehearsal")
_COMMUNICATORS = Unsupported("the communicators of torch.cuda.nccl", "use torch.distributed for the rehearsal")
_DRIVERS = re.compile("_(cuda|nccl|gds)_")


def _refuse_cuda_sources(cpp_extension: Any) -> None:
    @around(cpp_extension, "_jit_compile")
    def compile_extension(original: Function, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(str(source).endswith((".cu", ".cuh")) for source in sources):
            stop_at(_KERNELS)()
        return original(name, sources, *args, **kwargs)


def _refuse_direct_storage(gds: Any) -> None:
    stop = stop_at(_DIRECT_STORAGE)
    supply(C, _has_gds=False, _gds_register_buffer=stop, _gds_deregister_buffer=stop)
    if file := getattr(gds, "GdsFile", None) or getattr(gds, "_GdsFile", None):
        supply(file, __init__=stop, __del__=lambda _: None)


def _refuse_green_contexts(module: Any) -> None:
    stop = stop_at(_GREEN_CONTEXTS)
    supply(module.GreenContext, __init__=stop, __del__=lambda _: None, create=stop, max_workqueue_concurrency=stop)


def _refuse_the_rest() -> None:
    """Whatever native function no other part has replaced would reach the real driver."""
    for name, value in list(vars(C).items()):
        if _DRIVERS.match(name) and isinstance(value, BuiltinFunctionType):
            supply(C, **{name: stop_at(Unsupported(f"torch._C.{name}", "skip this call for the rehearsal"))})


def install() -> None:
    supply(cuda.CUDAGraph, __new__=stop_at(_GRAPHS))
    supply(cuda.graphs, _graph_pool_handle=stop_at(_GRAPHS))
    supply(cuda, _compile_kernel=stop_at(_KERNELS))
    supply(C, _cuda_jiterator_compile_and_launch_kernel=stop_at(_KERNELS))
    if hasattr(torch.accelerator, "Graph"):
        supply(torch.accelerator.Graph, __new__=stop_at(_GRAPHS))
    supply(cuda.memory.CUDAPluggableAllocator, __init__=stop_at(_ALLOCATORS))
    supply(C, _cuda_getAllocator=stop_at(_ALLOCATORS), _cuda_changeCurrentAllocator=stop_at(_ALLOCATORS))
    supply(C, _cuda_getCurrentBlasHandle=stop_at(_HANDLES), _cuda_getCurrentSolverHandle=stop_at(_HANDLES))
    supply(C, _nccl_unique_id=stop_at(_COMMUNICATORS), _nccl_init_rank=stop_at(_COMMUNICATORS))
    _refuse_the_rest()
    after_import("torch.cuda.gds", _refuse_direct_storage)
    after_import("torch.cuda.green_contexts", _refuse_green_contexts)
    after_import("torch.utils.cpp_extension", _refuse_cuda_sources)
