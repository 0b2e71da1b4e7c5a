"""Handles the methods of lists and dicts, and the changes that they make in place."""

from __future__ import annotations

import ast
from typing import Any

from samedevice.source.flow import containers, modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Instance,
    Items,
    Repeated,
)


def grow(walk: Walk, target: Any, collection: Any, added: Any) -> None:
    """Adds to the list or dict that the expression `target` names. One element then stands for all."""
    member = containers.typical(walk, (*containers.members(collection), *containers.members(added)))
    replace_collection(walk, target, Repeated(member))


def replace_collection(walk: Walk, target: Any, grown: Any) -> None:
    owner = walk.evaluate(target.value) if isinstance(target, ast.Attribute) else None
    if isinstance(target, ast.Name) or type(owner) is Instance:
        walk.rebind(target, modules.as_attribute(walk, owner, grown) if owner else grown)
    else:
        modules.escape(walk, grown)


def _of_dict(walk: Walk, table: Items, call: SourceCall) -> Any:
    keys = table.keys or ()
    if call.name == "keys":
        return Items(keys)
    if call.name == "values":
        return Items(table.values)
    if call.name == "items":
        return Items(tuple(map(Items, zip(keys, table.values, strict=True))))
    if (key := call.argument(0, "")) in keys:
        return table.values[keys.index(key)]
    if key is None and containers.is_table_of_models(table):
        return table.values[0]
    return _unknown(walk, call)


def _unknown(walk: Walk, call: SourceCall) -> None:
    """The method may have changed the collection."""
    walk.collection_changes += 1
    walk.rebind(call.owner.node, None)
    modules.escape(walk, call.receiver, *call.args, *call.kwargs.values())


def call(walk: Walk, collection: Items | Repeated, call: SourceCall) -> Any:
    name = call.name
    if type(collection) is Items and collection.keys is not None and name in ("keys", "values", "items", "get"):
        return _of_dict(walk, collection, call)
    if (name, len(call.args)) in (("append", 1), ("insert", 2)):
        return grow(walk, call.owner.node, collection, Repeated(call.args[-1]))
    if name == "extend" and len(call.args) == 1:
        return grow(walk, call.owner.node, collection, call.args[0])
    if type(collection) is Repeated and name in ("next", "__next__"):
        return collection.value
    return _unknown(walk, call)
