"""The events about how many GPUs a job gets, and about the stand-ins for SLURM."""

from __future__ import annotations

from dataclasses import dataclass

from samedevice.events.records import Event


@dataclass(eq=False, repr=False)
class GpusProvided(Event):
    """The job itself has settled the number of GPUs, through a launcher or SLURM's options."""

    count: int  # on all nodes together


@dataclass(eq=False, repr=False)
class CountsDiffer(Event):
    """A launcher or a SLURM job is set up for another number of GPUs on a node than there are."""

    request: str  # such as "the launcher starts 4 processes on each node"
    wanted: int
    installed: int
    is_crowded: bool  # a node has more processes than GPUs
    by_slurm: bool  # the job's own options have set the number, and not the user of samedevice


@dataclass(eq=False, repr=False)
class ScriptStarted(Event):
    command: tuple[str, str]  # the interpreter and the batch script


@dataclass(eq=False, repr=False)
class SlurmFailed(Event):
    """A command of SLURM was refused, or a job failed whose status no process of the rehearsal gets."""

    what: str
