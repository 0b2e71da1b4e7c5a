"""Everything that one run of a command left behind."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from samedevice.events.records import Blocked, Event

E = TypeVar("E", bound=Event)


@dataclass
class Job:
    gpus: int
    visible_devices: str | None = None  # as the command inherited it
    quick: bool = False
    memory: int | None = None  # of each GPU, if it is counted exactly
    started: float = 0.0
    events: list[Event] = field(default_factory=list)
    exit_code: int | None = None  # None if we ended it
    stopped: str = ""  # why we did: interrupt, timeout or deadlock
    deadlock: list[Blocked] = field(default_factory=list)  # the ranks that can never go on
    vanished: list[int] = field(default_factory=list)  # the ranks they wait for that died without a word
    seconds: float = 0.0

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]
