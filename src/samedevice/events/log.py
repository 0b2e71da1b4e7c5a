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


def write_to(folder: Path) -> None:
    global _folder
    _folder = folder


def emit(event: Event) -> None:
    if _folder is None:
        return
    event.pid, event.time, event.rank = os.getpid(), time.time(), rank
    # A process that outlives its run has nowhere to report, and must not fail for that.
    with contextlib.suppress(OSError), open(_folder / f"{event.pid}.events", "ab", buffering=0) as file:
        file.write(pickle.dumps(event))


def unchecked(what: str) -> None:
    """Say, once, that part of the program ran without CUDA's rules."""
    if what not in _said:
        _said.add(what)
        emit(Unchecked(what))


def read(folder: Path) -> list[Event]:
    events = []
    for path in folder.glob("*.events"):
        # A killed process may leave half a record at the end.
        with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                events.append(pickle.load(file))
    return sorted(events, key=lambda event: event.time)
