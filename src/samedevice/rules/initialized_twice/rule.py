"""A process has one default process group, and one state for all its Accelerators."""

import re

from samedevice.detection import libraries
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.logs import Symptom
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.parsing import At

rule = Rule(__name__, advice="call init_process_group only if not torch.distributed.is_initialized()")

_GROUP = LibraryError("torch", "trying to initialize the default process group twice")
_CHANGED = LibraryError(
    "accelerate",
    "AcceleratorState has already been initialized and cannot be changed",
    "all Accelerators of a process share their settings, and this one asks for different ones",
    "make one Accelerator and pass it around, or give the first one these settings; in a notebook, restart the kernel",
)
_RESET = LibraryError(
    "accelerate",
    "AcceleratorState...object has no attribute",
    "making TrainingArguments resets the state that an earlier Accelerator or Trainer still uses",
    "make all TrainingArguments before any Accelerator or Trainer, or make those anew afterwards",
)
_LOST_SETTING = r"no attribute .distributed_type|_reset_state"
libraries.in_logs(rule, [_GROUP, _CHANGED])
rule.in_log(
    Symptom(_RESET.pattern, when=lambda error: bool(re.search(_LOST_SETTING, error.text))), advice=_RESET.advice
)

_MAKERS = {Step.ACCELERATOR: "Accelerator", Step.TRAINING_ARGUMENTS: "TrainingArguments"}


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    steps = facts(crash).steps
    if _GROUP.fits(crash):
        made = steps.get(Step.GROUP_MADE)
        lines = fails(crash), (made, "the group is made here")
        if maker := next((name for step, name in _MAKERS.items() if made and steps.get(step) == made), ""):
            advice = f"remove this call of init_process_group, or move it above the {maker}"
            return rule.finding(f"{maker} has made the default process group already", *lines, advice=advice)
        return rule.finding("this process has joined the default process group already", *lines)
    first = steps.get(Step.ACCELERATOR), "an Accelerator is made here"
    if _CHANGED.fits(crash):
        return rule.finding(_CHANGED.message, fails(crash), first, advice=_CHANGED.advice)
    if _RESET.fits(crash) and re.search(_LOST_SETTING, crash.message) and Step.TRAINING_ARGUMENTS in steps:
        reset = steps[Step.TRAINING_ARGUMENTS], "the state is reset here"
        return rule.finding(_RESET.message, fails(crash), reset, first, advice=_RESET.advice)
    return None


class _Accelerator:
    made_at: At | None = None


@rule.on_source(Called("Accelerator"))
def _accelerator_made(walk: Walk, call: SourceCall) -> None:
    if not walk.context.uncertain:
        walk.notes(_Accelerator).made_at = call.at


@rule.on_source(Called("init_process_group"))
def _group_started(walk: Walk, call: SourceCall) -> None:
    first = walk.facts.get(ProcessFact.PROCESS_GROUP_AT) or walk.notes(_Accelerator).made_at
    if first and not walk.context.uncertain and not walk.uses("is_initialized", "destroy_process_group"):
        rule.report(
            walk, "the process group is started a second time", (call.at, "fails here"), (first, "first started here")
        )
