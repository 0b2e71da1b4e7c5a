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


def write_to(folder: Path | None) -> None:
    global _folder
    _folder = folder


def emit(event: Event) -> None:
    if _folder is None:
        return
    event.pid, event.time, event.rank = os.getpid(), time.time(), rank
    event.job, event.node = job, node
    # A process that outlives its run has nowhere to report, and must not fail for that.
    with contextlib.suppress(OSError), open(_folder / f"{event.pid}.events", "ab", buffering=0) as file:
        file.write(pickle.dumps(event))


def unchecked(what: str) -> None:
    """Say, once, that part of the program ran without CUDA's rules."""
    if what not in _said:
        _said.add(what)
        emit(Unchecked(what))


class Reader:
    """Reads a run's events as they arrive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offsets: dict[Path, int] = {}

    def new_events(self) -> list[Event]:
        events = []
        for path in self.folder.glob("*.events"):
            # The last record may be half written, for now or, if its process was killed, for good.
            with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
                file.seek(self._offsets.get(path, 0))
                while True:
                    events.append(pickle.load(file))
                    self._offsets[path] = file.tell()
        return events
