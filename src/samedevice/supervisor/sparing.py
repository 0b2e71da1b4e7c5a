"""Chooses the shortcuts that a job should do without, when it is run again to confirm a failure under --quick."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import TYPE_CHECKING

from samedevice import environment
from samedevice.events.shortcuts import Shortened, TimeSaved

if TYPE_CHECKING:
    from samedevice.events.job import Job
    from samedevice.report.model import Report

_BUDGET_S = 60.0
_MAX_RERUNS = 3

_Key = tuple[str | int, ...]  # the kind of a shortcut, and its file and line


def _key(event: TimeSaved) -> _Key:
    return (event.kind.name, *(event.site[:2] if event.site else ()))


def _costs(job: Job, in_full: bool) -> dict[_Key, float]:
    """How long the slowest process would take without each shortcut."""
    by_process: dict[tuple[_Key, int], float] = defaultdict(float)
    costs: dict[_Key, float] = {}
    for saved in job.all(TimeSaved):
        key = _key(saved)
        by_process[key, saved.pid] += saved.seconds_in_full if in_full else saved.seconds
        costs[key] = max(costs.get(key, 0), by_process[key, saved.pid])
    return costs


def _affordable(costs: dict[_Key, float]) -> set[_Key]:
    chosen, total = set(), 0.0
    for key in sorted(costs, key=costs.__getitem__):
        total += costs[key]
        if total <= _BUDGET_S:
            chosen.add(key)
    return chosen


class Sparing:
    def __init__(self) -> None:
        self._spared: set[_Key] = set()
        self._reruns = 0

    @property
    def variables(self) -> dict[str, str]:
        return {environment.SPARED: json.dumps(list(self._spared))}

    def time_limit(self, earlier: Report, timeout: float | None) -> float:
        limit = 2 * (earlier.seconds + _BUDGET_S)
        return min(limit, max(timeout - earlier.seconds, 1)) if timeout else limit

    def widen(self, report: Report, job: Job) -> bool:
        """Spare further shortcuts, and return whether that makes another run worth its time."""
        if report.verdict == "clean" or report.outcome in ("interrupted", "unsupported") or self._reruns == _MAX_RERUNS:
            return False
        in_full, as_run = _costs(job, in_full=True), _costs(job, in_full=False)
        more = _affordable(in_full)
        if len(more) < len(in_full):
            if report.verdict == "findings":
                return False  # the diagnosis has ruled out the shortcuts, and the whole job would take too long
            # The failure may come from a list that lacks rows or epochs. Loops around others keep those short.
            rows = {key: cost for key, cost in as_run.items() if key[0] == Shortened.ROWS.name}
            outer = {key: cost for key, cost in as_run.items() if in_full[key] > 2 * cost}
            more = _affordable(rows) or _affordable(outer) or _affordable(as_run)
        if more <= self._spared:
            return False
        self._spared |= more
        self._reruns += 1
        return True
