"""All that differs between Windows and the other systems."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import selectors
import shlex
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")

WINDOWS = sys.platform == "win32"
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)  # the interface's name, where gloo takes one
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
# For a child that Ctrl-C, and a signal to our process group, must not reach.
DETACHED: dict[str, Any] = {"creationflags": 0x208} if WINDOWS else {"start_new_session": True}


def state_folder() -> Path:
    if WINDOWS:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home())
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Application Support"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")


def lock(file: IO[bytes], wait: bool = True) -> bool:
    """Take an open file's lock, which lasts until it is closed or its process dies."""
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                file.seek(2**30)  # past the content, which a lock would make unreadable
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
        except (BlockingIOError, PermissionError):
            if not wait:
                return False
            time.sleep(0.01)


def path_of(descriptor: int) -> str:
    """Of an open folder. Windows has no such descriptors."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def write_launcher(folder: Path, name: str, command: list[str]) -> None:
    """Make `name` a program in the folder, which runs the command with its own arguments added."""
    if WINDOWS:
        (folder / f"{name}.bat").write_text(f"@{subprocess.list2cmdline(command)} %*\n", encoding="utf-8")
    else:
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', encoding="utf-8")
        (folder / name).chmod(0o755)


def describe_exit(code: int) -> str:
    if code < 0 and not WINDOWS:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


@functools.cache
def after_fork(step: Callable[[], None]) -> None:
    """Run it in every forked child from now on. Asking again changes nothing."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=step)


def in_a_fork(function: Callable[[], T], timeout: float) -> T | None:
    """The result of a call in a silent copy of this process. None if it fails, or the system cannot fork."""
    if sys.platform == "win32":
        return None
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads; the timeout covers a lock that one of them held
        child = os.fork()
    if not child:
        try:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(writing, pickle.dumps(function()))
        finally:
            os.kill(os.getpid(), signal.SIGKILL)  # nothing of the parent's may be flushed or finalised
    os.close(writing)
    with open(reading, "rb") as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        try:
            data = pipe.read() if selector.select(timeout) else b""
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    result: T | None = pickle.loads(data) if data else None
    return result
