"""Sends code to a spawned process by value, so that the process need not import the main script."""

from __future__ import annotations

import contextlib
import io
import marshal
import pickle
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator
from multiprocessing import reduction, spawn
from types import CodeType
from typing import Any, ClassVar

import cloudpickle

_starting = threading.Lock()


class _MainGlobals(dict[str, Any]):
    """The main script's functions go on sharing their globals, in the main module of the process that gets them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Extends cloudpickle with multiprocessing's reducers for locks and shared tensors."""

    dispatch_table: ClassVar[Any] = ChainMap(
        vars(reduction.ForkingPickler)["_extra_reducers"], cloudpickle.Pickler.dispatch_table
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.globals_ref[id(_main_globals())] = _MainGlobals()
        self.main_classes: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type) and value.__module__ == "__main__" and value.__qualname__.isidentifier():
            self.main_classes[value.__qualname__] = value
        return super().reducer_override(value)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    pickler.dump(dict(pickler.main_classes))
    return file.getvalue()


def unpack(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    # A batch may be an instance of a class from the main script, and pickle looks that class up by name.
    _main_globals().update(unpickler.load())
    return value


@contextlib.contextmanager
def without_main(process_name: str) -> Iterator[None]:
    """The process of this name that is spawned inside the block does not import the main script."""

    def preparation(name: str) -> dict[str, Any]:
        return {key: value for key, value in stock(name).items() if name != process_name or "init_main" not in key}

    with _starting:
        stock, spawn.get_preparation_data = spawn.get_preparation_data, preparation
        try:
            yield
        finally:
            spawn.get_preparation_data = stock
