"""The event of a job that has outgrown the machine on which it is rehearsed."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from samedevice.events.records import Event


class Bound(Enum):
    """What limits a job's memory."""

    MACHINE = auto()
    CONTROL_GROUP = auto()  # as of a container or a SLURM job
    SETTING = auto()  # --host-memory


@dataclass(eq=False, repr=False)
class HostMemoryShort(Event):
    """The supervisor has stopped the job. The sizes are in bytes."""

    bound: Bound
    total: int
    held: int
    held_by_others: int
