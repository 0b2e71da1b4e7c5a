"""How far the user's program has come, for `samedevice fix`."""

from __future__ import annotations

from dataclasses import dataclass, field

from samedevice.events.records import Event
from samedevice.events.sites import Site


@dataclass(eq=False, repr=False)
class Reached(Event):
    """The lines that a process has run since its last such event."""

    counts: dict[Site, int] = field(default_factory=dict)  # how often each has begun in all
    raised: set[Site] = field(default_factory=set)  # those that an exception has passed through
