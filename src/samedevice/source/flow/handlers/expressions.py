"""Handles expressions. Each handler returns what is known about the value, or None."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samedevice.source.flow import classes, containers, modules
from samedevice.source.flow.events import SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.handlers import attributes, branches, calls, imports, ranks, tensors, texts
from samedevice.source.flow.interpreter import MISSING, Walk
from samedevice.source.flow.values import (
    Const,
    Device,
    Function,
    Imported,
    Instance,
    Items,
    Method,
    NumpyArray,
    PythonNumber,
    Rank,
    RankTest,
    Ref,
    Repeated,
    Scope,
    Template,
    Tensor,
    constant,
    is_a,
    on_gpu,
)

_BUILTINS = (
    "isinstance hasattr getattr len int float str next iter enumerate zip list tuple super print range max min setattr"
    " reversed dict object type repr sum filter"
)
_MEMBERSHIP: dict[type, Callable[[Any, Any], bool]] = {
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_BUILTIN_REFS = {name: Ref(f"builtins.{name}") for name in _BUILTINS.split()}


def look_up(walk: Walk, scope: Scope | None, name: str) -> Any:
    while scope is not None:
        if (value := scope.names.get(name, MISSING)) is not MISSING:
            return imports.resolve(walk, value) if type(value) is Imported else value
        for star in scope.stars:
            module = imports.resolve(walk, star)
            if type(module) is Scope and (found := imports.exported(walk, module, name)) is not MISSING:
                return found
        scope = scope.parent
    return _BUILTIN_REFS.get(name)


def _attribute(walk: Walk, node: ast.Attribute) -> Any:
    value = attributes.read(walk, walk.evaluate(node.value), node.attr, walk.at(node))
    return None if type(value) is Method else value  # Unless it is called, it may be any attribute.


def _note_rank_use(walk: Walk, *values: Any) -> None:
    if any(type(value) is Rank for value in values):
        walk.write(walk.facts, ProcessFact.RANK_WAS_USED, True)


def combine(walk: Walk, node: Any, left: Any, right: Any) -> Any:
    """Handles a binary operator."""
    one, other = walk.evaluate(left), walk.evaluate(right)
    if type(one) is Tensor or type(other) is Tensor:
        operands: tensors.Operands = [(one, walk.at(left)), (other, walk.at(right))]
        if texts.is_text(one) or Items in (type(one), type(other)) or Repeated in (type(one), type(other)):
            return None  # It is a format, or joins tuples.
        return tensors.combine(walk, walk.at(node), operands, strict=isinstance(node.op, ast.MatMult))
    _note_rank_use(walk, one, other)
    if type(one) in (Items, Repeated) and isinstance(node.op, ast.Add | ast.Mult):
        added = containers.members(other) if isinstance(node.op, ast.Add) else ()
        return Repeated(containers.typical(walk, (*containers.members(one), *added)))
    if rank := ranks.of_operator(node.op, one, other):
        return rank
    if texts.is_text(one) or texts.is_text(other):
        return texts.of_operator(walk, node.op, (one, left), (other, right))
    if NumpyArray in (type(one), type(other)):
        return NumpyArray() if None not in (one, other) else None
    if {type(one), type(other)} <= {Const, PythonNumber}:
        return PythonNumber(next((number.at for number in (one, other) if type(number) is PythonNumber), walk.at(node)))
    return None


def _constants_in(value: Any, node: Any) -> Any:
    """Returns a string, or the items of a list that is written in place. Another list may have grown unseen."""
    if (
        type(value) is Items
        and isinstance(node, ast.List | ast.Tuple)
        and all(type(item) is Const for item in value.values)
    ):
        return [item.value for item in value.values]
    return constant(value) if isinstance(constant(value), str) else None


def _compare(walk: Walk, node: ast.Compare) -> Any:
    if len(node.ops) > 1:
        return None
    one, other, kind = walk.evaluate(node.left), walk.evaluate(node.comparators[0]), type(node.ops[0])
    if type(one) is Rank or type(other) is Rank:
        return ranks.compared(branches.COMPARISONS.get(kind) or _MEMBERSHIP[kind], one, other)
    if (
        kind in (ast.Is, ast.IsNot)
        and other == Const(None)
        and type(one) in (Instance, Tensor, Items, Function, Device)
    ):
        return Const(kind is ast.IsNot)
    if (
        kind in _MEMBERSHIP
        and type(one) is Const
        and (choices := _constants_in(other, node.comparators[0])) is not None
    ):
        with contextlib.suppress(TypeError):
            return Const(_MEMBERSHIP[kind](one.value, choices))
    if kind in branches.COMPARISONS and type(one) is type(other) is Const:
        try:
            return Const(branches.COMPARISONS[kind](one.value, other.value))
        except TypeError:
            return None
    if Tensor in (type(one), type(other)) and kind in branches.COMPARISONS and kind not in (ast.Is, ast.IsNot):
        return tensors.combine(walk, walk.at(node), [(one, walk.at(node.left)), (other, walk.at(node.comparators[0]))])
    return None


def _boolean(walk: Walk, node: ast.BoolOp) -> Any:
    decisive, value = isinstance(node.op, ast.Or), None
    undecided: list[Any] = []
    for operand in node.values:
        with walk.within(muted=walk.context.muted or bool(undecided)):  # An unknown operand may be a guard.
            value = walk.evaluate(operand)
        holds = branches.truth(value)
        if holds is None and (holds := branches.assumed(walk, operand)) is not None:
            value = Const(holds)
        if holds is decisive:
            return (
                value
                if not undecided
                else Const(decisive)
                if type(value) is Const and type(value.value) is bool
                else None
            )
        if holds is None:
            undecided.append(value)
    if undecided:
        return RankTest() if not decisive and RankTest() in undecided else None
    return value


def _unary(walk: Walk, node: ast.UnaryOp) -> Any:
    value = walk.evaluate(node.operand)
    if isinstance(node.op, ast.Not):
        holds = branches.truth(value)
        return RankTest() if type(value) in (Rank, RankTest) else None if holds is None else Const(not holds)
    if isinstance(node.op, ast.USub) and type(constant(value)) in (int, float):
        return Const(-value.value)
    return value if type(value) in (Tensor, PythonNumber) else None


def _conditional(walk: Walk, node: ast.IfExp) -> Any:
    condition = walk.evaluate(node.test)
    if (holds := branches.truth(condition)) is None and (holds := branches.assumed(walk, node.test)) is None:
        return branches.walk_both(walk, node, condition, lambda body: (True, walk.evaluate(body)))[1]
    return walk.evaluate(node.body if holds else node.orelse)


def _subscript(walk: Walk, node: ast.Subscript) -> Any:
    if isinstance(node.value, ast.Attribute) and node.value.attr == "__dict__":
        module = walk.evaluate(node.value.value)
        return (
            imports.any_model(walk, module)
            if type(module) is Scope
            else Ref(f"{module.path}.@")
            if type(module) is Ref
            else None
        )
    owner, key = walk.evaluate(node.value), walk.evaluate(node.slice)
    _note_rank_use(walk, key)
    if type(owner) is Tensor:
        return tensors.index(walk, owner, node, key)
    if owner == Ref("os.environ"):
        return ranks.of_environment(key)
    if type(owner) is NumpyArray:
        return owner
    if is_a(owner, InstanceKind.OBJECT) and (getter := classes.method_of(owner.cls, "__getitem__", owner)):
        return walk.invoke(getter, SourceCall(walk.at(node), "__call__", "", owner, [key], {}, False))
    held = owner[Fact.LAYERS] if is_a(owner, InstanceKind.MODULE) else owner
    if type(held) not in (Items, Repeated):
        return None
    if (
        type(held) is Items
        and type(key) is Const
        and not any(type(value) is Repeated for value in held.values if held is not owner)
    ):
        if held.keys is not None:
            return held.values[held.keys.index(key)] if key in held.keys else None
        is_index = type(key.value) is int and -len(held.values) <= key.value < len(held.values)
        return held.values[key.value] if is_index else None
    if type(owner) is Items and containers.is_table_of_models(owner):
        return owner.values[0]
    member = containers.typical(walk, containers.members(owner))
    return Repeated(member) if isinstance(node.slice, ast.Slice) else member


def _slice(walk: Walk, node: ast.Slice) -> None:
    _note_rank_use(walk, *map(walk.evaluate, (node.lower, node.upper, node.step)))


def _sequence(walk: Walk, node: Any) -> Any:
    values = tuple(map(walk.evaluate, node.elts))
    if any(isinstance(item, ast.Starred) for item in node.elts):
        return modules.escape(walk, *values)
    return containers.collection(walk, Items(values, None, walk.at(node)))


def _dict(walk: Walk, node: ast.Dict) -> Any:
    keys, values = (tuple(map(walk.evaluate, nodes)) for nodes in (node.keys, node.values))
    if all(type(key) is Const for key in keys):
        return containers.collection(walk, Items(values, keys, walk.at(node)))
    modules.escape(walk, *values)
    return None


def _comprehension(walk: Walk, node: Any) -> Any:
    outer, walk.scope = walk.scope, Scope(walk.scope.source, walk.scope)
    try:
        for generator in node.generators:
            walk.assign(generator.target, containers.any_member(walk, walk.evaluate(generator.iter)))
        with walk.within(muted=walk.context.muted or any(generator.ifs for generator in node.generators)):
            value = walk.evaluate(node.value if isinstance(node, ast.DictComp) else node.elt)
    finally:
        walk.scope = outer
    if isinstance(node, ast.DictComp) and type(value) is not Instance:
        return replace(value, holds_tensors=True) if on_gpu(value) else None
    return Repeated(value, walk.at(node) if isinstance(node, ast.ListComp) else None)


def _formatted(walk: Walk, node: ast.JoinedStr) -> Any:
    pieces = [walk.evaluate(piece) for piece in node.values]
    return texts.joined(texts.spelled(walk, *pair) for pair in zip(pieces, node.values, strict=True))


def _formatted_value(walk: Walk, node: ast.FormattedValue) -> Any:
    value = walk.evaluate(node.value)
    spec = "".join(str(getattr(piece, "value", "")) for piece in getattr(node.format_spec, "values", ()))
    if type(value) is Tensor and re.search("[efg%]$", spec):
        walk.tell(WalkEvent.USED_AS_NUMBER, walk.at(node.value), value)
    return Template(texts.spelled(walk, value, node.value, spec + ("!r" if node.conversion != -1 else "")))


def _named(walk: Walk, node: ast.NamedExpr) -> Any:
    walk.write(walk.scope.names, node.target.id, value := walk.evaluate(node.value))
    return value


HANDLERS: dict[type, Callable[[Walk, Any], Any]] = {
    ast.Name: lambda walk, node: look_up(walk, walk.scope, node.id),
    ast.Constant: lambda walk, node: Const(node.value),
    ast.Attribute: _attribute,
    ast.Call: calls.evaluate,
    ast.BinOp: lambda walk, node: combine(walk, node, node.left, node.right),
    ast.Compare: _compare,
    ast.BoolOp: _boolean,
    ast.UnaryOp: _unary,
    ast.IfExp: _conditional,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.Tuple: _sequence,
    ast.List: _sequence,
    ast.Dict: _dict,
    ast.JoinedStr: _formatted,
    ast.FormattedValue: _formatted_value,
    ast.NamedExpr: _named,
    ast.Lambda: lambda walk, node: Function(node, walk.scope),
    ast.Starred: lambda walk, node: modules.escape(walk, walk.evaluate(node.value)),
    ast.Yield: lambda walk, node: walk.yields.append(walk.evaluate(node.value)),
    ast.YieldFrom: lambda walk, node: walk.yields.append(containers.any_member(walk, walk.evaluate(node.value))),
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp), _comprehension),
}
