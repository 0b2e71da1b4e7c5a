"""Handles assigning to variables, attributes and items."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

from samedevice.source import edits
from samedevice.source.flow import containers, modules
from samedevice.source.flow.events import WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.handlers import collection_methods, expressions, layers
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Device,
    Instance,
    Items,
    NumpyArray,
    PythonNumber,
    Rank,
    RankTest,
    Ref,
    Repeated,
    Tensor,
    element,
    is_a,
    is_empty,
    on_cpu,
    parts,
)


def _store_entry(walk: Walk, target: Any, table: Items, key: Const, value: Any) -> None:
    entries = {**dict(zip(table.keys or (), table.values, strict=True)), key: value}
    changed = containers.collection(walk, Items(tuple(entries.values()), tuple(entries), table.at))
    collection_methods.replace_collection(walk, target, changed)


def _note_replaced_weight(walk: Walk, target: ast.Attribute, owner: Any, value: Any) -> None:
    """A layer that is given another's weights is wherever those are."""
    if target.attr == "data" and isinstance(target.value, ast.Attribute):
        owner = walk.evaluate(target.value.value)
    elif not (type(value) is Tensor and modules.is_module(owner) and owner[Fact.HAS_WEIGHTS]):
        return
    if modules.is_module(owner) and not on_cpu(value):
        modules.escape(walk, owner)


def assign(walk: Walk, target: Any, value: Any) -> None:
    if isinstance(target, ast.Name) and target.id in walk.scope.outer_names:
        outer = walk.scope.parent or walk.scope
        while outer.parent and target.id not in outer.names:
            outer = outer.parent
        walk.write(outer.names, target.id, value)
    elif isinstance(target, ast.Name):
        walk.write(walk.scope.names, target.id, value)
    elif isinstance(target, ast.Tuple | ast.List):
        starred = any(isinstance(item, ast.Starred) for item in target.elts)
        fits = type(value) is Items and value.keys is None and len(value.values) == len(target.elts) and not starred
        each = None if type(value) is Items else element(value)
        if type(value) is Tensor and value.holds_tensors:
            each = (
                replace(value, holds_tensors=False, per_gpu=True) if value.gathered else modules.fields_of(walk, value)
            )
        elif type(value) is Items and not fits:
            modules.escape(walk, value)
        for index, item in enumerate(target.elts):
            assign(walk, item, value.values[index] if fits else each)
    elif isinstance(target, ast.Starred):
        assign(walk, target.value, None)
    elif isinstance(target, ast.Attribute):
        owner = walk.evaluate(target.value)
        _note_replaced_weight(walk, target, owner, value)
        if type(owner) is Instance:
            if owner[Fact.HAS_ESCAPED] and any(map(on_cpu, parts(value))):
                value = None  # Code that the walk does not follow has the object, and may move what it holds.
            walk.tell(WalkEvent.ATTRIBUTE_SET, walk.at(target), owner, value)
            if type(value) is Tensor and getattr(owner.attributes.get(target.attr), "is_parameter", False):
                value = replace(value, is_parameter=True)  # A buffer that is assigned to stays a buffer.
            if owner.kind is InstanceKind.OBJECT and owner.path and any(map(modules.is_module, parts(value))):
                modules.escape(walk, value)  # The library's class that it derives from may register it.
            walk.write(owner.attributes, target.attr, modules.as_attribute(walk, owner, value))
        elif type(owner) is Items and owner.keys is not None:
            _store_entry(walk, target.value, owner, Const(target.attr), value)
        elif owner is None and is_a(value, InstanceKind.WRAPPER):
            walk.rebind(target.value, Instance(InstanceKind.OBJECT, walk.at(target), attributes={target.attr: value}))
        else:
            modules.escape(walk, value, owner)
            key, is_setting = (ProcessFact.STORED, target.attr), type(value) in (Device, Rank, RankTest)
            if owner is None and (is_setting or key in walk.facts):
                walk.write(walk.facts, key, value if is_setting else None)
    elif isinstance(target, ast.Subscript):
        owner, key = walk.evaluate(target.value), walk.evaluate(target.slice)
        if modules.is_module(value) and is_a(owner, InstanceKind.MODULE) and owner[Fact.LAYERS]:
            return layers.add(walk, owner, Repeated(value))
        walk.collection_changes += 1
        if type(owner) is Items and owner.keys is not None and type(key) is Const and edits.is_simple(target.value):
            return _store_entry(walk, target.value, owner, key, value)
        if type(owner) is NumpyArray and type(value) is Tensor and value.dims:
            walk.tell(
                WalkEvent.READ_BY_NUMPY,
                walk.at(getattr(walk.statement and walk.statement.node, "value", target)),
                value,
            )
        if modules.is_module(value) and (is_empty(owner) or type(owner) is Repeated):
            return collection_methods.grow(walk, target.value, owner, Repeated(value))
        modules.escape(walk, value, owner)
        if owner == Ref("os.environ") and key == Const("CUDA_VISIBLE_DEVICES"):
            walk.tell(WalkEvent.VISIBLE_DEVICES_SET, walk.at(target), value)
            walk.write(walk.facts, ProcessFact.VISIBLE_DEVICES, (value, walk.at(target)))
        elif type(owner) in (Items, Repeated) or (type(owner) is Tensor and owner.holds_tensors):
            walk.rebind(target.value, None)
    return None


def plain(walk: Walk, node: Any) -> None:
    if node.value is not None:
        statement, value = walk.statement, walk.evaluate(node.value)
        walk.statement = statement
        for target in getattr(node, "targets", None) or [node.target]:
            assign(walk, target, value)


def augmented(walk: Walk, node: ast.AugAssign) -> None:
    before: Any = walk.evaluate(node.target) if edits.is_simple(node.target) else None
    if type(before) in (Items, Repeated) and isinstance(node.op, ast.Add):
        collection_methods.grow(walk, node.target, before, walk.evaluate(node.value))
    elif is_a(before, InstanceKind.MODULE):
        layers.add(walk, before, walk.evaluate(node.value))
    else:
        value = expressions.combine(walk, node, node.target, node.value)
        if on_cpu(before) and type(value) is Tensor and value.device is None and value.origin == before.origin:
            value = replace(value, device=before.device)  # An operation in place cannot move a tensor.
        if not isinstance(node.target, ast.Subscript):
            walk.rebind(node.target, value if type(value) in (Tensor, PythonNumber) else None)
