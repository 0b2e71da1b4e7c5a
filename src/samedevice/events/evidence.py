"""The events that describe work which raises no exception and may still be wrong."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from samedevice.events.records import Event
from samedevice.events.sites import Site


@dataclass(eq=False, repr=False)
class Revised(Event):
    """A record that is sent again when it changes. It replaces the one of its process that has the same serial."""

    serial: int = field(default=0, kw_only=True)


@dataclass(eq=False, repr=False)
class Concluded(Event):
    """The process has sent all the evidence that it held."""


@dataclass(eq=False, repr=False)
class Pass(Revised):
    """One rank's pass over a DataLoader."""

    made: Site | None
    looped: Site | None
    number: int  # its position among the passes over the loaders that this line made
    began: float = field(default_factory=time.time)
    loader: int = 0  # it tells this loader from the others that the same line made
    shuffles: bool = False
    sharded: bool = False  # its sampler divides the data among the ranks
    share: int | None = None  # the rank that its DistributedSampler draws for
    divisions: int = 0  # how many of its samplers divide the data
    whole: int | None = None  # the dataset's length
    covers_dataset: bool = False  # its sampler draws every sample once
    dataset: int | None = None  # a checksum of what the dataset holds
    repeats: int = 0  # the samples that padding adds, over all ranks
    has_repeats: bool = False  # this rank gets some of those repeats
    set_epoch_calls: int = 0  # since the sampler's previous pass
    sampler_made: Site | None = None
    seed: int | None = None  # the seed of its shuffling, if the program chose one
    order: list[int] = field(default_factory=list)  # its first indices
    prints: set[int] = field(default_factory=set)  # checksums of its first samples
    # A checksum of each tensor of its first batch whose rows are not all alike.
    first_batch: list[int | None] = field(default_factory=list)
    samples: int = 0
    batches: int = 0
    trained: bool = False  # a backward pass followed its batches
    stage: int = 0  # as in Weights
    group: tuple[int, ...] = ()  # the ranks that share the model which this pass trained
    fed: list[int] = field(default_factory=list)  # the numbers of the first batches that reached a model with gradients
    fed_rows: int = 0  # the rows that reached the model which the ranks share
    ended: bool = False
    took_last: bool = False  # the program has taken the last batch; Lightning then does not ask for another
    evaluated: bool = False  # its batches reached a model before any backward pass followed them
    # The results that the program could compute from this rank's outputs.
    results: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Members(Event):
    """The samples that a loader draws from, as its dataset's attributes list them."""

    loader: Site | None
    number: int  # the number of its first pass
    stage: int  # as in Weights
    keys: set[int]  # a checksum of each sample; of a large dataset, the smallest ones
    order: int  # a checksum of their order
    subset_made: Site | None
    taken_from: int  # the length of the dataset or tensor that they are a part of


@dataclass(eq=False, repr=False)
class RowsFed(Revised):
    """Checksums of the first rows that a rank gave to its models, in training or in one evaluation."""

    called: Site | None
    loader: Site | None
    stage: int
    trains: bool
    rows: set[int] = field(default_factory=set)


@dataclass(eq=False, repr=False)
class NoiseUsed(Event):
    """Random numbers with a row for each sample have reached a model, and a backward pass has followed."""

    drawn: Site | None
    called: Site | None
    seeded: Site | None  # the latest line that seeded the generator
    backwards: int  # how many backward passes there were before
    checksum: int
    for_each_element: bool  # otherwise there is one number for each sample
    is_routine: bool  # it is a mask, a library drew it, or it was drawn inside the model and is not Gaussian
    converted: bool  # the numbers came from outside torch, and only the source can tell whether they are random


@dataclass(eq=False, repr=False)
class Augmented(Event):
    """A dataset drew from the global generators while it made the first batch of a loader."""

    loader: Site | None
    trainer: int  # the id of the process that gets the batch
    state: int  # a checksum of the generators that drew, from before they did


@dataclass(eq=False, repr=False)
class FolderMade(Event):
    """The process has made a folder, or has asked for one that was there."""

    path: str
    stack: list[Site]
    may_be_told: bool  # the name may be from another process, through a collective, an argument or the environment


class TrainingBatch(NamedTuple):
    rows: int  # equal rows count once, and none counts if a part of the batch is made up
    checksum: int
    loss: float | None  # None if it is made up


@dataclass(eq=False, repr=False)
class TrainingInputs(Revised):
    """The first batches on which a rank trained one model."""

    group: tuple[int, ...]  # the ranks that share it through DDP or FSDP
    called: Site | None
    stage: int
    loader: Site | None = None
    batches: list[TrainingBatch] = field(default_factory=list)
    random: bool = False  # the rank has drawn random numbers on a GPU


@dataclass(eq=False, repr=False)
class TrainedAlone(Revised):
    """A process that a launcher started as one of several ranks has updated a model without a process group."""

    stepped: Site | None
    launch: str  # it is equal for the ranks of one launch
    launched_as: int  # the rank that the launcher gave it
    settings: int  # a checksum of the optimizer's options and the weights' sizes
    seed: int | None  # if the program chose one
    weights: list[float] = field(default_factory=list)  # their checksums after some of the steps, unless made up


class Weight(NamedTuple):
    name: str
    checksum: float | None  # None if its values are made up
    gradient: float  # its checksum, or 0 if there is none or it is made up
    group: tuple[int, ...]  # the ranks among which DDP keeps it equal; empty outside DDP


@dataclass(eq=False, repr=False)
class Weights(Event):
    """The checksums of a rank's weights just before an optimizer step."""

    stage: int  # a new stage starts with each new optimizer
    step: int
    weights: list[Weight]
    stepped: Site | None
    bypass: Site | None  # a training call of a DDP's model that did not go through DDP
    wrapped: Site | None
    sharded_data: bool  # it was trained from a loader that is divided among the ranks
    learning_rate: float
    unsynced: Site | None = None  # the last call of DDP before the step, if it was told not to average gradients
    sync_set: Site | None = None  # the program's own assignment to DDP's require_backward_grad_sync


@dataclass(eq=False, repr=False)
class Exchanged(Event):
    """The program's own collectives have carried what could be weights, gradients or a model's activations."""

    stage: int
    gradients_only: bool


class WhyUntrained(Enum):
    MOVED = auto()  # the model uses a copy that .to() made of the parameter
    UNREGISTERED = auto()  # a module in training mode holds it, but not as a parameter
    LOOSE = auto()  # no module in training mode holds it
    REPLACED = auto()  # the optimizer holds the parameter that it replaced
    OMITTED = auto()  # the optimizer was not given it


@dataclass(eq=False, repr=False)
class Untrained(Revised):
    """A parameter that gets gradients and never changes."""

    name: str
    numel: int
    made: Site | None
    optimizer: Site | None
    steps: int
    reason: WhyUntrained
    withdrawn: bool = False  # it has since been updated, frozen or given to an optimizer


@dataclass(eq=False, repr=False)
class SteppedInVain(Revised):
    """No parameter of any optimizer has had a gradient at a step, although backward ran."""

    optimizer: Site | None
    backward: Site | None
    gathered: Site | None  # a gather, in the first step, of a tensor that required grad
    sharded: Site | None  # where FSDP replaced the parameters that the optimizer holds
    withdrawn: bool = False  # a later step had gradients


@dataclass(eq=False, repr=False)
class LossDiluted(Event):
    """A printed number equals the sum of this rank's training losses, divided by the size of the whole dataset."""

    stack: list[Site]
    loader: Site | None
    text: str
    samples: int
    whole: int


@dataclass(eq=False, repr=False)
class ShardsMissed(Event):
    """Shards of FSDP2 have gradients, and an optimizer that steps holds other copies of those parameters."""

    optimizer: Site | None
    sharded: Site | None
    count: int
    gathered: bool  # it holds the copies that a forward gathered, and not the originals


@dataclass(eq=False, repr=False)
class ShardsClipped(Event):
    """Gradients were clipped by the norm of this rank's shards alone."""

    site: Site | None
    sharded: Site | None


@dataclass(eq=False, repr=False)
class PartitionUsed(Event):
    """The program computed with, or saved, the empty tensor that ZeRO-3 leaves for a weight."""

    site: Site
    is_saved: bool


@dataclass(eq=False, repr=False)
class PartitionLoaded(Event):
    """Transformers loads a model whose weights zero.Init partitions, and does not know that."""

    site: Site


@dataclass(eq=False, repr=False)
class KeysSkipped(Revised):
    """load_state_dict(strict=False) left out weights whose keys differ from the model's only by `module.`."""

    site: Site | None
    taken_from_wrapper: Site | None
    count: int
    given: str  # the first such key, as the state dict has it
    wanted: str
    withdrawn: bool = False  # a later call loaded those weights


@dataclass(eq=False, repr=False)
class Summands(Revised):
    """What a rank gave to the first few all_reduce calls of one line, if each was only a few numbers."""

    site: Site
    caller: Site | None
    calls: list[list[float]]


@dataclass(eq=False, repr=False)
class Schedule(Revised):
    made: Site | None
    stepped: Site | None
    name: str
    burst: int  # how often the scheduler is stepped for each optimizer step
    rounds: int
    horizon: int | None
    zero_since: int | None = None  # the scheduler's step from which the rate has been 0 or less


@dataclass(eq=False, repr=False)
class RepeatsCounted(Event):
    loader: Site | None
    number: int  # the number of the pass
    combined: Site | None
    read: Site | None
    repeats: int
    total: int
    certain: bool  # if False, the samples left torch, and the program may have dropped the repeats since


@dataclass(eq=False, repr=False)
class Reported(Event):
    """A rank printed or logged a number after an evaluation."""

    stack: list[Site]
    loader: Site | None
    number: int  # the number of the pass
    text: str
    result: str  # its key in the pass's results, if it is one of them
    reads: list[list[Site]]  # the stacks at which this rank's own outputs left torch
    communicated: bool  # the rank has sent data to the others since its first outputs
    collected: tuple[str, ...] = ()  # the module's attributes that a framework's evaluation step changed
    layers: tuple[str, ...] = ()  # the names of that module's children
    logged_as: str = ""  # its name, if a framework got it and keeps only rank 0's value


@dataclass(eq=False, repr=False)
class ShareWritten(Event):
    """After an evaluation, a rank wrote a file with one line for each of its own samples."""

    site: Site
    name: str
    loader: Site | None
    number: int  # the number of the pass


@dataclass(eq=False, repr=False)
class MeanCombined(Event):
    """This rank put a mean into a collective."""

    site: Site | None
    value: float
    count: int
    summed: bool


@dataclass(eq=False, repr=False)
class ScoredAcross(Event):
    site: Site | None
    gathered: Site | None
    owner: int  # the rank whose outputs they are
    rows: int


@dataclass(eq=False, repr=False)
class ScoredOutOfOrder(Event):
    """Outputs in the order of a gather were scored against labels in the order of the dataset."""

    site: Site | None
    gathered: Site | None
    sampler_made: Site | None


@dataclass(eq=False, repr=False)
class TargetsOfOtherRank(Event):
    """A loss over similarities to gathered features has targets that all point at another rank's features."""

    site: Site | None
    gathered: Site | None
    own_start: int  # the column at which this rank's own features start


@dataclass(eq=False, repr=False)
class ParallelResult(Event):
    """A comparison of DataParallel's result with the unwrapped model's, on the same batch."""

    called: Site | None
    wrapped: Site | None
    output: str
    gap: float  # the relative error
    counts: list[int] = field(default_factory=list)  # if it is a mean of means: what each replica averaged over
    averaged: Site | None = None
    by_program: bool = True  # the program took the mean, rather than a library
    scalar: bool = False


@dataclass(eq=False, repr=False)
class ParallelShape(Event):
    """The program has used an output of DataParallel whose shape is not that of the unwrapped model's."""

    called: Site | None
    wrapped: Site | None
    output: str
    shape: tuple[int, ...]
    bare_shape: tuple[int, ...]
    replicas: int
    used: Site | None = None
    op: str = ""  # the first function that got it
    paired: bool = False  # that function also got another output of the same call


@dataclass(eq=False, repr=False)
class SetOnReplica(Event):
    """A DataParallel replica has replaced an attribute that it had from the original."""

    name: str
    site: Site
    called: Site | None  # the line that called the wrapper


@dataclass(eq=False, repr=False)
class Wrote(Revised):
    path: str
    site: Site | None
    appends: bool
    collectives: int = 0  # how many the rank had issued
    locked: bool = False  # the process held a lock on some file
    content: int | None = None  # a checksum, if the file was written under another name and then renamed
    size: int | None = None  # when the program ended; None if the file was gone or the program was killed


@dataclass(eq=False, repr=False)
class GpuUse(Revised):
    """The GPUs that a rank used, by physical index."""

    first_used: dict[int, Site | None]
    allocated: dict[int, int]  # the total of all allocations
    peaks: dict[int, int]
    own: int | None  # the GPU that its collectives use
    data_parallel: Site | None
    models_on: set[int] = field(default_factory=set)  # the GPUs on which it called a model


@dataclass(eq=False, repr=False)
class ModelsKept(Event):
    site: Site | None
    models: int
    bytes: int


@dataclass(eq=False, repr=False)
class LateVisibleDevices(Revised):
    set_at: Site | None
    started: Site | None
    value: str
    used: list[int]  # the excluded GPUs that the process began to use afterwards
    inherited: bool = False  # the program started a child process while the value held


class Work(Enum):
    TRAINING = auto()
    EVALUATION = auto()


@dataclass(eq=False, repr=False)
class Printed(Event):
    """A line of output that has numbers in it, for `compare`."""

    site: Site | None
    text: str
    steps: int
    origins: list[Work | None]  # for each number, the work whose tensors it can be computed from
    before_any_model: bool
    random: bool  # since the last step, random numbers were drawn that another number of GPUs changes
    half_precision: bool


@dataclass(eq=False, repr=False)
class Stepped(Event):
    """One optimizer step, for `compare`."""

    site: Site | None
    number: int
    rows: int
    inputs: int  # a checksum that can be added over ranks
    learning_rate: float
    weights: float  # the norm of all weights
    update: float  # the norm of this step's change, or 0 if the model is too large to copy
    sharded: bool
    batch_norm: bool
    random: bool  # the step drew random numbers that another number of GPUs changes
    half_precision: bool
