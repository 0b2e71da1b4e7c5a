"""DataLoader workers that receive their code through cloudpickle, and so never import the main script.

loky starts processes this way too, but its queues would copy each batch, whereas PyTorch's use shared memory.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import traceback
from multiprocessing import context
from typing import Any

from samedevice.dropins import shipping

_USERS_CODE = ("dataset", "collate_fn", "init_fn")  # among the arguments of torch's worker loop
_MAX_DEPTH = 5


def _culprit(value: Any, path: str, depth: int = 0) -> str | None:
    """Return the name of the innermost part of a value that cannot be pickled, or None if all of it can."""
    try:
        shipping.pack(value)
    except Exception:
        parts = {f"{path}.{name}": part for name, part in getattr(value, "__dict__", {}).items()}
        if inspect.isfunction(value):
            used = inspect.getclosurevars(value)
            parts = {f"{name}, used by {path},": part for name, part in {**used.nonlocals, **used.globals}.items()}
        elif not isinstance(value, type):
            parts[type(value).__name__] = type(value)
        found = (_culprit(part, name, depth + 1) for name, part in parts.items() if depth < _MAX_DEPTH)
        return next(filter(None, found), path)
    return None


def _fail(reason: str, worker: int) -> None:
    raise RuntimeError(f"The worker started, but could not rebuild the dataset or collate_fn:\n{reason}")


def _work(loop: Any, arguments: dict[str, Any], packed: bytes) -> None:
    try:
        code = shipping.unpack(packed)
    except Exception:  # torch reports an error of init_fn in the main process
        code = {"dataset": (), "collate_fn": None, "init_fn": functools.partial(_fail, traceback.format_exc())}
    loop(**arguments, **code)


class _Parcel:
    """Delays packing until the process is pickled, because locks and shared memory can be sent only then."""

    def __init__(self, code: dict[str, Any]) -> None:
        self._code = code

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return bytes, (shipping.pack(self._code),)
        except Exception as error:
            paths = (_culprit(part, name.replace("init", "worker_init")) for name, part in self._code.items())
            raise RuntimeError(
                f"The loader's workers cannot start: {next(filter(None, paths), 'the dataset')} cannot be sent to "
                f"another process ({error}). Create it inside the worker, at first use, or set num_workers=0."
            ) from error


class _Worker(context.SpawnProcess):
    def __init__(self, target: Any, args: tuple[Any, ...]) -> None:
        arguments = inspect.signature(target).bind(*args).arguments
        code = {name: arguments.pop(name) for name in _USERS_CODE}
        super().__init__(target=_work, args=(target, arguments, _Parcel(code)))

    def start(self) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError("The loader's workers cannot start inside a daemon process: set num_workers=0 there.")

        with shipping.without_main(self.name):
            super().start()


class WorkerContext(context.BaseContext):
    """Forks if the program would fork, which needs no pickling. Otherwise it spawns a `_Worker`."""

    def __init__(self, method: str | None) -> None:
        self._method = method

    def get_start_method(self, allow_none: bool = False) -> str:
        return "fork" if (self._method or multiprocessing.get_start_method()) == "fork" else "spawn"

    def get_context(self, method: str | None = None) -> Any:
        return multiprocessing.get_context(method or self.get_start_method())

    def Process(self, **arguments: Any) -> Any:
        forks = self.get_start_method() == "fork"
        return self.get_context().Process(**arguments) if forks else _Worker(**arguments)
