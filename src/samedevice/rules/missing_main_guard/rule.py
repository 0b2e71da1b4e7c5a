"""A spawned process imports the script again, and runs whatever is not under a main guard."""

import ast
from typing import Any

from samedevice.detection import frameworks, loaders
from samedevice.detection.crashes import fails, loader_site
from samedevice.detection.frameworks import Framework
from samedevice.detection.logs import WORKER_DIED, Clue, LoggedError, Symptom
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.report.model import Finding
from samedevice.source import edits
from samedevice.source.flow.events import Called, SourceCall, WalkEvent
from samedevice.source.flow.interpreter import Walk
from samedevice.source.parsing import At

_GUARD = 'if __name__ == "__main__"'
_USE_GUARD = f"put the script's work under {_GUARD}"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)

rule = Rule(
    __name__,
    advice=f"{_USE_GUARD}, or use samedevice.DataLoader, which needs no guard",
    before=["unpicklable-for-spawn"],
    rehearse_with="--spawn",
)
rule.in_log(
    "context has already been set",
    cause="set_start_method runs a second time, as it does when a spawned process imports the script",
    advice='call it under `if __name__ == "__main__":`, or pass force=True',
)


def _advice_for_log(error: LoggedError) -> str:
    in_loader = not error.frames or error.passes_through("torch/utils/data/")
    return rule.advice if in_loader and error.framework is not Framework.TRAINER else _USE_GUARD


rule.in_log(Symptom("bootstrapping phase|freeze_support", Clue.DECISIVE), advice=_advice_for_log)
rule.in_log(WORKER_DIED, position=1, advice=_advice_for_log)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if "bootstrapping phase" not in crash.messages:
        return None
    in_loader = "torch.utils.data.dataloader.__iter__" in crash.functions
    advice = rule.advice if in_loader and frameworks.of(crash) is not Framework.TRAINER else _USE_GUARD
    return rule.finding(
        "each spawned process imports the script again, and its top level starts more processes",
        fails(crash, "runs again in the new process"),
        (crash.stack[0] if crash.stack else None, "runs on import"),
        (loader_site(crash), "this loader has workers"),
        advice=advice + (loaders.OR_FORK if in_loader else ""),
    )


@rule.on_source(WalkEvent.ITERATION_STARTED)
def _iterated(walk: Walk, at: At, loader: Any) -> None:
    if loaders.may_spawn(walk, loader):
        _check(walk, at, loader.at)


@rule.on_source(Called("spawn"))
def _spawned(walk: Walk, call: SourceCall) -> None:
    if call.path.startswith("torch.multiprocessing"):
        _check(walk, call.at, None)


class _Guard:
    is_asked_for = False  # One guard cures the whole script.


def _check(walk: Walk, at: At, loader: At | None) -> None:
    guard = walk.notes(_Guard)
    if (statement := walk.context.on_import) and not guard.is_asked_for and not walk.context.muted:
        guard.is_asked_for = True
        message = "each spawned process, as on Windows and macOS, imports the script and starts processes again"
        lines = (at, "starts processes"), (loader, "this loader has workers"), (statement, "runs on import")
        rule.report(
            walk,
            message,
            *lines,
            advice=rule.advice + loaders.OR_FORK if loader else _USE_GUARD,
            edit=_add_guard(walk, statement),
        )


def _add_guard(walk: Walk, statement: At) -> edits.Fix | None:
    """Workers need the definitions, so only what follows the last of them can go under the guard."""
    body = walk.project.tree(statement.source).body
    start = max((index + 1 for index, node in enumerate(body) if isinstance(node, _DEFINITIONS)), default=0)
    if statement.node not in body[start:] or "__main__" in statement.source.text:
        return None
    return edits.unsafe(*edits.under_header(statement.source, body[start:], f"{_GUARD}:"))
