"""Checks a kernel's pointers as Triton's launcher does, and keeps the interpreter inside the kernel's tensors."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor

from samedevice.events.refusals import DeviceMismatch, KernelOnOtherGpu
from samedevice.events.terms import Unsupported
from samedevice.job.errors import causes_of, not_emulated, refused
from samedevice.job.gpus import machine
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.stand_ins.launches import beneath_torch, known_gpus
from samedevice.job.gpus.tensors.contents import Contents, is_real, least_real, mark
from samedevice.job.gpus.tensors.labels import slot_of
from samedevice.job.hooks import around, listen
from samedevice.job.patching import supply
from samedevice.job.state import job

_PLAUSIBLE = 0.5  # as a loss, a scale or a variance
_UNREACHABLE = "Pointer argument cannot be accessed from Triton (cpu tensor?)"


class _Memory:
    """The storages of one launch. An access beyond them would corrupt this process, so it is left out."""

    def __init__(self, kernel: str, tensors: list[Tensor]) -> None:
        self._kernel, self.follows_stored_pointers = kernel, False
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._spans = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}

    def confine(self, pointers: Any, mask: Any) -> Any:
        if self.follows_stored_pointers:
            return mask
        inside = np.zeros(pointers.data.shape, dtype=bool)
        for start, end in self._spans:
            inside |= (pointers.data >= start) & (pointers.data < end)
        if not (mask.data & ~inside).any():
            return mask
        job.unchecked(f"what a GPU does where the Triton kernel {self._kernel} reaches beyond its tensors")
        return type(mask)(mask.data & inside, mask.dtype)


class Running(threading.local):
    def __init__(self) -> None:
        self.memory: _Memory | None = None
        self.prepared: set[str] = set()  # the modules for whose functions the language is patched, in this launch


class _Turn:
    """The interpreter keeps its place in globals, so DataParallel's replicas take turns."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


def _tensors(name: str, argument: Any) -> dict[str, Tensor]:
    if isinstance(argument, tuple):
        items = (_tensors(f"{name}[{index}]", item) for index, item in enumerate(argument))
        return {inner: tensor for found in items for inner, tensor in found.items()}
    tensor = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)
    return {name: tensor} if isinstance(tensor, Tensor) else {}


def _check(tensors: dict[str, Tensor]) -> None:
    known = [entry for entry in known_gpus(**tensors) if entry[1].numel()]  # an empty tensor's pointer is null
    current = machine.current()
    reachable = [(name, tensor) for name, tensor, gpu in known if gpu == current]
    for name, tensor, gpu in known:
        if gpu != current and not getattr(slot_of(tensor), "_pinned", False):
            refusal = DeviceMismatch() if gpu == HOST or reachable else KernelOnOtherGpu(current)
            raise refused(refusal, ValueError(_UNREACHABLE), *reachable[:1], (name, tensor))


def _is_skipped(tensors: list[Tensor]) -> bool:
    """Nothing says which tensors a kernel writes, so any of them may now hold made-up values."""
    contents = least_real(tensors)
    for tensor in tensors if contents else ():
        may_be_output = contents is Contents.HOLLOW and tensor.is_floating_point() and is_real(tensor)
        if may_be_output and not tensor.data.nan_to_num_(0, 0, 0).any():
            tensor.data.fill_(_PLAUSIBLE)
        mark(tensor, Contents.MADE_UP)
    return contents is Contents.HOLLOW


def _launch(original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
    name, running = executor.fn.__name__, job.lasting[Running]
    kwargs = {name: value for name, value in kwargs.items() if name in executor.arg_names}  # without compiler options
    arguments = {**dict(zip(executor.arg_names, args, strict=False)), **kwargs}
    tensors = {inner: tensor for item in arguments.items() for inner, tensor in _tensors(*item).items()}
    machine.check_alive()
    job.unchecked("whether Triton's kernels compile and fit the card: they ran in Triton's interpreter")
    grid = executor.grid
    executor.grid = lambda values: tuple(map(int, grid({**values, **arguments}) if callable(grid) else grid))
    with beneath_torch(), job.lasting[_Turn].lock, np.errstate(all="ignore"):
        _check(tensors)
        if _is_skipped(list(tensors.values())):
            return
        running.memory, running.prepared = _Memory(name, list(tensors.values())), set()
        try:
            original(executor, *args, **kwargs)
        except Exception as error:
            *_, root = causes_of(error)
            if type(error).__name__ != "InterpreterError" or isinstance(root, AssertionError):
                raise
            # The interpreter refuses some kernels that the compiler takes, so this proves nothing of the program.
            feature = f"the compiler for the Triton kernel {name}, on which the interpreter failed ({root!r:.200})"
            raise not_emulated(Unsupported(feature, "check the kernel, or rehearse its plain PyTorch path")) from error
        finally:
            running.memory = None


def _call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The interpreter would patch the language again for each call, which takes longer than most kernels."""
    prepared, module = job.lasting[Running].prepared, function.fn.__module__
    if module in prepared:
        return function.rewrite()(*args, **kwargs)
    prepared.add(module)
    return original(function, *args, **kwargs)


def _confine(builder: Any, method: str, pointers_at: int, mask_at: int) -> None:
    @around(builder, method)
    def access(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        changed = list(args)
        if memory := job.lasting[Running].memory:
            changed[mask_at] = memory.confine(args[pointers_at], args[mask_at])
        return original(owner, *changed, **kwargs)


def _on_stored_pointer(*args: Any) -> None:
    if memory := job.lasting[Running].memory:
        memory.follows_stored_pointers = True


def install(interpreter: Any) -> None:
    around(interpreter.GridExecutor, "__call__")(_launch)
    around(interpreter.InterpretedFunction, "__call__")(_call)
    # The interpreter would work on copies in the host's memory, where the tensors are already.
    supply(
        interpreter.GridExecutor,
        _init_args_hst=lambda executor, args, kwargs: (args, kwargs),
        _restore_args_dev=lambda *args: None,
    )

    @around(interpreter, "_implicit_cvt")
    def convert(original: Any, argument: Any) -> Any:
        """The compiler passes a float as a float32 scalar, and the interpreter would leave it as it is."""
        if not isinstance(argument, float):
            return original(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], dtype=np.float32), tl.float32), tl.float32)

    builder = interpreter.InterpreterBuilder
    for method, *positions in (
        ("create_masked_load", 0, 1),
        ("create_masked_store", 0, 2),
        ("create_atomic_rmw", 1, 3),
    ):
        _confine(builder, method, *positions)
    listen(builder, "create_int_to_ptr")(_on_stored_pointer)
