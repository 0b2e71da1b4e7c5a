"""What the program had told its libraries by the time of a crash."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from samedevice.events.crash import ProcessFacts
from samedevice.events.sites import Site
from samedevice.events.terms import Step


class SplitModule(NamedTuple):
    """A module whose parts a device map gives to different devices."""

    kind: str  # the name of its class
    devices: list[str]
    is_repeated: bool  # the model has others of its class


@dataclass
class DeviceMapFacts:
    """The device map of the model that the failure concerns."""

    given: Site | None
    inferred: Site | None  # where Accelerate was asked to compute it
    devices: list[str]  # each is "cpu", "disk" or a GPU
    split: SplitModule | None = None  # the innermost module that was running, if it is one
    moved: Site | None = None  # a later move that took weights from their mapped device


class AlikeParameters(NamedTuple):
    """The parameters of a model that are alike in all that DDP and FSDP check."""

    name: str  # of the first
    assigned: Site | None  # where its layer became a part of the model
    number: int
    dtype: str
    device: str
    is_trained: bool
    is_scalar: bool
    is_lazy: bool


@dataclass
class LibraryFacts(ProcessFacts):
    steps: dict[Step, Site | None] = field(default_factory=dict)  # the latest of each kind that was completed
    device_map: DeviceMapFacts | None = None
    weights: list[AlikeParameters] = field(
        default_factory=list
    )  # of the model that DDP or FSDP refused, the commonest first
    disputed: AlikeParameters | None = None  # the one parameter that DDP found to differ from rank 0's
    block: str = ""  # the class of the repeated layer, in a model that Accelerate was dividing into FSDP units
    sharded: Site | None = None  # where a model that the failing call was given had been sharded
    loader: Site | None = None  # where the DataLoader that a library refused was made
    launched: int | None = None  # how many processes a launcher started, by WORLD_SIZE
