"""The events about a process as a whole. Like all events, they state facts and make no judgement."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import NamedTuple

from samedevice.events.sites import Site


@dataclass(eq=False, repr=False)
class Event:
    """Its subclasses share its __eq__ and __repr__, since compiling their own would slow every process's start."""

    pid: int = field(default=0, kw_only=True)
    time: float = field(default=0.0, kw_only=True)
    rank: int | None = field(default=None, kw_only=True)
    job: int = field(default=0, kw_only=True)  # the process id of rank 0, in a group of several ranks
    node: int = field(default=0, kw_only=True)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        values = (f"{entry.name}={getattr(self, entry.name)!r}" for entry in fields(self))
        return f"{type(self).__name__}({', '.join(values)})"


@dataclass(eq=False, repr=False)
class Attached(Event):
    """A Python process of the job has started."""


@dataclass(eq=False, repr=False)
class TorchLoaded(Event):
    version: str


@dataclass(eq=False, repr=False)
class CannotEmulate(Event):
    reason: str


@dataclass(eq=False, repr=False)
class PartFailed(Event):
    """A patch does not fit the installed version, or a listener raised. The run cannot be called clean."""

    reason: str


@dataclass(eq=False, repr=False)
class Caution(Event):
    """A warning about samedevice that does not change the verdict."""

    what: str


@dataclass(eq=False, repr=False)
class Unchecked(Event):
    what: str


@dataclass(eq=False, repr=False)
class Debug(Event):
    """A line for --debug."""

    text: str


@dataclass(eq=False, repr=False)
class WriteRefused(Event):
    """The program tried to change a tracker or the hub. It may have caught our exception."""

    service: str
    what: str
    site: Site | None
    by_command: bool  # the process is the library's own command, such as `wandb sync`


@dataclass(eq=False, repr=False)
class StandIn(Event):
    """A tracker's library does not act as it would in a real run."""

    service: str
    packages: tuple[str, ...]
    what: str
    signs: tuple[str, ...]  # any error that the library raises for that reason contains one of these texts


class Purpose(Enum):
    """What a block of GPU memory is for. The values appear in reports."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and each allocation calls it several times

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    WORKSPACES = "workspaces"


class Account(NamedTuple):
    """The GPU memory that one line holds for one purpose."""

    purpose: Purpose
    site: Site | None
    bytes: int


class Trait(Enum):
    """Something about a job that decides which ways to save memory are open to it."""

    FLOAT32 = auto()  # most of its weights are
    AUTOCAST = auto()
    CHECKPOINTING = auto()
    SHARDED = auto()
    SMALL_OPTIMIZER = auto()  # its state has 8 bits
    EXPANDABLE_SEGMENTS = auto()
    RECORDS_GRAPHS = auto()  # it calls a model that has trainable weights with autograd on
    BACKWARD = auto()


@dataclass
class Demand:
    """What one process has asked of one GPU, where memory is counted exactly. The sizes are in bytes."""

    capacity: int = 0
    needed: int = 0  # the most that was taken and that emptying the cache would not have given back
    refused: int = 0  # the same, with the largest request that did not fit, if there was one
    reserved: int = 0  # the most
    overhead: int = 0  # the part of `needed` that is the CUDA context and NCCL's buffers
    others: int = 0  # the part that other processes held
    communicators: int = 0
    # What the GPU held at the highest point that a block of each purpose brought it to. A cure has to lower them all.
    peaks: dict[Purpose, dict[Purpose, int]] = field(default_factory=dict)
    trainable: int = 0  # the size of the weights that get gradients
    ranks: int = 1
    traits: frozenset[Trait] = frozenset()


class Phase(Enum):
    """A part of a job. The values appear in reports."""

    TRAINING = "training"
    EVALUATION = "evaluation"
    GENERATION = "generation"
    SAVING = "saving"
    LOADING = "loading"


@dataclass(eq=False, repr=False)
class Usage(Event):
    """A process's totals so far, by physical GPU. Each such event replaces the one before."""

    peak_bytes: dict[int, int]
    samples: dict[int, int]
    optimizer_steps: int
    phases: frozenset[Phase]
    can_generate: bool  # it called a model that has a generate() method
    accounts: dict[int, list[Account]]  # at each GPU's peak, under --memory
    timeline: list[tuple[float, int, int]]  # the time, the GPU and its bytes, since the last event
    has_optimizer: bool = False
    machine: int = 0  # each virtual_gpus() block has its own machine, with its own totals
    demands: dict[int, Demand] = field(default_factory=dict)
