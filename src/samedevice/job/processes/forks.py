"""Stands in for multiprocessing's fork where the system has none: a spawned process gets a copy of what it uses."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from multiprocessing import context, reduction
from typing import Any

import cloudpickle

from samedevice.dropins import shipping
from samedevice.events.terms import Unsupported
from samedevice.job.errors import not_emulated
from samedevice.job.hooks import around
from samedevice.job.state import job

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


class _Starting(set[int]):
    """The ids of the process objects that are being sent."""


def _definitions() -> dict[str, Any]:
    """The main script's functions and classes, by whose names a pool is later given its tasks."""
    found = {}
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == "__main__":
            with contextlib.suppress(Exception):  # it may be one that no task needs
                cloudpickle.dumps(value)
                found[name] = value
    return found


def _arrive(packed: bytes, had_started_cuda: bool) -> Any:
    process, definitions = shipping.unpack(packed)
    vars(sys.modules["__main__"]).update(definitions)
    if had_started_cuda:
        importlib.import_module("torch")
        from samedevice.job.gpus import machine

        machine.visible()
        machine.break_after_fork()
    return process


class _Copy:
    def __init__(self, process: Any) -> None:
        self._process = process

    def __reduce__(self) -> tuple[Any, ...]:
        is_in_pool = getattr(self._process._target, "__module__", "") in _POOLS
        try:
            packed = shipping.pack((self._process, _definitions() if is_in_pool else {}))
        except Exception as error:
            feature = f"a forked process that inherits what cannot be copied ({error})"
            raise not_emulated(Unsupported(feature, "rehearse under WSL, or without worker processes")) from error
        return _arrive, (packed, job.machine.visible is not None)


class ForkProcess(context.SpawnProcess):
    _start_method = "fork"

    @staticmethod
    def _Popen(process: Any) -> Any:
        job.unchecked(
            "what a fork would inherit, such as open files, locks and random state: this system cannot fork, so each "
            "such process was spawned with a copy of what it uses"
        )
        job.lasting[_Starting].add(id(process))
        try:
            with shipping.without_main(process.name):
                return context.SpawnProcess._Popen(process)
        finally:
            job.lasting[_Starting].discard(id(process))


class _ForkContext(context.SpawnContext):
    Process = ForkProcess


def install() -> None:
    vars(context)["_concrete_contexts"]["fork"] = _ForkContext()

    @around(reduction, "dump")
    def dump(original: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(_Copy(value) if id(value) in job.lasting[_Starting] else value, *args, **kwargs)
