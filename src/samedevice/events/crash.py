"""An uncaught exception, and the facts about the objects that it concerns."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from samedevice.events.records import Event
from samedevice.events.refusals import Refusal
from samedevice.events.sites import Origin, Site
from samedevice.events.terms import Unsupported


class HeldAs(Enum):
    """How a module or an optimizer holds a tensor. The members that explain the most come first."""

    UNREGISTERED_MODULE = auto()  # it belongs to a module in a plain list or dict
    ATTRIBUTE = auto()
    OPTIMIZER_STATE = auto()
    PARAMETER = auto()
    BUFFER = auto()


@dataclass
class TensorFacts:
    device: str
    shape: tuple[int, ...]
    dtype: str
    origin: Origin | None
    argument: str = ""  # the op's name for it
    name: str = ""  # the program's name for it
    seen: Site | None = None  # where it has that name
    source: str = ""  # the member of a module or an optimizer that it is, or was computed from
    holder: HeldAs | None = None  # how that member is held
    assigned: Site | None = None  # where that attribute was set, or that optimizer's state was made or loaded
    registered: Site | None = None  # where the layer of PyTorch's that has it as a weight was made
    copied: Origin | None = None  # the last move that made a copy of it
    kept: Site | None = None  # the last call of .to() that left it on the CPU
    original_weight: bool = False  # it is a weight of the model that DataParallel replicated, and not of a replica
    rest_on_gpu: bool = False  # it is a weight of a model that has other weights on a GPU


@dataclass
class ArgumentFacts:
    """One argument of a call to DataParallel, or one item of an argument."""

    name: str
    kind: str  # the name of its type
    shape: tuple[int, ...] | None = None  # if it is a tensor, which DataParallel splits
    length: int | None = None  # if it is a sequence or an object that holds tensors, which DataParallel does not split
    of_tensors: bool = False  # it is a list or tuple of tensors, or of containers of them


class Stage(Enum):
    """The step of DataParallel.forward that failed."""

    CHECK = auto()  # its check that the weights are on the first device
    SCATTER = auto()
    APPLY = auto()
    GATHER = auto()
    DONE = auto()  # none of them: the call returned, and the program failed later


@dataclass
class ParallelCall:
    """The call of a DataParallel wrapper that failed, or else the latest one."""

    wrapped: list[Site | None]  # where each nested wrapper was made, the outermost first
    called: Site | None
    device_ids: list[int]
    dim: int
    arguments: list[ArgumentFacts]
    stage: Stage
    forward: Site | None = None  # the model's forward method, if the user wrote it
    sequence_first: bool = False  # the model has a layer with batch_first=False
    ungatherable: list[str] = field(default_factory=list)  # the parts of the output that gather cannot take
    lost: dict[str, Site] = field(default_factory=dict)  # the attributes that its replicas set
    misplaced: TensorFacts | None = None  # a weight that is not on the first device
    bare_model_works: bool = False  # the model alone accepts the same arguments
    bare_shapes_differ: bool = False
    stacked_lengths: set[int] = field(default_factory=set)  # the lengths of the vectors gathered from scalars

    @property
    def split_sizes(self) -> list[int]:
        return [
            argument.shape[self.dim] for argument in self.arguments if argument.shape and len(argument.shape) > self.dim
        ]


@dataclass
class HiddenAttribute:
    """An attribute that a wrapper lacks and its model has, or `.module` on a model without a wrapper."""

    wrapper: str
    name: str
    wrapped: Site | None
    read_by: str = ""  # the library function that was given the wrapper, if the user's own code did not read it


@dataclass
class PrefixedKey:
    """A parameter's name that a dict lacks, although it has the same name with or without `module.` in front."""

    asked: str
    held: str
    wrapped: Site | None


@dataclass
class WrapperFacts:
    """The DataParallel, DDP or FSDP wrapper that the failure concerns."""

    wrapped: Site | None
    parameters: list[tuple[str, Site | None]] = field(default_factory=list)  # those that DDP's error names
    bypassed: Site | None = None  # a call that reached sharded weights without FSDP's forward
    partitioned: bool = False  # those weights are ZeRO-3's
    offloaded: Site | None = None  # where FSDP was told to keep this model's weights on the CPU
    reentrant_checkpoint: Site | None = None  # a checkpoint with use_reentrant=True inside this model
    finds_unused: bool = False  # DDP has find_unused_parameters=True


@dataclass
class LoaderFacts:
    """The DataLoader that failed, or else the one that gave the latest batch."""

    made: Site | None
    unpicklable: list[tuple[str, Site | None]]
    collate: Site | None = None  # its collate_fn, if the user wrote it
    batch_size: int | None = None
    drop_last: bool = False


@dataclass
class StateDictFacts:
    """The state dict that load_state_dict refused."""

    loaded: Site | None  # where its tensors were read from a file
    taken_from_wrapper: Site | None  # where a wrapper's state_dict() gave these keys


@dataclass
class PrecisionFacts:
    """Where the objects that take part in the failing call were set up."""

    cast: Site | None = None  # the model was cast to float16 or bfloat16
    loss: Site | None = None  # the BCELoss was made
    scaler: Site | None = None  # the GradScaler was made
    autocast: Site | None = None  # the latest block under CUDA's autocast
    in_autocast: bool = False  # the error was raised inside that block


@dataclass
class ProcessFacts:
    """The settings that belong to the process as a whole, and the lines that chose them."""

    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES
    visible_devices_set: Site | None = None
    cuda_started: Site | None = None
    default_device_set: Site | None = None  # to a GPU
    group_joined: Site | None = None
    local_gpu: int | None = None  # the GPU that this rank should use, by LOCAL_RANK
    gpus: int | None = None  # how many it sees, once CUDA has started
    wrapped_by: str = ""  # the library function that the program called to make its latest wrapper
    is_srun_task: bool = False  # srun started it, with no other launcher in between
    is_bound: bool = False  # srun shows it only its own share of the node's GPUs


@dataclass(eq=False, repr=False)
class Crash(Event):
    type: str
    message: str
    location: Site | None  # the user's innermost frame
    stack: list[Site] = field(default_factory=list)  # the user's frames, the outermost first
    functions: list[str] = field(default_factory=list)  # every frame, as module.function
    libraries: frozenset[str] = frozenset()  # the packages of the frames below the last of the user's or torch's
    messages: str = ""  # its own message and those of the exceptions that led to it
    refusal: Refusal | None = None  # why the virtual GPUs raised it, if they did
    unsupported: Unsupported | None = None
    conflict: list[TensorFacts] = field(default_factory=list)  # the tensors that were refused
    operands: list[TensorFacts] = field(default_factory=list)  # the tensors of the failing call
    replica: int | None = None
    parallel: ParallelCall | None = None
    hidden: HiddenAttribute | None = None
    key: PrefixedKey | None = None
    loader: LoaderFacts | None = None
    wrapper: WrapperFacts | None = None
    state_dict: StateDictFacts | None = None
    precision: PrecisionFacts = field(default_factory=PrecisionFacts)
    process: ProcessFacts = field(default_factory=ProcessFacts)
    internal: bool = False  # it is a bug in samedevice
    code: str = ""  # the innermost line of all, which may be a library's
    at_exit: bool = False  # the program caught it, and then called sys.exit with a failure
