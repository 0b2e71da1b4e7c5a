"""The events that say what came of the values which --shapes-only makes up."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from samedevice.events.records import Event
from samedevice.events.sites import Site


class Question(Enum):
    """What an observer finds out from values. The texts follow "whether" in reports."""

    SAMPLES = "the ranks get different samples"
    NOISE = "the ranks draw different noise"
    WEIGHTS = "the ranks' weights stay equal"
    METRICS = "metrics and totals are combined correctly"
    GATHERED = "a loss uses gathered features correctly"
    PARALLEL_RESULT = "DataParallel's result equals the bare model's"


@dataclass(eq=False, repr=False)
class Unanswered(Event):
    """An observer met made-up values where it needs real ones."""

    question: Question


class Use(Enum):
    """What the program has taken from made-up values."""

    CONDITION = auto()
    NUMBER = auto()
    SHAPE = auto()  # as the result of nonzero has one


@dataclass(eq=False, repr=False)
class MadeUpRead(Event):
    """Made-up values have reached Python. Only the first few reads at each place are sent."""

    use: Use
    stack: list[Site]  # the user's lines, the outermost first
    reader: str  # the library's function that read them, or "" if the last of those lines did
    in_model: bool
    digest: int  # of what was read
