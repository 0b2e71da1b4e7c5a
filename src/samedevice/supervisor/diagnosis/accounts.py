"""Accounts for every process and command of a job that passed. What is missing keeps the run from being clean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from samedevice import system
from samedevice.detection.places import place
from samedevice.events.job import Job
from samedevice.events.processes import (
    CommandFailed,
    Ended,
    EventsLost,
    LeftRunning,
    ProcessBegan,
    SignedOff,
    TorchRequested,
    Unattached,
    Working,
)
from samedevice.events.records import Event, Phase, Usage
from samedevice.report.model import Report

_USAGE_ERROR = 2  # the status of Python when it cannot open the script, and of argparse
_WIDTH = 70
_STARTS_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|accelerate|deepspeed)\b|\.(py|sh)\b")


class _Gap(NamedTuple):
    text: str
    matters: bool = True  # otherwise it is only listed as unchecked


@dataclass
class _Process:
    began: ProcessBegan
    events: list[Event] = field(default_factory=list)
    status: int | None = None

    def sent(self, kind: type[Event]) -> bool:
        return any(isinstance(event, kind) for event in self.events)

    @property
    def last(self) -> Event:
        return self.events[-1] if self.events else self.began

    @property
    def usage(self) -> list[Usage]:
        return [event for event in self.events if isinstance(event, Usage) and event.peak_bytes]

    @property
    def is_idle(self) -> bool:
        return [event.is_busy for event in self.events if isinstance(event, Working)][-1:] == [False]

    @property
    def is_part_of_the_work(self) -> bool:
        return bool(self.usage) or (self.sent(TorchRequested) and not self.began.is_worker)

    @property
    def name(self) -> str:
        rank = "" if self.last.rank is None else f"rank {self.last.rank} of "
        if self.began.is_worker:
            return "a worker process" if self.last.rank is None else f"a process of rank {self.last.rank}"
        return rank + _quoted("python", *self.began.command)


def _quoted(*words: str) -> str:
    text = " ".join(" ".join(os.path.basename(word) if os.path.isabs(word) else word for word in words).split())
    return f"`{text if len(text) <= _WIDTH else text[: _WIDTH - 3] + '...'}`"


def _processes(job: Job) -> list[_Process]:
    """A process id may stand for several processes in turn, after an exec or because the system reuses it."""
    processes: list[_Process] = []
    latest: dict[int, _Process] = {}
    for event in job.events:
        if isinstance(event, ProcessBegan):
            processes.append(_Process(event))
            latest[event.pid] = processes[-1]
        elif (process := latest.get(event.pid)) and not isinstance(event, Unattached | LeftRunning):
            process.events.append(event)
            if isinstance(event, SignedOff):
                process.status = event.status
    for failed in job.all(CommandFailed):
        for process in processes:
            in_that_shell = process.began.parent == failed.pid and 0 < failed.since < process.began.time < failed.time
            if process.status is None and (failed.child in process.began.ids or in_that_shell):
                process.status = failed.status
    return processes


def _is_probe(process: _Process) -> bool:
    """Whether it is a one-liner that answers a question with its status, such as whether there is a GPU."""
    trained = any(Phase.TRAINING in usage.phases for usage in process.usage)
    return "-c" in process.began.command[:2] and not process.began.is_worker and not trained


def _was_made_good(process: _Process, processes: list[_Process]) -> bool:
    repeats = (other for other in processes if other.began.command == process.began.command)
    return not process.began.is_worker and any(
        other.began.time > process.last.time and other.sent(SignedOff) and not other.status for other in repeats
    )


def _unfinished(job: Job) -> Iterator[_Gap]:
    processes = _processes(job)
    ended = {event.target for event in job.all(Ended)}
    explained = {event.pid for event in (*job.all(EventsLost), *job.all(LeftRunning))} | job.still_running
    for process in (process for process in processes if process.began.pid not in explained):
        has_signed_off = process.sent(SignedOff)
        if has_signed_off and not process.status:
            continue
        if not ended.isdisjoint((*process.began.ids, -process.began.group)):
            if process.is_part_of_the_work and not process.is_idle:
                yield _Gap(f"the job ended {process.name} before it had finished, so the rest of it was not checked")
        elif not has_signed_off:
            yield _Gap(f"{process.name} was killed before it had finished, so the rest of it was not checked")
        elif process.status and not _is_probe(process) and not _was_made_good(process, processes):
            is_worker_of_users = process.began.is_worker and process.sent(Working)
            matters = process.is_part_of_the_work or is_worker_of_users or process.status == _USAGE_ERROR
            yield _Gap(f"{process.name} {system.describe_exit(process.status)}, and the job went on", matters)

    started = {event.pid for event in job.all(Working)}
    for event in job.all(Ended):
        if event.awaited and event.target not in started:
            yield _Gap(f"the job ended a worker process before it had started {event.awaited}()")


def _not_started(job: Job) -> Iterator[_Gap]:
    for failed in job.all(CommandFailed):
        if failed.status in system.CANNOT_START:
            where = f" at {place(failed.site, '').label}" if failed.site else ""
            matters = not failed.silenced or bool(_STARTS_PYTHON.search(failed.command))
            yield _Gap(f"the command {_quoted(failed.command)}{where} was not found or could not start", matters)


def _out_of_sight(job: Job) -> Iterator[_Gap]:
    attached = {event.pid for event in job.all(ProcessBegan)}
    for pid, seen in {event.pid: event for event in job.all(Unattached)}.items():
        was_starting = not seen.has_torch and any(event.target == pid for event in job.all(Ended))
        if pid not in attached and not was_starting:
            advice = "install samedevice in that Python, and pass on the SAMEDEVICE_ variables"
            text = f"{_quoted('python', *seen.command)} ran without virtual GPUs and without file protection; {advice}"
            yield _Gap(text, seen.has_torch)
    for left in job.all(LeftRunning):
        text = f"{_quoted(*left.command)} was still running in the background after the job, so samedevice ended it"
        yield _Gap(text, left.may_start_work)


def review(report: Report, job: Job) -> None:
    gaps = list(_out_of_sight(job))
    if job.all(EventsLost):
        gaps.append(_Gap("a process could not report all that it did; check that the temporary folder has room"))
    if report.outcome == "passed":  # after a failure, launchers end the other processes
        gaps += [*_not_started(job), *_unfinished(job)]
    report.doubts += dict.fromkeys(gap.text for gap in gaps if gap.matters)
    report.unchecked += dict.fromkeys(gap.text for gap in gaps if not gap.matters)
