"""Listens to Python's audit events in each process of the job, and records every change to a file beforehand."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable
from typing import Any

from samedevice import system
from samedevice.files.journal import ABSENT, Action, Facts, Kind, facts_of, is_within, paths_below
from samedevice.job import signals
from samedevice.job.files import calls, databases, native_writers
from samedevice.job.files.open_files import OpenFiles
from samedevice.job.files.recorder import Hold, Recorder
from samedevice.job.files.shared import SharedPaths
from samedevice.job.files.spellings import Spellings
from samedevice.job.state import job

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def _absolute(path: Any, folder_fd: int | None = None, follow: bool = False) -> str:
    """Return the path with symbolic links resolved. Without `follow`, a link in the last part is kept."""
    text = os.fsdecode(path)
    if folder_fd is not None and folder_fd >= 0:
        text = os.path.join(system.path_of(folder_fd), text)
    parent, name = os.path.split(text.rstrip(os.sep) or text)
    whole = follow or name in ("", ".", "..")
    real = os.path.realpath(text) if whole else os.path.join(os.path.realpath(parent), name)
    return job.lasting[Spellings].of(real)


def _facts(path: str) -> Facts | None:
    """Return None for a path that the system rejects. The program's call will then fail with its own error."""
    try:
        return facts_of(path)
    except (OSError, ValueError):
        return None


def _tree(path: str) -> list[str]:
    return [path] if os.path.islink(path) else [path, *paths_below(path)]


def _can_rename(source: str, target: str) -> bool:
    """Predict whether a rename will succeed, so that a whole tree is not saved for a call that fails.

    `shutil.move` makes such a call whenever it moves across file systems.
    """
    moved, replaced, parent = _facts(source), _facts(target), _facts(os.path.dirname(target))
    if not (moved and replaced and parent) or Kind.ABSENT in (moved.kind, parent.kind) or is_within(target, source):
        return False
    if moved.kind is not Kind.FOLDER:
        return replaced.kind is not Kind.FOLDER
    if system.WINDOWS and replaced.kind is not Kind.FOLDER:  # there, a folder can replace a file
        return moved.device == parent.device
    is_free = replaced.kind is Kind.ABSENT or (replaced.kind is Kind.FOLDER and not os.listdir(target))
    return (is_free or replaced.identity == moved.identity) and moved.device == parent.device


class Watcher:
    """Announces which files are opened for writing. It does not protect them."""

    def __init__(self, events: str, shared: SharedPaths) -> None:
        self._events, self._shared = _absolute(events, follow=True), shared
        # /dev/stdout resolves to the file that the shell redirects to, which must not be undone.
        self._ignored_prefixes: tuple[str, ...] = (events, "/dev/std", "/dev/fd/", "/proc/")
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.mkdir": lambda path, _, folder: self._make_folder(_absolute(path, folder)),
            native_writers.EVENT: lambda path: self._open(path, "w", os.O_WRONLY | os.O_TRUNC),
        }

    def install(self) -> None:
        handlers = self._handlers

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not job.lasting[calls.Isolation].in_fork:
                handlers[event](*arguments)

        sys.addaudithook(hear)
        native_writers.install()

    def _open(self, given: Any, mode: str | None, flags: int) -> None:
        if not flags & WRITING or isinstance(given, int) or os.fsdecode(given).startswith(self._ignored_prefixes):
            return
        call = calls.thread.call
        path = _absolute(given, call.folder if call else None, follow=True)
        if (facts := _facts(path)) and facts.kind in (Kind.ABSENT, Kind.FILE):
            self._write(path, flags)
            has_listeners = signals.FILE_WRITTEN.listeners
            if has_listeners and not is_within(path, self._events) and self._shared.find(path) is None:
                signals.FILE_WRITTEN.send(path, not flags & os.O_TRUNC)

    def _make_folder(self, path: str) -> None:
        self._make(path, Facts(Kind.FOLDER))
        if signals.FOLDER_MADE.listeners and not is_within(path, self._events) and self._shared.find(path) is None:
            signals.FOLDER_MADE.send(path)

    def _write(self, path: str, flags: int) -> None:
        """Handle a file that is about to be opened for writing. `Guard` overrides this."""

    def _make(self, path: str, facts: Facts) -> None:
        """Handle a folder or a link that is about to be made. `Guard` overrides this."""


class Guard(Watcher):
    """A watcher that also has each change recorded in the journal, so that it can be undone."""

    def __init__(self, events: str, shared: SharedPaths, recorder: Recorder) -> None:
        super().__init__(events, shared)
        self._recorder, self._files = recorder, OpenFiles(recorder)
        self._state = _absolute(recorder.run.parent)
        self._ignored_prefixes += (os.path.join(recorder.run.parent, ""),)
        self._noted_shared_folders: set[str] = set()
        self._noted_existing_folders: set[str] = set()
        self._handlers |= {
            "os.symlink": self._make_symbolic_link,
            "os.link": self._link,
            "os.remove": self._remove,
            "os.rmdir": self._remove,
            "os.rename": self._rename,
            "os.truncate": lambda path, _: self._alter(path, None, keeps_content=False),
            "os.chmod": lambda path, _, folder: self._alter(path, folder, keeps_content=True),
            "os.utime": lambda path, _, __, folder: self._alter(path, folder, keeps_content=True),
            "mmap.__new__": self._map,
            "sqlite3.connect": lambda name: databases.hear_connection(name, self._begin_database),
            "tempfile.mkstemp": self._make_temporary,
            "tempfile.mkdtemp": self._make_temporary,
        }

    def install(self) -> None:
        super().install()
        self._files.install()
        databases.install(self._begin_database, lambda path: path in self._recorder.ledger().names)
        for name in ("truncate", "ftruncate", "chmod", "fchmod", "utime"):
            calls.around_built_in(os, name, self._until_it_returns)

    @staticmethod
    def _until_it_returns(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with calls.changing_files():
            return original(*args, **kwargs)

    def _is_users(self, path: str) -> bool:
        """Return whether changes to this path have to be undone."""
        if is_within(path, self._events) or is_within(path, self._state) or _facts(path) is None:
            return False
        shared = self._shared.find(path)
        if shared is None:
            return not self._recorder.ledger().is_scratch(path)
        if os.path.basename(shared.folder) == "__pycache__":  # undone inside a folder that the job made
            parent = self._recorder.ledger().names.get(os.path.dirname(shared.folder))
            return bool(parent and parent.before.kind is not Kind.FOLDER)
        if shared.folder and shared.folder not in self._noted_shared_folders:
            self._noted_shared_folders.add(shared.folder)
            self._recorder.note(Action.SHARED, shared.folder, shared.reason)
        return False

    def _begin(self, path: str, keeps_content: bool) -> None:
        # One of the user's files can be reached through a temporary folder too, once it is moved or linked there.
        if self._is_users(path) or self._is_original(path):
            self._until_the_call_ends(self._recorder.begin(path, keeps_content))

    def _is_original(self, path: str) -> bool:
        facts = _facts(path)
        return bool(facts and facts.kind is Kind.FILE and self._recorder.is_original(facts))

    @staticmethod
    def _until_the_call_ends(hold: Hold) -> None:
        if calls.thread.call:
            calls.thread.call.holds.append(hold)

    def _write(self, path: str, flags: int) -> None:
        self._begin(path, keeps_content=bool(flags & os.O_EXCL or (flags & os.O_APPEND and not flags & os.O_TRUNC)))

    def _alter(self, given: Any, folder: int | None, keeps_content: bool) -> None:
        if not isinstance(given, int):
            self._begin(_absolute(given, folder, follow=True), keeps_content)
        elif given in self._files.followed:
            self._until_the_call_ends(self._recorder.begin(given, keeps_content))
        elif os.path.isabs(path := system.path_of(given)) and os.path.exists(path) and keeps_content:
            self._begin(path, keeps_content)

    def _map(self, descriptor: int, length: int, access: int, offset: int) -> None:
        mmap = sys.modules["mmap"]
        if access in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE):
            self._files.outlives_closing(descriptor)

    def _begin_database(self, given: str) -> Hold | None:
        path = _absolute(given, follow=True)
        return self._recorder.begin_database(path) if self._is_users(path) and not os.path.isdir(path) else None

    def _make(self, path: str, facts: Facts) -> None:
        if not self._is_users(path):
            return
        if not os.path.lexists(path):
            self._recorder.rearrange({path: facts})
        elif path not in self._noted_existing_folders and os.path.isdir(path):
            # Another rehearsal may have made this folder, and must not remove it while this one uses it.
            self._noted_existing_folders.add(path)
            self._recorder.note(Action.LOOK, path, facts=facts_of(path))

    def _make_symbolic_link(self, target: Any, path: Any, folder: int) -> None:
        self._make(_absolute(path, folder), Facts(Kind.LINK, target=os.fsdecode(target)))

    def _link(self, old: Any, new: Any, old_folder: int, new_folder: int) -> None:
        source, target = _absolute(old, old_folder), _absolute(new, new_folder)
        if is_within(target, self._state) or not os.path.lexists(source) or os.path.lexists(target):
            return
        # Systems differ in whether they link a symbolic link, or the file that it leads to.
        for path in dict.fromkeys((source, os.path.realpath(source))):
            if (facts := _facts(path)) and facts.kind in (Kind.FILE, Kind.LINK):
                results = {target: facts} if self._is_users(target) else {}
                if self._recorder.ledger().is_scratch(path):
                    self._recorder.adopt(path)
                    self._recorder.rearrange(results)
                elif results or self._is_users(path):
                    self._recorder.rearrange(results, [path])

    def _protect_state(self, path: str) -> None:
        """Refuse to remove or move the journal. SAMEDEVICE_HOME may be inside a folder that the job clears out."""
        overlaps = is_within(path, self._state) or (is_within(self._state, path) and os.path.isdir(path))
        if overlaps and not self._recorder.lock.is_held_here():
            raise PermissionError(errno.EPERM, self._recorder.refusal(path, "the journal itself would go with it"))

    def _remove(self, given: Any, folder: int) -> None:
        self._protect_state(path := _absolute(given, folder))
        if self._is_users(path) and facts_of(path).kind not in (Kind.ABSENT, Kind.SPECIAL):
            self._recorder.rearrange({path: ABSENT})

    def _rename(self, old: Any, new: Any, old_folder: int, new_folder: int) -> None:
        source, target = _absolute(old, old_folder), _absolute(new, new_folder)
        self._protect_state(source)
        if system.WINDOWS and os.path.isdir(source) and os.path.isfile(target):
            self._remove(target, -1)  # the file may be gone even if the call then fails
        leaves, arrives = self._is_users(source), self._is_users(target)
        if not (leaves or arrives) or not _can_rename(source, target):
            return
        if arrives and self._shared.find(target) is None:
            signals.FILE_RENAMED.send(source, target)
        from_scratch = self._recorder.ledger().is_scratch(source) or is_within(source, self._events)
        results = {}
        for path in _tree(source):
            if (facts := facts_of(path)).kind not in (Kind.ABSENT, Kind.SPECIAL):
                if from_scratch:
                    self._recorder.adopt(path)
                else:
                    results[path] = ABSENT
                if arrives:
                    results[target + path[len(source) :]] = facts
        self._recorder.rearrange(results)

    def _make_temporary(self, given: Any) -> None:
        path = _absolute(given)
        is_in_temporary_folder = os.path.dirname(path) == _absolute(sys.modules["tempfile"].gettempdir(), follow=True)
        if is_in_temporary_folder and not os.path.lexists(path):
            self._recorder.note(Action.SCRATCH, path)
