"""The events that account for each process of a job, from its start to its end."""

from __future__ import annotations

from dataclasses import dataclass

from samedevice.events.records import Event
from samedevice.events.sites import Site


@dataclass(eq=False, repr=False)
class ProcessBegan(Event):
    command: tuple[str, ...]  # without the interpreter
    parent: int
    group: int
    is_worker: bool  # it was forked, or started by multiprocessing, so its command does not say what it does
    launchers: tuple[int, ...] = ()  # the other ids by which its parent may know it

    @property
    def ids(self) -> tuple[int, ...]:
        return self.pid, *self.launchers


@dataclass(eq=False, repr=False)
class TorchRequested(Event):
    """The import of torch has begun. It takes seconds, and a process may be killed in that time."""


@dataclass(eq=False, repr=False)
class SignedOff(Event):
    """The process has sent all its evidence, and is about to end."""

    status: int | None  # None if it saw nothing that sets one; `raise SystemExit(1)` cannot be seen from inside


@dataclass(eq=False, repr=False)
class Working(Event):
    """A worker of multiprocessing has taken up work, or is waiting for more."""

    is_busy: bool


@dataclass(eq=False, repr=False)
class Ended(Event):
    """The job has sent one of its processes a signal to end it."""

    target: int  # a negative number stands for a process group
    awaited: str = ""  # the user's function that the process was started to run


@dataclass(eq=False, repr=False)
class CommandFailed(Event):
    """A command that the job started has ended with a failure status."""

    command: str
    status: int
    site: Site | None
    child: int = 0  # its process id, if that is known
    since: float = 0.0  # otherwise, the time at which the shell started it
    silenced: bool = False  # its error output was thrown away, as a probe's is


@dataclass(eq=False, repr=False)
class EventsLost(Event):
    """The process could not write to its log."""


@dataclass(eq=False, repr=False)
class Unattached(Event):
    """The supervisor has seen a Python process in the job. If it sends no event, it has no virtual GPUs."""

    command: tuple[str, ...]
    has_torch: bool


@dataclass(eq=False, repr=False)
class LeftRunning(Event):
    """The supervisor ended this process, which outlived the command."""

    command: tuple[str, ...]
    may_start_work: bool
