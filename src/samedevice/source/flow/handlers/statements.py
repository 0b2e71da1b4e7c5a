"""Handles statements. A handler returns False if the code after its statement cannot be reached."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samedevice.source.flow import modules
from samedevice.source.flow.facts import Fact, InstanceKind, Placed
from samedevice.source.flow.handlers import assignments, branches, loops
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Class,
    Const,
    Function,
    Imported,
    Moved,
    Provenance,
    Ref,
    Tensor,
    common,
    is_a,
    on_cpu,
    on_gpu,
)

_EXPECTS_ERRORS = re.compile(r"[Rr]aises|suppress")
_HANDLED = re.compile(r"AttributeError|RuntimeError|TypeError|ValueError")


def _expression(walk: Walk, node: ast.Expr) -> None:
    call: Any = node.value
    result = walk.evaluate(call)
    if (
        type(result) is Tensor
        and isinstance(call, ast.Call)
        and getattr(call.func, "attr", "") in ("to", "cuda", "cpu")
    ):
        subject: Any = call.func.value  # type: ignore[attr-defined]
        before: Any = walk.evaluate(subject) if isinstance(subject, ast.Name | ast.Attribute) else None
        if before is None or type(before) is Moved:
            walk.rebind(subject, result.device and Moved(result.device))
        elif (
            type(before) is Tensor and before.holds_tensors and not before.loader
        ):  # A tokenizer's batch moves in place.
            walk.rebind(subject, result)
        elif on_cpu(before) and result.device != before.device:
            walk.rebind(subject, dropped := replace(before, origin=Provenance(Placed.MOVE_DROPPED, walk.at(call))))
            modules.note_changed_batch(walk, dropped)
        elif on_gpu(before):  # It may be a model, which moves in place.
            walk.rebind(subject, replace(before, device=common(before.device, result.device)))


def _branch(walk: Walk, body: list[Any]) -> bool:
    if not walk.context.muted:
        walk.project.walked_branches.update(body[:1])
    return walk.execute(body)


def _if(walk: Walk, node: ast.If) -> bool:
    if isinstance(node.test, ast.Compare) and getattr(node.test.left, "id", "") == "__name__":
        with walk.within(on_import=None):
            return walk.execute(node.body if branches.truth(walk.evaluate(node.test)) else node.orelse)
    position, condition = walk.position, walk.evaluate(node.test)
    if (holds := branches.truth(condition)) is None:
        if (holds := branches.assumed(walk, node.test)) is None:
            walk.position = position
            return branches.walk_both(walk, node, condition, lambda body: (_branch(walk, body), None))[0]
        branches.skip(walk, node, holds)
    return _branch(walk, node.body if holds else node.orelse)


def _with(walk: Walk, node: Any) -> bool:
    changes: dict[str, Any] = {}
    for item in node.items:
        value = walk.evaluate(item.context_expr)
        if is_a(value, InstanceKind.CONTEXT):
            changes.update(value[Fact.CONTEXT_CHANGES])
        elif any(map(_EXPECTS_ERRORS.search, walk.project.words(walk.scope.source, [item.context_expr]))):
            changes["muted"] = True
        else:
            changes["autocast"] = None  # An unknown context manager may turn autocast off.
        if item.optional_vars:
            walk.assign(item.optional_vars, None)
    with walk.within(**changes):
        return walk.execute(node.body)


def _try(walk: Walk, node: Any) -> bool:
    def handles(handler: ast.ExceptHandler) -> bool:
        catches = _HANDLED.search(walk.at(handler.type).text) if handler.type else None
        catches_all = handler.type is None or getattr(handler.type, "id", "") in ("Exception", "BaseException")
        runs_a_function = isinstance(first := node.body[0], ast.Expr) and isinstance(
            getattr(first.value, "func", None), ast.Name
        )
        is_narrow = catches_all and len(node.body) == 1 and not runs_a_function
        return bool(catches or is_narrow) and not any(isinstance(statement, ast.Raise) for statement in handler.body)

    with walk.within(muted=walk.context.muted or any(map(handles, node.handlers))):
        continues = walk.execute(node.body) and walk.execute(node.orelse)
    mark = len(walk.trail)
    for handler in node.handlers:
        with walk.within(muted=True):
            recovers = walk.execute(handler.body)
        written = walk.undo(mark)
        for (_, key), (table, value) in written.items() if recovers else ():
            if type(table.get(key)) not in (Ref, Imported):  # Ignore the fallback for a missing import.
                # `next(batches)` is often retried in a handler, which is also the first to make the iterator.
                is_retried = table.get(key) is None and type(value) is Tensor and value.loader
                walk.write(table, key, value if is_retried else common(table.get(key), value))
        continues, mark = continues or recovers, len(walk.trail)
    return walk.execute(node.finalbody) and continues


def _match(walk: Walk, node: Any) -> None:
    for case in node.cases:
        mark = len(walk.trail)
        with walk.within(muted=True):
            walk.execute(case.body)
        for (_, key), (table, value) in walk.undo(mark).items():
            walk.write(table, key, common(table.get(key), value))


def _return(walk: Walk, node: ast.Return) -> bool:
    value = walk.evaluate(node.value) if node.value else Const(None)
    walk.returns.append(value)
    return False


def _function(walk: Walk, node: Any) -> None:
    walk.write(walk.scope.names, node.name, Function(node, walk.scope))


def _class(walk: Walk, node: ast.ClassDef) -> None:
    methods = {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
    bases = tuple(walk.evaluate(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases)
    walk.write(walk.scope.names, node.name, Class(node, walk.scope, bases, methods))


def _import(walk: Walk, node: ast.Import) -> None:
    for alias in node.names:
        module = alias.name if alias.asname else alias.name.partition(".")[0]
        walk.write(walk.scope.names, alias.asname or module, Imported(walk.scope.source, module, 0, None))


def _import_from(walk: Walk, node: ast.ImportFrom) -> None:
    for alias in node.names:
        if alias.name == "*":
            walk.scope.stars.append(Imported(walk.scope.source, node.module or "", node.level, None))
        else:
            found = Imported(walk.scope.source, node.module or "", node.level, alias.name)
            walk.write(walk.scope.names, alias.asname or alias.name, found)


def _global(walk: Walk, node: Any) -> None:
    if walk.scope.parent:
        walk.scope.outer_names |= set(node.names)


def _delete(walk: Walk, node: ast.Delete) -> None:
    for target in node.targets:
        walk.rebind(target, None)


HANDLERS: dict[type, Callable[[Walk, Any], bool | None]] = {
    ast.Assign: assignments.plain,
    ast.AnnAssign: assignments.plain,
    ast.AugAssign: assignments.augmented,
    ast.Expr: _expression,
    ast.If: _if,
    ast.For: loops.run,
    ast.While: loops.run,
    ast.With: _with,
    ast.Try: _try,
    ast.Match: _match,
    ast.Return: _return,
    ast.FunctionDef: _function,
    ast.ClassDef: _class,
    ast.Import: _import,
    ast.ImportFrom: _import_from,
    ast.Global: _global,
    ast.Nonlocal: _global,
    ast.Delete: _delete,
    **dict.fromkeys((ast.Raise, ast.Break, ast.Continue), lambda walk, node: False),
}
