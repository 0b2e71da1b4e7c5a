"""The events from which deadlocks are found and explained."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from samedevice.events.records import Event
from samedevice.events.sites import Caller, Site


class Queue(NamedTuple):
    """A sequence of operations that all of its members must enqueue in the same order."""

    name: str
    members: tuple[tuple[int, int], ...]  # the rank and process id of each
    is_nccl: bool = True  # otherwise it is gloo's


class Batches(NamedTuple):
    """How far the latest pass over a DataLoader has come."""

    taken: int
    length: int | None  # for an iterable dataset, it is known once a pass has ended


@dataclass
class Collective:
    name: str
    tensor: str  # its shape and dtype
    queue: Queue
    origin: Caller
    in_backward: bool
    signature: str = ""  # all that the ranks must agree on
    number: int = 0  # its position in the queue, from 1
    serial: int = 0  # its position among all of this rank's collectives
    gpu: int | None = None
    communicator: int = 0  # which of this rank's GPUs it runs on, in order of first use, or 0 for any
    disputed: bool = False  # every member has enqueued it, and their signatures differ


@dataclass(eq=False, repr=False)
class Joining(Event):
    """The process waits in init_process_group for the other ranks, until it sends Resumed."""

    site: Site | None
    number: int  # the rank that it claims
    world_size: int


@dataclass(eq=False, repr=False)
class RankJoined(Event):
    """The process has a process group."""


@dataclass(eq=False, repr=False)
class SubgroupUsed(Event):
    """The first collective of a group that has only some of the ranks."""

    name: str  # PyTorch counts the calls of new_group, so all ranks must make them all
    ranks: tuple[int, ...]
    site: Site | None


@dataclass(eq=False, repr=False)
class RankLeft(Event):
    site: Site | None
    enqueued: dict[Queue, int]
    progress: dict[Site | None, Batches]  # by the line that made the loader
    history: list[Collective] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Blocked(Event):
    """A rank is waiting, and stays so until it sends Resumed."""

    collective: Collective
    enqueued: dict[Queue, int]
    stack: list[Site]
    progress: dict[Site | None, Batches] = field(default_factory=dict)
    history: list[Collective] = field(default_factory=list)  # the last few that it enqueued
    joined: Site | None = None  # the line that made its process group
    synced_logs: frozenset[Site] = frozenset()  # the lines that logged a value for a framework to reduce later
    held: list[tuple[Collective, Collective]] = field(default_factory=list)  # each first waits for the second to end


@dataclass(eq=False, repr=False)
class MessagesCrossed(Event):
    """Two ranks each sent to the other before they received, without a batch. Both sends fitted NCCL's buffer."""

    send: Collective
    receive: Collective


@dataclass(eq=False, repr=False)
class WaitedPastTimeout(Event):
    """A rank has waited in a collective for longer than its group's timeout."""

    collective: Collective
    timeout: float  # in seconds


@dataclass(eq=False, repr=False)
class Resumed(Event):
    """The rank's last Blocked or Joining event no longer holds."""


@dataclass(eq=False, repr=False)
class Deadlocked(Event):
    """A watcher inside the program found a deadlock, and has ended the ranks."""

    ranks: list[Blocked]
    vanished: list[int]
