"""Calls back when the program imports a module, so that samedevice never has to import a library itself."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from samedevice.job.patching import attempt
from samedevice.job.state import job

Callback = Callable[[Any], object]


def before_import(name: str, callback: Callable[[], None]) -> None:
    """Call back just before a module's code runs, or now if it has been imported already."""
    if sys.modules.get(name) is not None:
        attempt(name, callback)
    else:
        job.lasting[_Watcher].before.setdefault(name, []).append(callback)


def after_import(name: str, callback: Callback) -> None:
    """Call back with a module once its code has run."""
    if sys.modules.get(name) is not None:
        _when_initialised(sys.modules[name], lambda module: attempt(name, functools.partial(callback, module)))
    else:
        job.lasting[_Watcher].after.setdefault(name, []).append(callback)


def _when_initialised(module: Any, callback: Callback) -> None:
    """The module may still be running: it may be the one whose import of torch brought us here."""
    spec = getattr(module, "__spec__", None)
    if not getattr(spec, "_initializing", False):
        callback(module)
        return
    stock: Any = type(spec)

    def on_set(self: Any, attribute: str, value: Any) -> None:
        stock.__setattr__(self, attribute, value)
        if attribute == "_initializing" and sys.modules.get(self.name) is module:
            callback(module)

    spec.__class__ = type(stock.__name__, (stock,), {"__setattr__": on_set})


def add_finder(finder: Any, position: int) -> None:
    """Put a finder on sys.meta_path until the job's state is closed."""

    def remove() -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)

    sys.meta_path.insert(position, finder)
    job.on_close(remove)


class _Watcher:
    def __init__(self) -> None:
        self.before: dict[str, list[Callable[[], None]]] = {}
        self.after: dict[str, list[Callback]] = {}
        add_finder(self, 0)
        job.on_close(self.before.clear)
        job.on_close(self.after.clear)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.before and name not in self.after:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = spec.loader and _NotifyingLoader(spec.loader, name, self)
                spec.loader = loader
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str, watcher: _Watcher) -> None:
        self._loader, self._name, self._watcher = loader, name, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        for step in self._watcher.before.pop(self._name, []):
            attempt(self._name, step)
        with _no_full_collections() if self._name == "torch" else contextlib.nullcontext():
            self._loader.exec_module(module)
            for callback in self._watcher.after.pop(self._name, []):
                attempt(self._name, functools.partial(callback, module))


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """Nearly all that torch and the emulator make on import stays alive, so going over it again would be wasted."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*before)
