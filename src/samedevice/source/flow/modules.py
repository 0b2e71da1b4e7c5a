"""Tracks nn.Modules: which device they are on, what moves with them, and when that becomes unknown."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samedevice.source.flow import classes
from samedevice.source.flow.facts import Fact, InstanceKind, Placed, ProcessFact, WrapperStyle
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.project import Gap
from samedevice.source.flow.values import (
    Class,
    Device,
    Instance,
    Items,
    Provenance,
    Rank,
    Repeated,
    Tensor,
    common,
    is_a,
    mapped,
    on_cpu,
    parts,
)
from samedevice.source.flow.vocabulary import inside

MODULE_ATTRIBUTES = frozenset(
    [
        "add_module",
        "apply",
        "bfloat16",
        "buffers",
        "children",
        "compile",
        "cpu",
        "cuda",
        "double",
        "eval",
        "extra_repr",
        "float",
        "forward",
        "get_buffer",
        "get_extra_state",
        "get_parameter",
        "get_submodule",
        "half",
        "ipu",
        "load_state_dict",
        "modules",
        "mtia",
        "named_buffers",
        "named_children",
        "named_modules",
        "named_parameters",
        "parameters",
        "requires_grad_",
        "set_extra_state",
        "set_submodule",
        "share_memory",
        "state_dict",
        "to",
        "to_empty",
        "train",
        "training",
        "type",
        "xpu",
        "zero_grad",
        "dump_patches",
    ]
)


VISION_LIBRARIES = ("torchvision.", "timm.")
_MODULE_KINDS = (InstanceKind.MODULE, InstanceKind.WRAPPER)
_MOVERS = frozenset({"to", "cuda", "type", "type_as"})


def has_weights(module: Instance) -> bool:
    """Returns whether the module or one that is registered under it is known to have a parameter or a buffer."""
    return next(with_weights(module), None) is not None


def with_weights(module: Any) -> Iterator[Instance]:
    for submodule in with_submodules(module):
        held = (value for value in submodule.attributes.values() if type(value) is Tensor)
        if submodule[Fact.HAS_WEIGHTS] or any(tensor.is_parameter for tensor in held):
            yield submodule


def is_module(value: Any) -> bool:
    return type(value) is Instance and value.kind in _MODULE_KINDS


def with_submodules(module: Any) -> list[Instance]:
    """Returns the module and every module that is registered under it."""
    found = {id(module): module} if is_module(module) else {}
    pending = list(found.values())
    while pending:
        attributes = pending.pop().attributes
        for child in (*attributes.values(), *parts(attributes.get(Fact.LAYERS))):
            if type(child) is Instance and child.kind in _MODULE_KINDS and id(child) not in found:
                found[id(child)] = child
                pending.append(child)
    return list(found.values())


def unwrap(value: Any) -> Any:
    """Returns the model inside any number of wrappers."""
    while type(value) is Instance and value.kind == InstanceKind.WRAPPER:
        value = value.attributes["module"]
    return value


def _may_move_plain_attributes(module: Instance) -> bool:
    hooks = ("to", "cuda", "_apply", "setup", "on_fit_start")
    return bool(module.cls) and any(classes.method_of(module.cls, name, module) for name in hooks)


def plain_attributes(module: Instance) -> list[str]:
    """Lists the attributes that hold tensors or modules which Module.to() leaves behind."""
    return [
        name
        for name, value in module.attributes.items()
        if type(value) in (Tensor, Items, Repeated)
        and type(name) is str
        and any(is_module(leaf) or (type(leaf) is Tensor and not leaf.is_parameter) for leaf in parts(value))
    ]


def move(walk: Walk, module: Instance, device: Device | None) -> None:
    """Moves a module's parameters, buffers and submodules, as Module.to() does. None is an unknown device."""
    for submodule in with_submodules(module):
        walk.steps += submodule.cls is not None
        walk.write(submodule.attributes, Fact.DEVICE, device)
        walk.write(submodule.attributes, Fact.MOVED_AT, walk.statement)
        for name, value in list(submodule.attributes.items()):
            if type(value) is Tensor and value.is_parameter:
                walk.write(submodule.attributes, name, replace(value, device=device))
        if device is None or not submodule.cls or _may_move_plain_attributes(submodule):
            for name in plain_attributes(submodule):
                walk.write(submodule.attributes, name, None)


def escape(walk: Walk, *values: Any) -> None:
    """Notes that code which the walk does not follow has these values, and may move them or change their mode."""
    for leaf in (leaf for value in values if value is not None for leaf in parts(value)):
        if type(leaf) is Rank:
            walk.write(walk.facts, ProcessFact.RANK_WAS_USED, True)
        elif type(leaf) is Tensor:
            note_changed_batch(walk, leaf)
        elif is_module(leaf):
            if leaf[Fact.WRAPPER_STYLE] in (WrapperStyle.DATA_PARALLEL, WrapperStyle.DDP):
                walk.lose_sight(Gap.WRAPPER, walk.statement)
            if (device := unwrap(leaf)[Fact.DEVICE] if is_module(unwrap(leaf)) else None) and not device.gpu:
                move(walk, leaf, None)
            for submodule in with_submodules(leaf):
                if submodule[Fact.TRAINING] is False or submodule[Fact.HALF_AT]:
                    walk.note(submodule, {Fact.TRAINING: None, Fact.HALF_AT: None})
        elif type(leaf) is Instance and leaf.kind == InstanceKind.OBJECT and not leaf[Fact.HAS_ESCAPED]:
            walk.note(leaf, {Fact.HAS_ESCAPED: True})
            escape(walk, *leaf.attributes.values())
            for name in [name for name, value in leaf.attributes.items() if any(map(on_cpu, parts(value)))]:
                walk.write(leaf.attributes, name, None)


def or_unknown(walk: Walk, one: Any, other: Any) -> Any:
    """Joins two values. A model that may be replaced by something unknown, as by a checkpoint, is still followed."""
    if (joined := common(one, other)) is not None:
        return joined
    model = next((value for value in (one, other) if is_a(value, InstanceKind.MODULE)), None)
    if model and None in (one, other):
        walk.note(model, {Fact.MAY_BE_REPLACED: True})
        return model
    escape(walk, one, other)
    return None


def note_changed_batch(walk: Walk, batch: Tensor) -> None:
    """Other variables may refer to the same batch, so this is a fact about everything that has its origin."""
    if batch.holds_tensors and batch.origin and on_cpu(batch):
        walk.write(walk.facts, (ProcessFact.CHANGED_BATCH, batch.origin.at), True)


def fields_of(walk: Walk, batch: Tensor) -> Tensor:
    """Returns the batch, without its device if its fields may have been moved."""
    has_changed = batch.holds_tensors and batch.origin and walk.facts.get((ProcessFact.CHANGED_BATCH, batch.origin.at))
    return replace(batch, device=None) if has_changed else batch


def _only_builds(walk: Walk, cls: Class, name: str) -> bool:
    """Returns whether the method is a part of the constructor: its file names it there, and nowhere else."""
    if (constructor := cls.methods.get("__init__")) is None or name not in cls.scope.source.lines_of(constructor):
        return False
    nodes = inside([walk.project.tree(cls.scope.source)])
    mentions = {node for node in nodes if type(node) is ast.Attribute and node.attr == name}
    return bool(mentions) and mentions.union(walk.project.calls(walk.start, name)) <= set(inside([constructor]))


def _changed_later(walk: Walk, cls: Class) -> frozenset[str]:
    """Lists the attributes that a method may replace or move, apart from what a walk of forward() would see."""
    if cls.node not in walk.project.changed_attributes:
        found: set[str] = set()
        for name, method in cls.methods.items():
            if name == "__init__" or _only_builds(walk, cls, name):
                continue
            used = [node for node in inside([method]) if type(node) is ast.Attribute]
            found.update(node.attr for node in used if type(node.ctx) is ast.Store)
            moved = [node.value for node in used if node.attr in _MOVERS and name != "forward"]
            moved += [loop.iter for loop in ast.walk(method) if type(loop) is ast.For] if moved else ()
            found.update(node.attr for owner in moved for node in ast.walk(owner) if type(node) is ast.Attribute)
        walk.project.changed_attributes[cls.node] = frozenset(found)
    return walk.project.changed_attributes[cls.node]


def as_attribute(walk: Walk, owner: Instance, value: Any) -> Any:
    """Returns the value to store in an attribute.

    Module.to() leaves plain tensors and modules in plain containers behind, so these remember where `__init__` set
    them.
    """

    def plain(leaf: Any) -> Any:
        if type(leaf) is Tensor and leaf.device and not leaf.is_parameter and walk.statement:
            return replace(leaf, origin=Provenance(Placed.PLAIN_ATTRIBUTE, walk.statement))
        for layer in with_submodules(leaf) if leaf is not value else ():
            walk.note(layer, {Fact.UNREGISTERED_AT: walk.statement})
            for name, weight in list(layer.attributes.items()) if layer.cls else ():
                if type(weight) is Tensor and weight.is_parameter and walk.statement:
                    origin = Provenance(Placed.UNREGISTERED, walk.statement)
                    walk.write(layer.attributes, name, replace(weight, origin=origin))
        return leaf

    is_plain = owner.kind == InstanceKind.MODULE and type(value) in (Tensor, Items, Repeated)
    return mapped(plain, value) if is_plain and is_building(walk, owner) else value


def is_building(walk: Walk, module: Instance) -> bool:
    return any(frame.receiver is module and getattr(frame.node, "name", "") == "__init__" for frame in walk.frames)


def forget_placeholders(walk: Walk, module: Instance) -> None:
    """A plain attribute that another method replaces or moves may be on any device by the time that it is used."""
    for name in plain_attributes(module):
        if any(type(cls) is Class and name in _changed_later(walk, cls) for cls in classes.ancestry(module.cls)):
            escape(walk, module.attributes[name])
            walk.write(module.attributes, name, None)


def copied(walk: Walk, module: Instance) -> Instance:
    """Does what copy.deepcopy() does."""
    twins: dict[int, Instance] = {}
    pending: list[Instance] = []

    def twin_of(old: Any) -> Any:
        if is_module(old) and id(old) not in twins:
            twins[id(old)] = Instance(old.kind, old.at, old.path, old.cls, dict(old.attributes))
            pending.append(twins[id(old)])
        return twins.get(id(old), old)

    twin_of(module)
    for twin in pending:
        walk.count_step()
        twin.attributes.pop(Fact.IN_DDP_AT, None)
        for name, value in twin.attributes.items():
            if type(value) in (Instance, Items, Repeated):
                twin.attributes[name] = mapped(twin_of, value)
    return twins[id(module)]


def part_of(walk: Walk, model: Instance) -> Instance:
    """Returns a layer that stands for one of those of a library's model."""
    facts: dict[str, Any] = {Fact.DEVICE: model[Fact.DEVICE], Fact.HAS_WEIGHTS: True}
    part = Instance(InstanceKind.MODULE, model.at, model.path, attributes=facts)
    walk.write(model.attributes, f"@part{len(model.attributes)}", part)
    return part


def is_all_on_cpu(model: Any) -> bool:
    """Returns whether the model has weights, and all are known to be on the CPU."""
    found = [layer[Fact.DEVICE] for layer in with_weights(model)]
    return bool(found) and all(device and not device.gpu for device in found)
