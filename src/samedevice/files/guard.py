"""Runs in each Python process of the job, and enters every path in the journal just before it changes."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from samedevice import system
from samedevice.files import home, journal, native_writers
from samedevice.files.shared import SharedPaths

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
CANNOT_SAVE = "samedevice could not save the original of"

on_write: list[Callable[[str, bool], None]] = []  # gets each file opened for writing, and whether it is appended to


class _Thread(threading.local):
    busy = False


def _absolute(path: Any, folder_fd: int | None = None, follow: bool = False) -> str | None:
    """With links resolved, except for the last part if the operation acts on a link itself."""
    if isinstance(path, int):
        return None  # an open file, which was entered when it was opened
    text = os.fsdecode(path)
    if folder_fd is not None and folder_fd >= 0:
        text = os.path.join(system.path_of(folder_fd), text)
    parent, name = os.path.split(text.rstrip(os.sep) or text)
    whole = follow or name in ("", ".", "..")
    return os.path.realpath(text) if whole else os.path.join(os.path.realpath(parent), name)


class Guard:
    def __init__(self, run: Path | None, events: Path, shared: Iterable[str]) -> None:
        """Without a run, files are only watched."""
        self._run, self._events, self._thread = run, str(events), _Thread()
        self._shared = SharedPaths([self._events, *shared])
        self._known: set[str] = set()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.mkdir": self._make_folder,
            "os.remove": self._remove,
            "os.rmdir": self._remove,
            "os.rename": self._rename,
            "os.link": self._link,
            "os.symlink": lambda source, path, folder: self._enter(_absolute(path, folder)),
            "os.truncate": lambda path, _: self._enter(_absolute(path, follow=True)),
            "os.chmod": lambda path, _, folder: self._enter(_absolute(path, folder, follow=True)),
            "os.utime": lambda path, _, __, folder: self._enter(_absolute(path, folder, follow=True)),
            "shutil.copyfile": lambda source, path: self._enter(_absolute(path, follow=True)),
            "sqlite3.connect": self._open_database,
            "tempfile.mkstemp": self._make_temporary,
            "tempfile.mkdtemp": self._make_temporary,
            native_writers.EVENT: lambda path: self._open(path, "w", os.O_WRONLY | os.O_TRUNC),
        }

    def install(self) -> None:
        handlers, thread = self._handlers, self._thread

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not thread.busy:
                thread.busy = True
                try:
                    handlers[event](*arguments)
                finally:
                    thread.busy = False

        sys.addaudithook(hear)
        native_writers.install()

    def _enter(self, path: str | None, **how: bool) -> None:
        if path is None or self._run is None or path in self._known or not self._is_users(path):
            return
        try:
            with home.locked(self._run.parent):
                journal.Journal(self._run).record(path, **how)
        except OSError as error:
            # Raised in the program, which then leaves the file as it is.
            raise OSError(error.errno, f"{CANNOT_SAVE} {path} in {self._run}: {error.strerror}") from None
        if not how:
            self._known.add(path)

    def _is_users(self, path: str) -> bool:
        return path not in self._shared and not self._shared.leads_to_one(path)

    def _open(self, given: Any, mode: str | None, flags: int) -> None:
        if not flags & _WRITING or isinstance(given, int):
            return
        # /dev/stdout leads to whatever file the shell was told to fill.
        if os.fsdecode(given).startswith((self._events, "/dev/std", "/dev/fd/", "/proc/")):
            return
        path = _absolute(given, follow=True)
        if path is not None and not os.path.isdir(path):
            self._enter(path)
            if on_write and self._is_users(path):
                for listener in on_write:
                    listener(path, not flags & os.O_TRUNC)

    def _make_folder(self, path: Any, mode: int, folder: int) -> None:
        # One that exists is entered too: another rehearsal may have made it, and must not take it away now.
        if (absolute := _absolute(path, folder)) and (os.path.isdir(absolute) or not os.path.lexists(absolute)):
            self._enter(absolute)

    def _link(self, old: Any, new: Any, old_folder: int, new_folder: int) -> None:
        self._enter(_absolute(old, old_folder, follow=True))  # it can now be changed under another name
        self._enter(_absolute(new, new_folder))

    def _remove(self, path: Any, folder: int) -> None:
        self._enter(_absolute(path, folder), unlinking=True)

    def _rename(self, old: Any, new: Any, old_folder: int, new_folder: int) -> None:
        source, target = _absolute(old, old_folder), _absolute(new, new_folder)
        if source is None or target is None or not os.path.lexists(source):
            return
        tree = () if os.path.islink(source) else os.walk(source)
        inside = [os.path.join(top, name) for top, folders, files in tree for name in folders + files]
        for path in (source, *inside):
            self._enter(path)
            self._enter(target + path[len(source) :], unlinking=True)

    def _open_database(self, name: Any) -> None:
        text = os.fsdecode(name)
        path, _, options = text.removeprefix("file:").partition("?") if text.startswith("file:") else (text, "", "")
        if path not in ("", ":memory:") and "mode=ro" not in options and "mode=memory" not in options:
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._enter(_absolute(path + suffix, follow=True))

    def _make_temporary(self, path: Any) -> None:
        absolute = _absolute(path)
        if absolute and os.path.dirname(absolute) == os.path.realpath(sys.modules["tempfile"].gettempdir()):
            self._enter(absolute, scratch=True)
