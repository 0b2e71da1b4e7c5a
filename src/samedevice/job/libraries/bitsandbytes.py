"""bitsandbytes quantises with its own CPU kernels, since the dispatcher sees CPU tensors. Paging is replaced."""

from __future__ import annotations

from typing import Any

from samedevice.events.terms import Unsupported
from samedevice.job.hooks import around, listen
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.patching import supply
from samedevice.job.state import job


def _load_cpu_library(cuda_specs: Any) -> None:
    """Its CUDA library would ask the real driver, and does not load beside a CPU build of torch."""
    supply(cuda_specs, get_cuda_specs=lambda: None)


def _note_kernels(*args: Any, **kwargs: Any) -> None:
    job.unchecked("bitsandbytes' CUDA kernels: its CPU kernels stood in for them")


def _unpage(optimizer: Any) -> None:
    import torch

    from samedevice.job.gpus.stand_ins.launches import beneath_torch
    from samedevice.job.gpus.tensors.labels import label_of, slot_of

    @around(optimizer.Optimizer8bit, "get_state_buffer")
    def get_state_buffer(original: Any, owner: Any, weight: Any, dtype: Any = torch.float32) -> Any:
        _note_kernels()
        if not (owner.is_paged and weight.is_cuda):
            return original(owner, weight, dtype)
        job.unchecked("bitsandbytes' paging: the optimizer's state is not counted as GPU memory")
        with beneath_torch():
            buffer = torch.zeros_like(weight, dtype=dtype)
            slot_of(buffer)._label = label_of(weight)  # PyTorch's allocator does not see managed memory either
        return buffer


def _watch_quantisation(functional: Any) -> None:
    supply(functional, has_avx512bf16=lambda: False)  # with it, the CPU's path fetches a kernel from the hub
    for name in ("quantize_4bit", "dequantize_4bit", "int8_vectorwise_quant"):
        listen(functional, name)(_note_kernels)


def _watch() -> None:
    after_import("bitsandbytes.cuda_specs", _load_cpu_library)
    after_import("bitsandbytes.functional", _watch_quantisation)
    after_import("bitsandbytes.optim.optimizer", _unpage)


LIBRARY = Library(
    watch=_watch, runs=True, unsupported=Unsupported("bitsandbytes", "install it, or rehearse without quantisation")
)
