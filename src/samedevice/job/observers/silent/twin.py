"""Where the system cannot fork, a check runs in a new Python, which gets copies of the model and the tensors."""

from __future__ import annotations

import ctypes
import functools
import importlib
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from samedevice import environment
from samedevice.job import sources
from samedevice.job.files import isolation
from samedevice.job.frames import USER, author_of_file
from samedevice.job.gpus import parts
from samedevice.job.gpus.compat import modes_off
from samedevice.job.gpus.machine import DEVICES
from samedevice.job.gpus.tensors.contents import is_real
from samedevice.job.gpus.tensors.labels import gpu_of
from samedevice.job.hardware import Machine
from samedevice.job.state import job

T = TypeVar("T")

_START_S = 120  # for its imports


def _tensor(data: bytes, dtype: torch.dtype, shape: Any, gpu: int, needs_gradient: bool, is_parameter: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    tensor = tensor.to(DEVICES[gpu])
    return nn.Parameter(tensor, needs_gradient) if is_parameter else tensor.requires_grad_(needs_gradient)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """PyTorch would pickle a tensor through torch.save, which the observers take for a checkpoint."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.libraries: set[str] = set()  # the modules that define the classes in the pickle

    def reducer_override(self, value: Any) -> Any:
        file = getattr(sys.modules.get(value.__module__), "__file__", None) if isinstance(value, type) else None
        if file and author_of_file(file, value.__module__) is not USER:
            self.libraries.add(value.__module__)
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        is_ordinary = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and value.is_cpu
        if not (is_ordinary and is_real(value)):
            raise pickle.PicklingError("only a dense tensor with values can be copied")
        dense = value.detach().resolve_conj().contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.nbytes else b""
        return _tensor, (data, value.dtype, value.shape, gpu_of(value), value.requires_grad, type(value) is not Tensor)


def _as_here(function: Callable[[], T], has_gradients: bool, autocast: torch.dtype | None) -> T:
    with torch.set_grad_enabled(has_gradients), torch.autocast("cuda", autocast, enabled=autocast is not None):
        return function()


def call(function: Callable[[], T], timeout: float) -> T | None:
    """Return the function's result, or None if it cannot be copied, fails, or tries to have a side effect."""
    autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
    pickler = _Pickler(packed := io.BytesIO())
    try:
        with modes_off():
            pickler.dump(functools.partial(_as_here, function, torch.is_grad_enabled(), autocast))
        order = sys.path, job.machine.installed, job.machine.card, sorted(pickler.libraries), packed.getvalue()
        command = [sys.executable, "-m", environment.TWIN]
        done = subprocess.run(command, input=pickle.dumps(order), capture_output=True, timeout=_START_S + timeout)
        result: T | None = pickle.loads(done.stdout)
    except Exception:  # pickle passes on whatever the program's own objects raise
        return None
    return result


def _serve() -> None:
    sys.path[:], gpus, card, libraries, packed = pickle.load(sys.stdin.buffer)
    answer = os.dup(1)
    os.dup2(2, 1)  # the model may print
    job.open(Path())
    job.send_to(None)
    job.machine = Machine(gpus, card)
    parts.install(exact_memory=False, shapes_only=False)
    if os.environ.get(environment.EDITS):
        sources.load_edits()
    tempfile.gettempdir()  # it tries a write at its first call
    for name in libraries:
        importlib.import_module(name)
    result, failures = isolation.in_this_process(lambda: pickle.loads(packed)())
    with os.fdopen(answer, "wb") as pipe:
        pickle.dump(None if failures else result, pipe)
    os._exit(0)


if __name__ == "__main__":
    _serve()
