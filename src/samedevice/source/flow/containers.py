"""Tracks lists, dicts and containers of layers, in which one member may have to stand for all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samedevice.source.flow import modules
from samedevice.source.flow.facts import Fact, InstanceKind
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Class,
    Const,
    Function,
    Items,
    Ref,
    Repeated,
    Scope,
    Tensor,
    element,
    is_a,
    parts,
)

_MOST_ITEMS = 256


def typical(walk: Walk, values: Sequence[Any]) -> Any:
    """Returns one value that stands for all. Among layers, it is one with weights, which can be misplaced."""
    layers = [value for value in values if modules.is_module(value)]
    if layers and len(layers) == len(values):
        chosen = next((layer for layer in layers if layer.cls or modules.has_weights(layer)), layers[0])
    else:
        chosen = element(Items(tuple(values)))
    modules.escape(walk, *(value for value in values if value is not chosen and type(value) is not Tensor))
    return chosen


def members(collection: Any) -> tuple[Any, ...]:
    """Returns the values of a list, a dict or a container of layers, and (None,) for anything else."""
    if modules.is_module(collection) and collection[Fact.LAYERS] is not None:
        held = collection[Fact.LAYERS].values
        return tuple(value.value if type(value) is Repeated else value for value in held)
    return (
        collection.values
        if type(collection) is Items
        else (collection.value if type(collection) is Repeated else None,)
    )


def is_table_of_models(table: Items) -> bool:
    """A script picks from such a dict by name. The first entry then stands for all, and the rest are walked alone."""
    kinds = set(map(type, parts(table)))
    return bool(table.keys) and kinds <= {Class, Function, Ref, Scope, Const} and kinds != {Const}


def any_member(walk: Walk, collection: Any) -> Any:
    """Returns what iterating over a value yields."""
    is_dict = (
        getattr(collection[Fact.LAYERS] if modules.is_module(collection) else collection, "keys", None) is not None
    )
    if (
        is_a(collection, InstanceKind.MODULE)
        and collection.path.startswith(modules.VISION_LIBRARIES)
        and not collection.cls
    ):
        return modules.part_of(walk, collection)
    if type(collection) is Items or modules.is_module(collection):
        return None if is_dict else typical(walk, members(collection))
    if is_a(collection, InstanceKind.PARAMETERS):
        found = {layer[Fact.DEVICE] for layer in modules.with_weights(collection[Fact.MODEL])}
        return Tensor(found.pop() if len(found) == 1 else None) if collection.path == "parameters" else None
    return element(modules.fields_of(walk, collection) if type(collection) is Tensor else collection)


def collection(walk: Walk, items: Items) -> Items | None:
    """Lists that share their parts can double in size with each line, so a large one becomes unknown."""
    if len(parts(items)) <= _MOST_ITEMS:
        return items
    modules.escape(walk, items)
    return None
