"""Findings and the report that holds them."""

from __future__ import annotations

from dataclasses import dataclass, field

from samedevice import rules

PHASES = ("evaluation", "saving", "loading")


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    note: str = ""


@dataclass
class Finding:
    rule: str
    message: str
    fix: str
    location: Place | None
    causes: list[Place]  # likeliest first
    ranks: list[int] = field(default_factory=list)

    @property
    def severity(self) -> str:
        return rules.get(self.rule).severity


@dataclass
class Failure:
    type: str
    message: str
    file: str | None
    line: int | None
    rank: int


@dataclass
class Gpu:
    index: int
    used: bool = False
    peak_bytes: int = 0
    samples: int = 0


@dataclass
class Report:
    outcome: str  # passed, crashed, hung, unsupported or interrupted
    findings: list[Finding] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why the run cannot be called clean, findings aside
    unchecked: list[str] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    processes: int = 0  # that used a GPU
    optimizer_steps: int = 0
    phases: list[str] = field(default_factory=list)
    emulated: bool = True  # False if the virtual GPUs never came up
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        if any(finding.severity != "note" for finding in self.findings):
            return "findings"
        return "inconclusive" if self.doubts or self.outcome != "passed" else "clean"
