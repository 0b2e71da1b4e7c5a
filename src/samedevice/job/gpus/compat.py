"""Gives access to PyTorch's private APIs, which differ between releases and builds."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from samedevice import versions
from samedevice.job.state import job

# These are untyped on purpose, because what they hold depends on the version and the build.
C: Any = torch._C
cuda: Any = torch.cuda
aten: Any = torch.ops.aten
jit: Any = torch.jit
TensorClass: Any = torch.Tensor
# Make tensors with these. A library may wrap torch.empty and its like, as DeepSpeed does to default to the GPU.
unwrapped: Any = C._VariableFunctions

# Use this only for behaviour that differs between releases and cannot be detected with hasattr.
RELEASE = versions.release(torch.__version__)

AcceleratorError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)
modes_off = C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default would import torch._dynamo, which takes a second


def in_backward() -> bool:
    return bool(C._current_graph_task_id() != -1)


def overloads(name: str) -> list[Any]:
    """List the dispatcher's overloads of "op", or the single one for "op.overload". A missing op has none."""
    namespace, _, name = name.rpartition("::")
    base, _, wanted = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    found = [getattr(packet, overload) for overload in packet.overloads() if wanted in ("", overload)] if packet else []
    return [op for op in found if C._dispatch_has_kernel(op.name())]


def has_kernel(op: Any, key: str) -> bool:
    return bool(C._dispatch_has_kernel(op.name()) and C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def kernel_library(namespace: str) -> Any:
    """Open a library whose kernels stay until the job's state is closed. torch would remove them early in the exit."""
    library = torch.library.Library(namespace, "IMPL")
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        if (finalizer.peek() or [None])[0] is library:
            finalizer.atexit = False
    job.on_close(library._destroy)
    return library
