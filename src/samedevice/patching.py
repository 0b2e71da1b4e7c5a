"""The three ways in which samedevice changes other people's code, in memory only."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def supply(owner: Any, **values: Any) -> None:
    """Set attributes whether or not they exist: a CPU build of torch lacks most of CUDA."""
    for name, value in values.items():
        setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[F], F]:
    """Route calls of `owner.name` through the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def install(function: F) -> F:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, patched)
        return function

    return install


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Call back with a module once it is imported, without importing it."""
    if name in sys.modules:
        _when_initialised(sys.modules[name], callback)
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.callbacks.setdefault(name, []).append(callback)


def _when_initialised(module: Any, callback: Callable[[Any], None]) -> None:
    """The module may be the one whose import of torch brought us here."""
    spec = module.__spec__
    if not getattr(spec, "_initializing", False):
        callback(module)
        return
    stock: Any = type(spec)

    def on_set(self: Any, attribute: str, value: Any) -> None:
        stock.__setattr__(self, attribute, value)
        if attribute == "_initializing" and sys.modules.get(spec.name) is module:
            callback(module)

    spec.__class__ = type(stock.__name__, (stock,), {"__setattr__": on_set})


class _ImportWatcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader: Any = spec.loader and _NotifyingLoader(spec.loader, name)
                spec.loader = loader
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _watcher.callbacks.pop(self._name, []):
            callback(module)


_watcher = _ImportWatcher()
