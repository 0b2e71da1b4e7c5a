"""The events that say what --quick left out."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from samedevice.events.records import Event
from samedevice.events.sites import Site


class Shortened(Enum):
    TRAINING = auto()  # iterations of a loop that trains
    ROWS = auto()  # iterations of any other loop, so what it collects is incomplete
    MODEL = auto()  # calls of a model, which got the outputs of an earlier batch
    SETTING = auto()  # an interval or a limit of a framework


@dataclass(eq=False, repr=False)
class Shortcut(Event):
    """--quick left something out."""

    kind: Shortened
    site: Site | None
    what: str
    length: int | None = None  # the full length of a loader whose len() a framework was given shorter


@dataclass(eq=False, repr=False)
class TimeSaved(Event):
    """An estimate of how much longer the job would have taken without one use of a shortcut."""

    kind: Shortened
    site: Site | None
    seconds: float  # if the shortcuts inside the loop stay
    seconds_in_full: float  # if they go too


@dataclass(eq=False, repr=False)
class Missed(Event):
    """--quick skipped something that the real job reaches."""

    site: Site
    what: str
    is_vital: bool  # the run cannot be clean without it


@dataclass(eq=False, repr=False)
class StepAwaited(Event):
    """--quick skipped iterations of training before an optimizer had taken its first step."""
