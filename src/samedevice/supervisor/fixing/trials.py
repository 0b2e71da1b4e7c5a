"""Rehearses drafts of the program. The user's files are protected in each run, and the job's output is hidden."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from samedevice import environment
from samedevice.events.experiment import Plan
from samedevice.events.job import Job
from samedevice.report import source
from samedevice.report.model import Files, Report
from samedevice.supervisor import launch
from samedevice.supervisor.diagnosis import diagnose, open_question, second_run
from samedevice.supervisor.experiments import planning
from samedevice.supervisor.files.protection import Protection
from samedevice.supervisor.fixing.drafts import Draft
from samedevice.supervisor.settings import Settings
from samedevice.supervisor.sparing import Sparing


class Interrupted(Exception):
    """The user has asked us to stop."""


@dataclass(eq=False)
class Trial:
    draft: Draft
    job: Job
    report: Report

    @property
    def passed(self) -> bool:
        return self.report.outcome == "passed"


@contextmanager
def _handed_over(draft: Draft) -> Iterator[dict[str, str]]:
    """Give the variables that make the job's processes load the edited text."""
    with (
        tempfile.TemporaryDirectory(prefix="samedevice-edits-", ignore_cleanup_errors=True) as folder,
        source.with_edits(draft.edited),
    ):
        stand_ins = {str(path): os.path.join(folder, str(index)) for index, path in enumerate(draft.edited)}
        for path, data in draft.edited.items():
            Path(stand_ins[str(path)]).write_bytes(data)
        yield {environment.EDITS: json.dumps(stand_ins) if stand_ins else ""}


class Trials:
    def __init__(self, command: list[str], settings: Settings, signals: list[int]) -> None:
        self._command, self.signals = command, signals
        self.settings = replace(settings, keep_files=False)
        self.files: list[Files] = []
        self.count = 0

    def rehearse(self, draft: Draft) -> Trial:
        """Run a draft as `samedevice run` would, and record which of its lines run."""
        sparing = Sparing()
        trial = self._attempt(draft, self.settings, sparing)
        while not self.signals and sparing.widen(trial.report, trial.job):
            limit = sparing.time_limit(trial.report, self.settings.timeout)
            later = self._attempt(draft, replace(self.settings, timeout=limit), sparing)
            if later.report.outcome == "interrupted" or not later.report.processes:
                break
            trial = later
        return trial

    def _attempt(self, draft: Draft, settings: Settings, sparing: Sparing) -> Trial:
        variables = {**sparing.variables, environment.REACH: "1"}
        with launch.protecting(settings, self.files) as protection:
            trial = self._once(draft, settings, protection, variables)
            if settings.twice and trial.passed:
                second = self._once(draft, settings, protection, variables)
                job = replace(second.job, events=trial.job.events + second.job.events)
                trial = Trial(draft, job, second_run.join(trial.report, second.report))
        return trial

    def explained(self, trial: Trial) -> Trial:
        """Make the reruns of `samedevice run`, if no rule is sure why a draft fails."""
        files = Files()
        costs = replace(trial.report, files=files)
        with _handed_over(trial.draft) as edits:
            series = None if self.settings.no_rerun or self.settings.twice else open_question(trial.job, trial.report)
            if series is None or planning.obstacle(trial.job, costs, self.settings):
                return trial
            self.files.append(files)
            planning.Runner(self._command, self.settings, self.signals, edits, costs).complete(series)
            return replace(trial, report=diagnose(trial.job, self.settings.ignore, series))

    def on_one_gpu(self, draft: Draft) -> Trial:
        """Run a draft as one process on one GPU, with a fixed seed, and record its numbers as `compare` does."""
        plan = Plan(gpus=1, traced=False)
        variables = {environment.EXPERIMENT: plan.dumps(), "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
        with launch.protecting(self.settings, self.files) as protection:
            trial = self._once(draft, self.settings, protection, variables, seed=0)
        if self.signals:
            raise Interrupted
        return trial

    def _once(
        self,
        draft: Draft,
        settings: Settings,
        protection: Protection | None,
        variables: dict[str, str],
        seed: int | None = None,
    ) -> Trial:
        self.count += 1
        with _handed_over(draft) as edits:
            with launch.rehearsal(
                self._command, settings, protection, self.signals, seed, variables | edits, hidden=True
            ) as job:
                pass
            return Trial(draft, job, diagnose(job, settings.ignore))
