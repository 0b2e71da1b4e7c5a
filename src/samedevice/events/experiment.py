"""What a rerun is asked to do, and what it records of the user's lines and values."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from samedevice.events.records import Event
from samedevice.events.sites import Site


@dataclass
class Plan:
    gpus: int | None = None  # 1 or 0 runs the job as one process, on one GPU or on the CPU; None leaves it as it is
    traced: bool = True
    unwrapped: bool = False  # a wrapper's constructor returns the model itself
    lines: list[tuple[str, int]] = field(default_factory=list)  # the statements whose operands are recorded
    functions: list[str] = field(default_factory=list)  # as module.function: those whose arguments are recorded

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Plan:
        return cls(**json.loads(text))


class Value(NamedTuple):
    """All that is known of an object. A container or a module has the device and dtype of the tensors in it."""

    kind: str  # the name of its type; for a wrapper, such as `DataParallel(Net)`, with what it wraps
    literal: str = ""  # the repr of a number, a string or a path
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    device: str = ""
    length: int | None = None
    keys: tuple[str, ...] = ()  # the first few of a mapping
    training: bool | None = None  # only a module has a mode


class Bound(Enum):
    """How a name got its value."""

    ASSIGNED = auto()
    PASSED = auto()  # it is a parameter, and its line is that of the call
    RETURNED = auto()
    CHANGED = auto()  # in place, by a method or by setting an item
    WRITTEN = auto()  # the name is that of a file


class Variable(NamedTuple):
    """A name, and a statement that gives it a value."""

    site: Site
    name: str


@dataclass
class Binding:
    """What one statement gave one name, each time that it ran."""

    how: Bound
    values: list[Value] = field(default_factory=list)  # the last few that differed, the latest last
    before: Value | None = None  # what the name held, the last time that the statement changed it
    sources: set[Variable] = field(default_factory=set)  # what the statement read
    order: int = 0  # a later binding has a higher number


class Operand(NamedTuple):
    name: str
    value: Value
    variable: Variable | None  # where it got that value


class Position(NamedTuple):
    """A statement, under one chain of calls."""

    site: Site
    caller: int | None  # the index of the position that called its function


class Mark(NamedTuple):
    """A collective that a rank enqueued, or a value that it logged for a framework to reduce later."""

    step: int  # how many steps the rank had taken
    name: str
    site: Site | None
    ranks: tuple[int, ...] = ()  # the members of the collective's group; a logged value has none
    in_forward: bool = False  # a module's call made it


@dataclass(eq=False, repr=False)
class Traced(Event):
    """What a process has run since its last such event. Lists go on, and the entries of a dict replace earlier ones."""

    positions: list[Position] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # the index of each position that the main thread reached
    is_cut: bool = False  # there were too many steps, and the later ones are missing
    marks: list[Mark] = field(default_factory=list)
    entered: dict[Site, int] = field(default_factory=dict)  # how often each statement began, up to a few thousand
    completed: dict[Site, int] = field(default_factory=dict)
    bindings: dict[Variable, Binding] = field(default_factory=dict)
    operands: dict[Site, list[Operand]] = field(default_factory=dict)  # of the plan's lines, when each last began
    decisions: dict[tuple[Site, Site | None], list[Operand]] = field(default_factory=dict)  # by branch and outcome
    arguments: dict[str, list[Operand]] = field(default_factory=dict)  # of the plan's functions, at the last call
