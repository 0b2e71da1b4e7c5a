"""Announces the start of this process, and signs off with its exit status."""

from __future__ import annotations

import _sitebuiltins
import opcode
import os
import sys
import threading
from types import FrameType
from typing import Any

from samedevice import system
from samedevice.events.processes import ProcessBegan, SignedOff, TorchRequested
from samedevice.job import signals
from samedevice.job.hooks import listen
from samedevice.job.imports import before_import
from samedevice.job.state import job

_NO_PROGRAM = ("subprocess", system.__name__)  # their forks turn into another command, or run a check of ours
_CANNOT_OPEN_SCRIPT = 2  # Python's own exit status


class _Exit:
    status: int | None = None
    outermost: FrameType | None = None  # of the stack that called sys.exit


def _stack() -> list[FrameType]:
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames


def _begin(is_worker: bool) -> None:
    job.emit(
        ProcessBegan(tuple(sys.orig_argv[1:]), os.getppid(), system.process_group(), is_worker, system.launchers())
    )


def announce() -> None:
    _begin(is_worker="--multiprocessing-fork" in sys.orig_argv)
    before_import("torch", lambda: job.emit(TorchRequested()))
    if sys.argv[0].endswith(".py") and not os.path.exists(sys.argv[0]):
        job.lasting[_Exit].status = _CANNOT_OPEN_SCRIPT


def _on_fork() -> None:
    job.lasting.pop(_Exit, None)
    callers = (frame.f_globals.get("__name__") for frame in _stack())
    if next((name for name in callers if not str(name).startswith("samedevice.job.")), None) not in _NO_PROGRAM:
        _begin(is_worker=True)


def _on_exit_request(code: Any = None) -> None:
    if threading.current_thread() is threading.main_thread():
        known = job.lasting[_Exit]
        known.status = code if isinstance(code, int) else int(code is not None)
        known.outermost = _stack()[-1]


def _on_immediate_exit(status: int) -> None:
    known = job.lasting[_Exit]
    known.status, known.outermost = status, None


def _has_returned(frame: FrameType) -> bool:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _sign_off() -> None:
    known = job.lasting[_Exit]
    was_caught = known.outermost is not None and _has_returned(known.outermost)
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    job.emit(SignedOff(1 if was_interrupted else None if was_caught else known.status))


def _on_exec(*args: Any, **kwargs: Any) -> None:
    signals.REPORT_DUE.send()
    job.emit(SignedOff(None))


def install() -> None:
    """Call it before `exits.watch`, so that the status of os._exit is known when the process signs off."""
    listen(sys, "exit")(_on_exit_request)
    listen(_sitebuiltins.Quitter, "__call__")(lambda _, code=None: _on_exit_request(code))
    listen(os, "_exit")(_on_immediate_exit)
    for name in ("execv", "execve"):
        listen(os, name)(_on_exec)
    signals.FORKED.listen(_on_fork)
    signals.EXITING.listen(_sign_off)
