"""Questions about where a tensor is, and the ways to reach its memory from the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from samedevice.events.refusals import CpuArgumentOnGpu, GpuTensorPinned, GpuTensorToNumpy
from samedevice.events.sites import Arrival
from samedevice.events.terms import Unsupported
from samedevice.job.errors import not_emulated, refused
from samedevice.job.gpus import machine
from samedevice.job.gpus.compat import C, TensorClass
from samedevice.job.gpus.dispatch.handlers import Args, Function, Kwargs, as_is, handle
from samedevice.job.gpus.machine import DEVICES, HOST
from samedevice.job.gpus.tensors.labels import gpu_of, label_here, label_of, put, slot_of, surely_on_gpu
from samedevice.job.gpus.wording import tensor_type
from samedevice.job.state import job

_METADATA = "shape dtype ndim requires_grad is_leaf grad_fn layout is_sparse is_meta is_nested is_quantized _version"
_METADATA_METHODS = """size dim numel stride is_floating_point is_complex is_contiguous element_size data_ptr
    storage_offset untyped_storage"""


def _device(func: Function, args: Args, kwargs: Kwargs) -> Any:
    label = label_of(args[0])
    return func(*args) if label is None or label.gpu == HOST else DEVICES[label.gpu]


def _is_cuda(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return gpu_of(args[0]) != HOST


def _is_cpu(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return gpu_of(args[0]) == HOST and func(*args)


def _get_device(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return gpu_of(args[0])


def _numpy(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if not surely_on_gpu(tensor):
        return func(*args, **kwargs)
    if kwargs.get("force"):
        return func(*args, **kwargs).copy()
    message = (
        f"can't convert {DEVICES[gpu_of(tensor)]} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )
    raise refused(GpuTensorToNumpy(), TypeError(message), ("tensor", tensor))


def _host_only(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if surely_on_gpu(args[0]):
        error = TypeError(f"{func.__name__} is only implemented on CPU tensors")
        raise refused(CpuArgumentOnGpu(), error, ("self", args[0]))
    return func(*args, **kwargs)


def _read(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if job.machine.fatal and gpu_of(args[0]) != HOST:
        machine.check_alive()
    return func(*args, **kwargs)


def _pin(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if surely_on_gpu(tensor):
        message = f"cannot pin '{tensor_type(tensor.dtype, on_gpu=True)}' only dense CPU tensors can be pinned"
        raise refused(GpuTensorPinned(), RuntimeError(message), ("tensor", tensor))
    if _is_pinned(func, args, kwargs):
        return tensor
    machine.locate(torch.device("cuda"))  # pinning starts CUDA
    pinned = put(tensor.clone(), label_of(tensor) or label_here(HOST, Arrival.CREATED))
    slot_of(pinned)._pinned = True
    return pinned


def _is_pinned(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return getattr(slot_of(args[0]), "_pinned", False)


def _dlpack(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if surely_on_gpu(args[0]):
        raise not_emulated(Unsupported("DLPack export of a GPU tensor", "call .cpu() first for the rehearsal"))
    return func(*args, **kwargs)


def _make_device(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not kwargs and not isinstance(args[0], str | torch.device) and hasattr(args[0], "__index__"):
        return func("cuda", args[0])
    return func(*args, **kwargs)


def install() -> None:
    handle(as_is, *(getattr(Tensor, name).__get__ for name in _METADATA.split()))
    handle(as_is, *(getattr(Tensor, name) for name in _METADATA_METHODS.split()))
    handle(as_is, torch.is_complex, torch.is_floating_point, torch.numel, C._set_grad_enabled)
    handle(_device, TensorClass.device.__get__)
    handle(_is_cuda, TensorClass.is_cuda.__get__)
    handle(_is_cpu, TensorClass.is_cpu.__get__)
    handle(_get_device, Tensor.get_device, torch.get_device)
    handle(_numpy, Tensor.numpy)
    handle(_host_only, Tensor.apply_, Tensor.map_, Tensor.map2_)
    handle(_read, Tensor.item, Tensor.tolist)
    handle(_pin, Tensor.pin_memory)
    handle(_is_pinned, Tensor.is_pinned)
    handle(_dlpack, Tensor.__dlpack__)
    handle(_make_device, torch.device)
