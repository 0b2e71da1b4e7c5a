"""Handles `for` and `while`. A body is walked once or a few times, for all of its iterations."""

from __future__ import annotations

import ast
from typing import Any

from samedevice.source.flow import containers, modules
from samedevice.source.flow.events import WalkEvent
from samedevice.source.flow.handlers import operations
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.project import LoopVariables
from samedevice.source.flow.values import (
    Const,
    Instance,
    Items,
    PythonNumber,
    Repeated,
    Template,
    constant,
    on_cpu,
    parts,
)
from samedevice.source.flow.vocabulary import inside

_UNROLLED = 4


def _is_number(node: Any, name: str) -> bool:
    """Returns whether the expression is a Python number, provided that the variable `name` holds one."""
    if type(node) is ast.BinOp:
        return _is_number(node.left, name) and _is_number(node.right, name)
    if type(node) is ast.Call:
        is_built_in = getattr(node.func, "id", "") in ("len", "int", "float")
        return is_built_in or (getattr(node.func, "attr", ""), len(node.args)) in operations.GIVE_A_NUMBER
    if type(node) is ast.Subscript:
        return getattr(node.value, "attr", "") == "shape" and type(node.slice) is ast.Constant
    return type(getattr(node, "value", None)) in (int, float) or getattr(node, "id", None) == name


def _totals(nodes: list[Any]) -> set[str]:
    """Returns the variables that are given nothing but Python numbers."""
    counting = {
        target
        for node in nodes
        if type(node) in (ast.Assign, ast.AugAssign)
        for target in getattr(node, "targets", None) or [node.target]
        if type(target) is ast.Name and _is_number(node.value, target.id)
    }
    stores = (node for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Store)
    return {target.id for target in counting} - {node.id for node in stores if node not in counting}


def _stored_in(loop: Any) -> LoopVariables:
    def names(nodes: list[Any], context: type) -> set[str]:
        named = (node for node in nodes if type(node) in (ast.Name, ast.Attribute) and type(node.ctx) is context)
        return {node.id if type(node) is ast.Name else f".{node.attr}" for node in named}

    nodes = inside(loop.body)
    changing = names([*nodes, *inside([getattr(loop, "target", loop.body[0])])], ast.Store)
    conditions = (node for node in nodes if type(node) is ast.If or type(node) is ast.IfExp)
    special = [node for node in conditions if names(inside([node.test]), ast.Load) & changing]
    return LoopVariables(names(nodes, ast.Store), names(inside(special), ast.Load), _totals(nodes))


def _forget_first_values(walk: Walk, node: Any) -> None:
    """Forgets what holds only for a loop's first iteration: its counters, and tensors that it treats specially."""
    names, stored = walk.scope.names, walk.project.stored_in_loops
    if node not in stored:
        stored[node] = _stored_in(node)
    assigned, conditional, totals = stored[node]
    for name in assigned:
        value: Any = names.get(name)
        if type(value) is Items and value.values:
            layer = containers.typical(walk, value.values)
            walk.write(names, name, Repeated(layer) if modules.is_module(layer) else None)
        elif type(value) is PythonNumber or type(constant(value)) in (int, float):
            walk.write(names, name, PythonNumber(walk.at(node)) if name in totals else None)
        elif type(value) in (Const, Template) or (name in conditional and on_cpu(value) and not value.loader):
            walk.write(names, name, None)


def run(walk: Walk, node: Any) -> None:
    """Walks the body once, or once for each element of a short list that holds objects such as modules."""
    is_for = not isinstance(node, ast.While)
    source = walk.evaluate(node.iter if is_for else node.test)
    if is_for:
        walk.tell(WalkEvent.ITERATION_STARTED, walk.at(node), source)
    _forget_first_values(walk, node)
    short = is_for and type(source) is Items and source.keys is None and 0 < len(source.values) <= _UNROLLED
    if short and any(type(leaf) is Instance for leaf in parts(source)):
        iterations = list(source.values)
    else:
        iterations = [containers.any_member(walk, source)]
    with walk.within(loops=(*walk.context.loops, walk.at(node))):
        changes = walk.lasting_changes
        for value in iterations:
            if is_for:
                walk.assign(node.target, value)
            ends = not walk.execute(node.body)
        # A second iteration shows the effect of what the first one changed, such as wrapping a model again.
        if walk.lasting_changes > changes and len(iterations) == 1 and not ends:
            if is_for:
                walk.assign(node.target, iterations[0])
            walk.execute(node.body)
