"""Each process appends its events to its own file in the run folder, and the command merges them."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from pathlib import Path

from samedevice.events.records import Event, Unchecked

_folder: Path | None = None
_said: set[str] = set()
rank: int | None = None
job = 0  # once there is a process group of several ranks: the process id of its first
node = 0


def write_to(folder: Path | None) -> Path | None:
    """Returns the folder that was in use."""
    global _folder
    previous, _folder = _folder, folder
    forget()
    return previous


def forget() -> None:
    """The next report is to hear again what went unchecked."""
    _said.clear()


def emit(event: Event) -> None:
    if _folder is None:
        return
    event.pid, event.time, event.rank = os.getpid(), time.time(), rank
    event.job, event.node = job, node
    _append(_folder / f"{event.pid}.events", event)


def emit_beside(pid: int, folder: Path, event: Event) -> None:
    """Add to another process's events, so that everyone who reads those gets this one too."""
    event.time = time.time()
    for path in folder.rglob(f"{pid}.events"):
        _append(path, event)


def _append(path: Path, event: Event) -> None:
    # A process that outlives its run has nowhere to report, and must not fail for that.
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(pickle.dumps(event))


def unchecked(what: str) -> None:
    """Say, once, that part of the program ran without CUDA's rules."""
    if what not in _said:
        _said.add(what)
        emit(Unchecked(what))


class Reader:
    """Reads a run's events as they arrive, with those of the blocks inside it, which have folders inside its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[Path, int] = {}

    def new_events(self) -> list[Event]:
        events = []
        found = (Path(top, name) for top, _, names in os.walk(self.folder) for name in names)
        for path in (each for each in found if each.suffix == ".events"):
            # The last record may be half written, for now or, if its process was killed, for good.
            with contextlib.suppress(EOFError, pickle.UnpicklingError, FileNotFoundError), path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while True:
                    events.append(pickle.load(file))
                    self._offsets[path] = file.tell()
        return events
