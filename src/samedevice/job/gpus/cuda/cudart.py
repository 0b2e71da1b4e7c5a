"""Emulates torch.cuda.cudart(), PyTorch's few direct bindings of the CUDA runtime."""

from __future__ import annotations

from types import SimpleNamespace

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.gpus.compat import C, cuda
from samedevice.job.gpus.memory.statistics import free_and_total
from samedevice.job.patching import supply

_ERRORS = {0: "no error", 1: "invalid argument", 2: "out of memory", 3: "initialization error"}
_RAW_STREAMS = Unsupported("streams made through torch.cuda.cudart()", "use torch.cuda.Stream")


class _ErrorCode(int):
    success = 0


def install() -> None:
    runtime = SimpleNamespace(
        cudaError=_ErrorCode,
        cudaGetErrorString=lambda code: _ERRORS.get(code, "unknown error"),
        cudaMemGetInfo=free_and_total,
        cudaProfilerStart=_ErrorCode,
        cudaProfilerStop=_ErrorCode,
        cudaHostRegister=lambda *_: _ErrorCode(),
        cudaHostUnregister=lambda *_: _ErrorCode(),
        cudaStreamCreate=stop_at(_RAW_STREAMS),
        cudaStreamDestroy=stop_at(_RAW_STREAMS),
    )
    for module in (C, cuda):
        supply(module, _cudart=runtime)
