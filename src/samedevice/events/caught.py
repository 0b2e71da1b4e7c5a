"""An error that the virtual GPUs raised, and that did not end the process."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from samedevice.events.crash import Crash
from samedevice.events.evidence import Revised
from samedevice.events.sites import Site


class Sequel(Enum):
    """What became of the work that was refused."""

    LOST = auto()
    RECOVERED = auto()  # a retry or a fallback did it
    PROBED = auto()  # the program only wanted to know whether it would fail
    EXPECTED = auto()  # a library tried it for its own purposes, or a test asserted the error


@dataclass(eq=False, repr=False)
class Caught(Revised):
    crash: Crash
    catcher: Site | None  # None if a library caught it, as a thread pool does
    sequel: Sequel
    count: int
