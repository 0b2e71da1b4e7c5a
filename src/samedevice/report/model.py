"""Findings and the report that holds them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from samedevice import rules
from samedevice.ipynb import cell_name

PHASES = ("evaluation", "generation", "saving", "loading")


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    note: str = ""
    cell: int | None = None  # of a notebook, within which the line counts
    code: str = ""  # if it cannot be read from the file at that line

    @property
    def source(self) -> str:
        return cell_name(self.file, self.cell) if self.cell else self.file

    @property
    def label(self) -> str:
        return f"{self.source}:{self.line}"


@dataclass
class Finding:
    rule: str
    message: str
    fix: str
    location: Place | None
    causes: list[Place]  # likeliest first
    ranks: list[int] = field(default_factory=list)
    certain: bool = True  # what may be deliberate is only a note
    diff: str = ""  # the edit that `check --fix` would make
    diff_is_safe: bool = False

    @property
    def severity(self) -> str:
        return rules.get(self.rule).severity if self.certain else "note"


@dataclass
class Failure:
    type: str
    message: str
    file: str | None
    line: int | None
    rank: int
    cell: int | None = None


@dataclass
class Holder:
    purpose: str  # weights, gradients, optimizer state, activations or workspaces
    bytes: int
    file: str | None
    line: int | None


@dataclass
class Gpu:
    index: int
    used: bool = False
    peak_bytes: int = 0
    samples: int = 0
    holders: list[Holder] = field(default_factory=list)  # at the peak, largest first
    timeline: list[tuple[float, int]] = field(default_factory=list)  # seconds and bytes


@dataclass
class Step:
    """One of a rank's last collectives."""

    number: int
    what: str
    file: str | None
    line: int | None
    state: str  # posted, waiting or finished


@dataclass
class Row:
    name: str
    values: list[str]  # one a run
    differs: bool
    file: str | None = None
    line: int | None = None


@dataclass
class Comparison:
    gpus: list[int]
    rows: list[Row]


@dataclass
class Files:
    restored: list[str] = field(default_factory=list)
    folder: str | None = None  # that holds what the program wrote
    problems: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # paths that changed during the run, and were not put back
    kept: list[str] = field(default_factory=list)  # copies of what was undone and may not have been the job's alone


@dataclass
class Report:
    outcome: str  # passed, crashed, hung, unsupported or interrupted
    findings: list[Finding] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why the run cannot be called clean, findings aside
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about samedevice, not about the program
    gpus: list[Gpu] = field(default_factory=list)
    processes: int = 0  # that used a GPU
    optimizer_steps: int = 0
    phases: list[str] = field(default_factory=list)
    trained: bool = False
    can_generate: bool = False
    memory: int | None = None  # of each GPU, if it was counted exactly
    shortcuts: list[Place] = field(default_factory=list)
    collectives: dict[int, list[Step]] = field(default_factory=dict)  # by rank, after a hang
    files: Files = field(default_factory=Files)
    hints: list[str] = field(default_factory=list)
    comparison: Comparison | None = None
    checked: int | None = None  # how many files, in a report of `check`
    fixed: int = 0
    emulated: bool = True  # False if the virtual GPUs never came up
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        if any(finding.severity != "note" for finding in self.findings):
            return "findings"
        return "inconclusive" if self.doubts or self.outcome != "passed" else "clean"

    def followed_by(self, second: Report) -> Report:
        """One report for a job that passed, and its run on the files that it left."""
        known = {(each.rule, each.location) for each in self.findings}
        new = [each for each in second.findings if (each.rule, each.location) not in known and each.rule != "idle-gpu"]
        # A resumed job may rightly find nothing left to do.
        doubts = [] if second.outcome == "passed" else second.doubts
        return replace(
            second,
            findings=[*(replace(each, message=f"in the second run, {each.message}") for each in new), *self.findings],
            doubts=[*(f"in the second run, {each}" for each in doubts), *self.doubts],
            unchecked=list(dict.fromkeys(self.unchecked + second.unchecked)),
            shortcuts=list(dict.fromkeys(self.shortcuts + second.shortcuts)),
            gpus=[max(pair, key=lambda gpu: gpu.peak_bytes) for pair in zip(second.gpus, self.gpus, strict=True)],
            processes=max(self.processes, second.processes),
            optimizer_steps=self.optimizer_steps + second.optimizer_steps,
            phases=[phase for phase in PHASES if phase in self.phases + second.phases],
            trained=self.trained or second.trained,
            seconds=self.seconds + second.seconds,
        )
