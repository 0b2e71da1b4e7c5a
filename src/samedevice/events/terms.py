"""The terms that the descriptions of libraries use. They stand apart to be quick to import."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Unsupported(NamedTuple):
    """Something that the program needs and virtual GPUs cannot run."""

    feature: str
    workaround: str


class Step(Enum):
    """A call that sets up the devices or the ranks."""

    GROUP_MADE = auto()  # the default process group
    GROUP_DESTROYED = auto()
    ACCELERATOR = auto()
    TRAINING_ARGUMENTS = auto()
    LIGHTNING = auto()  # a Trainer or a Fabric was made
