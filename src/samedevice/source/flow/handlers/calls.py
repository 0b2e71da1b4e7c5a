"""Evaluates a call's arguments, and passes the call to the handler for what is called."""

from __future__ import annotations

import ast
from typing import Any

from samedevice.source.flow import classes, containers, modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind
from samedevice.source.flow.handlers import (
    attributes,
    batches,
    forward,
    functions,
    layers,
    library,
    methods,
    models,
    wrappers,
)
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Class,
    Function,
    Instance,
    Items,
    Method,
    Moved,
    Ref,
    Repeated,
    Tensor,
    is_a,
    on_cpu,
    on_gpu,
    parts,
)


def evaluate(walk: Walk, node: ast.Call) -> Any:
    at, callee = walk.at(node), node.func
    owner = walk.evaluate(callee.value) if isinstance(callee, ast.Attribute) else None
    if isinstance(callee, ast.Attribute):
        function = attributes.read(walk, owner, callee.attr, walk.at(callee))
    else:
        function = walk.evaluate(callee)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    is_open = False
    for argument in node.args:
        value = walk.evaluate(argument.value if isinstance(argument, ast.Starred) else argument)
        if not isinstance(argument, ast.Starred) and not is_open:
            args.append(value)
        elif type(value) is Items and not is_open:
            args += value.values
        elif value is not None and type(function) is Ref and function.path.endswith(".Sequential"):
            args.append(Repeated(containers.any_member(walk, value)))
        else:
            is_open = True
            modules.escape(walk, value)
    for keyword in node.keywords:
        value = walk.evaluate(keyword.value)
        if keyword.arg:
            kwargs[keyword.arg] = value
        elif type(value) is Items and value.keys is not None:
            kwargs.update(zip((str(key.value) for key in value.keys), value.values, strict=True))
        else:
            is_open, kwargs["**"] = True, value
    path = function.path if type(function) is Ref else ""
    name = function.name if type(function) is Method else path.rpartition(".")[2] or "__call__"
    receiver = function.receiver if type(function) is Method else function
    statement, call = walk.statement, SourceCall(at, name, path, receiver, args, kwargs, is_open)
    changes = walk.collection_changes
    is_layer = function is None and is_a(owner, InstanceKind.MODULE) and "return_tensors" not in kwargs
    result = forward.of_unknown_layer(walk, call) if is_layer else invoke(walk, function, call)
    walk.statement = statement
    if walk.collection_changes != changes:
        for written, value in zip(node.args, args, strict=False):
            if type(value) is Items and (value.keys or type(function) is Function) and any(map(on_cpu, parts(value))):
                walk.rebind(written, None)  # What it holds may have been moved.
    if type(result) is Instance and Fact.CREATED_IN_LOOPS not in result.attributes:
        result.attributes[Fact.CREATED_IN_LOOPS] = walk.context.loops
    return result


def invoke(walk: Walk, function: Any, call: SourceCall) -> Any:
    kind = type(function)
    if kind is Function:
        return functions.run(walk, function, call)
    if kind is Class:
        return instantiate(walk, function, call)
    if kind is Method and type(function.receiver) is Class and function.name == "from_pretrained":
        made = instantiate(walk, function.receiver, call._replace(args=[], kwargs={}, is_open=True))
        return layers.load(walk, made, call) if modules.is_module(made) else None
    if kind is Method and type(function.receiver) is Class and function.name == "load_from_checkpoint":
        made = instantiate(walk, function.receiver, call._replace(args=[], kwargs={}, is_open=True))
        modules.escape(walk, made)  # It goes to the device that it was saved from.
        return made
    if kind is Method and type(function.receiver) is Class and function.name == "__new__":
        return models.allocate(walk, function.receiver, call)
    walk.tell_call(call)
    if kind is Ref:
        return library.call(walk, call)
    if kind is Method:
        return methods.call(walk, call)
    if is_a(function, InstanceKind.WRAPPER):
        return wrappers.call(walk, function, call)
    if kind is Instance:
        return _call_instance(walk, function, call)
    if kind in (Tensor, Moved):
        return forward.of_unknown_model(walk, function.device, call)
    functions.unknown(walk, call)
    return forward.tokenized(call)


def instantiate(walk: Walk, cls: Class, call: SourceCall) -> Any:
    if (instance := models.allocate(walk, cls, call)) is None:
        return functions.unknown(walk, call)
    is_module, built = instance.kind == InstanceKind.MODULE, walk.project.built_layers
    if (key := models.construction(walk, cls, call) if is_module else None) in built:
        return modules.copied(walk, built[key])
    if constructor := classes.method_of(cls, "__init__", instance):
        functions.run(walk, constructor, call)
    elif instance.path.startswith("torch.nn."):
        layers.initialize(walk, instance, instance.path.rpartition(".")[2], call)
    elif not models.set_fields(walk, instance, call):
        functions.unknown(walk, call)
    if instance.kind == InstanceKind.SAMPLER:
        instance.attributes[Fact.SHUFFLES] = batches.shuffles_by_epoch(walk, cls, instance)
    if is_module:
        modules.forget_placeholders(walk, instance)
        models.note_built(walk, instance)
    if key:
        instance.attributes[Fact.BUILT_AS] = len(built)
        built[key] = modules.copied(walk, instance)
    return instance


def _call_instance(walk: Walk, instance: Instance, call: SourceCall) -> Any:
    own = classes.method_of(instance.cls, "__call__", instance) or classes.method_of(instance.cls, "forward", instance)
    if own is None:
        return forward.call(walk, instance, call)
    results = walk.project.layer_results
    if (key := models.application(walk, instance, call)) in results:
        return results[key]
    result = functions.run(walk, own, call)
    if key and type(result) is Tensor and on_gpu(result):
        results[key] = result
    return result
