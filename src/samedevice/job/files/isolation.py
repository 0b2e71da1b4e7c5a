"""Runs the user's code a second time for one of our own checks, and stops it before it has any side effect."""

from __future__ import annotations

import functools
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from samedevice import system
from samedevice.job import sensors
from samedevice.job.files import calls, guard, native_writers
from samedevice.job.state import job

T = TypeVar("T")

_EFFECTS = frozenset(
    """os.remove os.rmdir os.rename os.link os.symlink os.truncate os.chmod os.chown os.utime os.system os.exec os.fork
    os.posix_spawn os.spawn subprocess.Popen socket.connect socket.sendto sqlite3.connect""".split()  # noqa: SIM905
) | {native_writers.EVENT}


class _Effect(BaseException):
    """Raised when the code is about to have a side effect. `except Exception` does not catch it."""


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    repeat = job.lasting[calls.Isolation]
    if repeat.thread not in (0, threading.get_ident()):
        return
    if event in ("open", "os.mkdir") and sensors.is_record(arguments[0]):
        return
    writes = event == "open" and arguments[2] & guard.WRITING and not isinstance(arguments[0], int)
    makes = event == "os.mkdir" and not os.path.isdir(arguments[0])
    if event in _EFFECTS or makes or (writes and arguments[0] != os.devnull):
        repeat.was_stopped = True
        raise _Effect(event)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _stopping_at_effects(function: Callable[[], T], thread: int) -> T | None:
    _listen()
    repeat = job.lasting[calls.Isolation]
    repeat.thread, repeat.was_stopped = thread, False
    try:
        result = function()
    except _Effect:
        return None
    finally:
        repeat.thread = None
    return None if repeat.was_stopped else result


def _open_nowhere(original: Any, /, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Redirect writes to the null device, so that a model that logs to a file can still be checked."""
    mode = args[0] if args else kwargs.get("mode", "r")
    only_writes = set(mode) & set("wa") and "+" not in mode and not isinstance(file, int)
    return original(os.devnull if only_writes else file, *args, **kwargs)


def in_this_process(function: Callable[[], T]) -> tuple[T | None, list[str]]:
    """Call the function in a process that is thrown away afterwards. Also return which parts of ours failed."""
    sys.dont_write_bytecode = True
    job.lasting[calls.Isolation].in_fork = True
    calls.around_built_in(io, "open", _open_nowhere)
    native_writers.install()
    known = len(job.failures)
    return _stopping_at_effects(function, thread=0), job.failures[known:]


def in_a_fork(function: Callable[[], T], timeout: float) -> T | None:
    """Return the function's result, or None if it fails, tries to have a side effect, or the system cannot fork."""
    result, failures = system.in_a_fork(functools.partial(in_this_process, function), timeout) or (None, [])
    for reason in failures:  # the fork sends no events
        job.part_failed(reason)
    return None if failures else result


def in_this_thread(function: Callable[[], T]) -> T | None:
    """The fallback for a system that cannot fork. It cannot stop a write to a file that is already open."""
    return _stopping_at_effects(function, threading.get_ident())
