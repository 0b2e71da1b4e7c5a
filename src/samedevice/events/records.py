"""The events themselves: plain facts, with no judgement in them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from samedevice.events.sites import Batches, Origin, Site


@dataclass
class Event:
    pid: int = field(default=0, kw_only=True)
    time: float = field(default=0.0, kw_only=True)
    rank: int | None = field(default=None, kw_only=True)
    job: int = field(default=0, kw_only=True)
    node: int = field(default=0, kw_only=True)


@dataclass
class Attached(Event):
    """A Python process of the job has started."""


@dataclass
class TorchLoaded(Event):
    version: str


@dataclass
class CannotEmulate(Event):
    reason: str


@dataclass
class Misfit(Event):
    """The emulator does not fit this version of a library, so a run cannot be called clean."""

    reason: str


@dataclass
class Caution(Event):
    what: str


@dataclass
class Unchecked(Event):
    what: str


@dataclass
class WriteRefused(Event):
    """The program tried to change a tracker or the hub. It may have caught our exception."""

    service: str
    what: str
    site: Site | None
    by_command: bool  # in the library's own command, such as `wandb sync`


@dataclass
class StandIn(Event):
    """A tracker's library does not act as it would in a real run."""

    service: str
    packages: tuple[str, ...]
    what: str
    signs: tuple[str, ...]  # one of these texts is in any error that the library raises for that reason


@dataclass
class Shortcut(Event):
    kind: str  # loader, loop, interval or limit
    site: Site | None
    what: str
    length: int | None = None  # the true one, of a loader or loop


class Account(NamedTuple):
    purpose: str
    site: Site | None
    bytes: int


@dataclass
class Usage(Event):
    """A process's totals so far. Its last one counts."""

    peak_bytes: dict[int, int]
    samples: dict[int, int]
    optimizer_steps: int
    phases: frozenset[str]
    accounts: dict[int, list[Account]]  # at each GPU's peak, under --memory
    timeline: list[tuple[float, int, int]]  # time, GPU and bytes, since the last event
    machine: int = 0  # each block of virtual_gpus() has its own, with its own totals


class Lane(NamedTuple):
    """A queue of operations that all its members must post in the same order."""

    name: str
    members: tuple[tuple[int, int], ...]  # rank and process id


@dataclass
class Collective:
    name: str
    tensor: str  # its shape and dtype
    lane: Lane
    origin: Origin
    in_backward: bool
    signature: str = ""  # all that the ranks must agree on
    number: int = 0  # its place in the lane, from 1
    serial: int = 0  # its place among all of this rank's
    gpu: int | None = None
    communicator: int = 0  # which of this rank's GPUs it runs on, in order of first use; 0 for any
    disputed: bool = False  # every member has posted it, and they differ


@dataclass
class RankJoined(Event):
    """The process has a process group."""


@dataclass
class RankLeft(Event):
    site: Site | None
    posted: dict[Lane, int]
    progress: dict[Site | None, Batches]
    history: list[Collective] = field(default_factory=list)


@dataclass
class Blocked(Event):
    """A rank is waiting. The account holds until it sends Resumed."""

    collective: Collective
    posted: dict[Lane, int]
    stack: list[Site]
    marks: dict[str, Site]
    progress: dict[Site | None, Batches]
    history: list[Collective] = field(default_factory=list)  # the last few that it posted


@dataclass
class Resumed(Event):
    pass


@dataclass
class Deadlocked(Event):
    """From a watcher inside the program, which has ended the ranks."""

    ranks: list[Blocked]
    vanished: list[int]


@dataclass
class TensorFacts:
    device: str
    shape: tuple[int, ...]
    dtype: str
    origin: Origin | None
    argument: str = ""  # what the op calls it
    name: str = ""  # what the program calls it
    seen: Site | None = None  # where it goes by that name
    source: str = ""  # what it is, or was computed from, in a module or an optimizer
    holder: str = ""  # of the source: parameter, buffer, attribute, unregistered module or optimizer state
    assigned: Site | None = None  # where the attribute that holds the source was set
    copied: Origin | None = None  # the last move that made a copy of it
    kept: Site | None = None  # the last call of .to() that left it on the CPU
    original_weight: bool = False  # a weight of the model that DataParallel replicated, not of a replica


@dataclass
class ArgumentFacts:
    """One argument, or one item of an argument, of a call to DataParallel."""

    name: str
    kind: str  # its type's name
    shape: tuple[int, ...] | None = None  # of a tensor, which is split
    length: int | None = None  # of a sequence, or of the tensors in an object, which is not split


@dataclass
class ParallelCall:
    """The call of a DataParallel wrapper that failed, or else the latest one."""

    wrapped: list[Site | None]  # one a layer, outermost first
    called: Site | None
    device_ids: list[int]
    dim: int
    arguments: list[ArgumentFacts]
    stage: str  # where it failed: check, scatter, apply or gather; or done
    forward: Site | None = None  # the model's, if the user wrote it
    sequence_first: bool = False  # the model has a layer with batch_first=False
    ungatherable: list[str] = field(default_factory=list)  # what gather cannot take in its outputs
    lost: dict[str, Site] = field(default_factory=dict)  # attributes that replicas set
    misplaced: TensorFacts | None = None  # a weight that is not on the first device
    bare_model_works: bool = False  # on the same arguments
    bare_shapes_differ: bool = False
    stacked_lengths: set[int] = field(default_factory=set)  # of the vectors that were gathered from scalars

    @property
    def split_sizes(self) -> list[int]:
        return [each.shape[self.dim] for each in self.arguments if each.shape and len(each.shape) > self.dim]


@dataclass
class HiddenAttribute:
    """An attribute that a wrapper lacks and its model has, or `.module` on a model without a wrapper."""

    wrapper: str
    name: str
    wrapped: Site | None


@dataclass
class WrapperFacts:
    """The state of DDP or FSDP at a failure."""

    wrapped: Site | None
    parameters: list[tuple[str, Site | None]] = field(default_factory=list)  # that the error names, and their layers
    bypassed: Site | None = None  # a call that reached sharded weights without FSDP's forward


@dataclass
class LoaderFacts:
    made: Site | None
    unpicklable: list[tuple[str, Site | None]]


@dataclass
class Crash(Event):
    """An uncaught exception and what surrounded it."""

    type: str
    message: str
    location: Site | None  # the innermost frame of the user's
    stack: list[Site] = field(default_factory=list)  # the user's frames, outermost first
    functions: list[str] = field(default_factory=list)  # every frame, as module.function
    libraries: frozenset[str] = frozenset()  # the packages of the frames below the last of the user's or torch's
    messages: str = ""  # its own and those of the exceptions that led to it
    refusal: str = ""  # the kind of CUDA rule that raised it
    conflict: list[TensorFacts] = field(default_factory=list)  # the tensors that the rule objected to
    operands: list[TensorFacts] = field(default_factory=list)  # those of the failing call
    replica: int | None = None
    parallel: ParallelCall | None = None
    hidden: HiddenAttribute | None = None
    loader: LoaderFacts | None = None
    wrapper: WrapperFacts | None = None
    accounts: list[Account] = field(default_factory=list)  # of a GPU that ran out of memory, under --memory
    local_gpu: int | None = None  # the one that a rank should use, by LOCAL_RANK
    marks: dict[str, Site] = field(default_factory=dict)
    visible_devices: str | None = None
    internal: bool = False  # a bug of ours
    at_exit: bool = False  # the program caught it, then called sys.exit with a failure
