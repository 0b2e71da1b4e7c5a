"""Chooses where walks start: at the top of each script, and at each function that no script reaches."""

from __future__ import annotations

import ast
import re
from typing import Any

from samedevice.source import lone_classes
from samedevice.source.flow.events import Listeners, SourceCall
from samedevice.source.flow.handlers import calls, functions
from samedevice.source.flow.handlers.table import HANDLERS
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.project import Gap, Project
from samedevice.source.flow.values import Class, Const, Function, Scope
from samedevice.source.flow.vocabulary import spelling
from samedevice.source.parsing import At, SourceFile

# A function that no script calls is walked only if it has one of these words.
_GPU_WORDS = frozenset(
    {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "prepare", "cuda", "DataLoader", "fit"}
    | {"init_process_group", "BCELoss", "binary_cross_entropy", "sync_dist=", "CUDA_VISIBLE_DEVICES", "spawn"}
)
_MAY_HAVE_GPU_WORDS = re.compile("|".join(sorted(map(spelling, _GPU_WORDS))))
_OTHER_CHOICES = 4  # The most further walks of a script, each of which takes the other branch of one `if`.


def _runs_something(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return isinstance(statement.value, ast.Call) and isinstance(statement.value.func, ast.Name)
    if isinstance(statement, ast.If | ast.Try):
        return any(map(_runs_something, statement.body))
    return isinstance(statement, ast.For | ast.While | ast.With | ast.Raise) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    )


def can_start(source: SourceFile, tree: ast.Module) -> bool:
    """Returns whether the file is a script or may have GPU code. Other files are walked only when imported."""
    return (
        bool(lone_classes.MAY_HAVE_ONE.search(source.text))
        or bool(_MAY_HAVE_GPU_WORDS.search(source.text))
        or any(map(_runs_something, tree.body))
    )


def _walk_script(project: Project, source: SourceFile, listeners: Listeners, other_choice: Any = None) -> Walk:
    walk = Walk(project, Scope(source, names={"__name__": Const("__main__")}), HANDLERS, listeners)
    walk.other_choice = other_choice
    walk.execute_file(as_script=True)
    walk.finish()
    return walk


def walk_all(project: Project, sources: list[SourceFile], listeners: Listeners) -> None:
    """Walks the scripts, and then the functions and methods that none of them reached.

    Scripts go first because the most is known about a function's arguments when it is called. Each walk is undone,
    since scripts share the objects of the modules that they import.
    """
    ends = []
    for source in sources:
        first = _walk_script(project, source, listeners)
        ends.append((first.scope, first.undo(0)))
        for choice in list(dict.fromkeys(first.choices))[:_OTHER_CHOICES]:
            _walk_script(project, source, listeners, choice).undo(0)
    for scope, written in ends:
        if scope.source.path in project.arguments:
            continue  # The command line says what runs.
        restoring = Walk(project, scope, HANDLERS, listeners)
        for (_, key), (table, value) in written.items():
            restoring.write(table, key, value)
        definitions = sorted(filter(lambda value: _is_defined_in(value, scope), scope.names.values()), key=_line)
        for value in definitions:
            _walk_unreached(Walk(project, scope, HANDLERS, listeners), value)
        for value in reversed(definitions):  # A model usually comes after its parts, and its walk covers them.
            if type(value) is Class:
                lone_classes.walk_through(Walk(project, scope, HANDLERS, listeners), value)
        restoring.undo(0)
    skipped = project.skipped_branches.items()
    project.gaps += [(Gap.BRANCH, at) for branch, at in skipped if branch not in project.walked_branches]


def _is_defined_in(value: Any, scope: Scope) -> bool:
    return type(value) in (Function, Class) and value.scope is scope


def _line(definition: Any) -> int:
    return int(definition.node.lineno)


def _is_unreached_gpu_code(project: Project, source: SourceFile, node: Any) -> bool:
    if node in project.walked:
        return False
    text, aliases = source.lines_of(node), project.vocabulary(source).aliases
    may_have = _MAY_HAVE_GPU_WORDS.search(text) or any(
        word in _GPU_WORDS and alias in text for alias, word in aliases.items()
    )
    return bool(may_have) and not _GPU_WORDS.isdisjoint(project.words(source, [node]))


def _walk_unreached(walk: Walk, definition: Function | Class) -> None:
    source = definition.scope.source
    at = At(source, definition.node)
    anything = SourceCall.with_anything(at)
    candidates = definition.methods.values() if isinstance(definition, Class) else [definition.node]
    nodes = [node for node in candidates if _is_unreached_gpu_code(walk.project, source, node)]
    unreached: list[Any] = [definition] if nodes and type(definition) is Function else []
    if nodes and type(definition) is Class:
        with walk.bounded(at):
            instance = calls.instantiate(walk, definition, anything)
            unreached = [Function(method, definition.scope, definition, instance) for method in nodes]
    for function in unreached:
        mark = len(walk.trail)
        if function.node not in walk.project.walked:
            with walk.bounded(At(source, function.node)):
                functions.walk_alone(walk, function, anything)
                walk.finish()
        walk.undo(mark)
    walk.undo(0)
