"""Triton's kernels run in Triton's own interpreter."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.hooks import around
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.patching import supply
from samedevice.job.state import job

_SHARED_MEMORY_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (7, 0): 96, (7, 5): 64}
_WITHOUT_KERNELS = "rehearse with the plain PyTorch path that most such code has"
_BINARY = Unsupported("the binary of a Triton kernel", _WITHOUT_KERNELS)


class _Compiled:
    """What a launch or warmup() returns. Programs size their grids by what it uses, so it claims to use little."""

    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def __init__(self, function: Any, arguments: dict[str, Any]) -> None:
        self._function, self.name = function, function.fn.__name__
        fixed = [parameter.name for parameter in function.params if parameter.is_constexpr]
        self._constants = {name: arguments[name] for name in fixed if name in arguments}
        self.metadata = SimpleNamespace(name=self.name, shared=1024, num_warps=arguments.get("num_warps", 4))

    def _init_handles(self) -> None:
        job.unchecked("the registers and shared memory that a Triton kernel uses, which were made up")

    @property
    def asm(self) -> NoReturn:
        stop_at(_BINARY)()

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            """Since Triton 3.3, the constants are passed again."""
            names = self._function.arg_names
            given = names if len(args) == len(names) else [name for name in names if name not in self._constants]
            self._function[grid](**{**self._constants, **dict(zip(given, args, strict=False))})

        return launch


def _interpret_kernels(jit: Any) -> None:
    def interpreted(function: Any) -> Any:
        from triton.runtime.interpreter import InterpretedFunction

        if "_interpreted" not in vars(function):
            function._interpreted = InterpretedFunction(function.fn)
        return function._interpreted

    @around(jit.JITFunction, "run")
    def run(original: Any, function: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            interpreted(function).run(*args, warmup=False, **kwargs)
        return _Compiled(function, {**dict(zip(function.arg_names, args, strict=False)), **kwargs})

    @around(jit.JITFunction, "__call__")
    def call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        from samedevice.job.libraries.triton import launches

        if job.lasting[launches.Running].memory is None:
            return original(function, *args, **kwargs)
        return interpreted(function)(*args, **kwargs)


def _extend_interpreter(interpreter: Any) -> None:
    from samedevice.job.libraries.triton import bfloat16, launches, libdevice

    for part in (bfloat16, libdevice, launches):
        part.install(interpreter)


def _take_first_config(autotuner: Any) -> None:
    """Times say nothing here, and each trial would run the whole kernel."""
    supply(autotuner.Autotuner, _bench=lambda *args, **kwargs: [1.0] * 3, check_disk_cache=_tune_without_cache)


def _tune_without_cache(tuner: Any, key: Any, configs: Any, tune: Any) -> bool:
    """Our choice must not be stored where a run on a real GPU would find it."""
    tune()
    return False


def _device_properties(device: int) -> dict[str, int]:
    card = job.machine.card
    return {
        "max_shared_mem": _SHARED_MEMORY_KIB.get(card.capability, 48) * 1024,
        "max_num_regs": 65536,
        "multiprocessor_count": card.multiprocessors,
        "warpSize": 32,
    }


def _replace_driver(package: Any) -> None:
    """The real one compiles a module that links to libcuda."""
    kind: Any = package.backends["nvidia"].driver

    def set_up(driver: Any) -> None:
        driver.utils = SimpleNamespace(get_device_properties=_device_properties, load_binary=stop_at(_BINARY))
        super(kind, driver).__init__()

    supply(kind, __init__=set_up)


def _watch() -> None:
    after_import("triton.runtime.jit", _interpret_kernels)
    after_import("triton.runtime.interpreter", _extend_interpreter)
    after_import("triton.runtime.autotuner", _take_first_config)
    after_import("triton.backends", _replace_driver)


LIBRARY = Library(
    watch=_watch, runs=True, unsupported=Unsupported("Triton", f"install it, which needs Linux, or {_WITHOUT_KERNELS}")
)
