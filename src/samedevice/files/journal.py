"""What each path was before a rehearsal first touched it. One JSON file an entry, in format 1."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import time
from pathlib import Path
from typing import NamedTuple

FORMAT = 1
ABSENT, FILE, FOLDER, LINK, SCRATCH = "absent", "file", "folder", "link", "scratch"


class Entry(NamedTuple):
    path: str
    kind: str  # SCRATCH is a temporary file or folder, which is left alone
    recorded: int
    mode: int = 0
    inode: int = 0
    modified: int = 0
    target: str = ""  # of a link


def ancestors(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *ancestors(parent)]


class Journal:
    """Change it only under the home's lock."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "journal"

    def _file(self, path: str, suffix: str) -> Path:
        return self.folder / (hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32] + suffix)

    def original(self, entry: Entry) -> Path:
        return self._file(entry.path, ".original")

    def get(self, path: str) -> Entry | None:
        file = self._file(path, ".json")
        return _read(file) if file.exists() else None

    def entries(self) -> list[Entry]:
        return [_read(file) for file in self.folder.glob("*.json")]

    def record(self, path: str, unlinking: bool = False, scratch: bool = False) -> Entry | None:
        """Return the entry that answers for a path, adding one if need be. Devices and pipes have none."""
        for each in (*reversed(ancestors(path)), path):
            if (entry := self.get(each)) and (each == path or entry.kind != FOLDER):
                if each == path and entry.kind == FILE and not unlinking:
                    self._unshare(entry)
                return entry
        entry = Entry(path, SCRATCH, time.time_ns()) if scratch else _describe(path)
        if entry is None:
            return None
        if entry.kind == FILE:
            _save(path, self.original(entry), unlinking)
        draft = self._file(path, ".draft")
        draft.write_text(json.dumps({"format": FORMAT, **entry._asdict()}), encoding="ascii")
        if entry.kind == FILE:
            _flush(draft)
        draft.replace(self._file(path, ".json"))
        return entry

    def _unshare(self, entry: Entry) -> None:
        """The deletion for which it was only linked has failed, and now the file is about to change."""
        if os.path.isfile(entry.path) and os.path.samefile(entry.path, self.original(entry)):
            _save(entry.path, draft := self._file(entry.path, ".draft"), unlinking=False)
            draft.replace(self.original(entry))

    def forget(self, entry: Entry) -> None:
        self._file(entry.path, ".json").unlink(missing_ok=True)
        self.original(entry).unlink(missing_ok=True)


def _read(file: Path) -> Entry:
    fields = json.loads(file.read_bytes())
    if fields.pop("format") != FORMAT:
        raise ValueError(f"{file} was written by a newer samedevice")
    return Entry(**fields)


def _describe(path: str) -> Entry | None:
    try:
        facts = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Entry(path, ABSENT, time.time_ns())
    kind = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}.get(stat.S_IFMT(facts.st_mode))
    if kind is None:
        return None
    target = os.readlink(path) if kind == LINK else ""
    return Entry(path, kind, time.time_ns(), stat.S_IMODE(facts.st_mode), facts.st_ino, facts.st_mtime_ns, target)


def _save(path: str, copy: Path, unlinking: bool) -> None:
    copy.unlink(missing_ok=True)  # left by a process that was killed here
    if unlinking and os.stat(path).st_nlink == 1:
        try:
            return os.link(path, copy)  # deleting a large folder then takes no room
        except OSError:
            pass
    try:
        shutil.copyfile(path, copy)
        _flush(copy)
    except OSError:
        copy.unlink(missing_ok=True)
        raise


def _flush(file: Path) -> None:
    with open(file, "ab") as opened:
        os.fsync(opened.fileno())
