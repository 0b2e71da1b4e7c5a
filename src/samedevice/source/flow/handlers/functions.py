"""Walks through the body of one of the user's functions, where that is worth it."""

from __future__ import annotations

import ast
from typing import Any

from samedevice.source.flow import classes, containers, modules
from samedevice.source.flow.events import SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.handlers import models
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Device,
    Function,
    Instance,
    Items,
    Moved,
    Rank,
    RankTest,
    Repeated,
    Scope,
    Super,
    Tensor,
    is_a,
    parts,
)

_MAX_DEPTH = 16
# A call that is given nothing of torch's is followed less deeply, and least of all where no script makes it.
_MAX_PLAIN_DEPTH, _MAX_PLAIN_DEPTH_ALONE = 8, 3
_BUILT_BY_CHOICE = (InstanceKind.MODULE, InstanceKind.LOADER, InstanceKind.DATASET)
_SETTINGS = (Const, Device, RankTest)
# A function with any other decorator is not followed, since the decorator may change what it does.
_HARMLESS_DECORATORS = {
    "staticmethod",
    "classmethod",
    "property",
    "cached_property",
    "no_grad",
    "inference_mode",
    "main",
    "record",
    "command",
    "option",
    "argument",
    "override",
    "rank_zero_only",
    "autocast",
    "enable_grad",
    "compile",
    "export",
    "ignore",
    "lru_cache",
    "register",
    "register_model",
    "register_to_config",
    "add_start_docstrings",
    "add_start_docstrings_to_model_forward",
    "add_code_sample_docstrings",
    "replace_return_docstrings",
}


def unknown(walk: Walk, call: SourceCall) -> None:
    """Handles a call that the walk does not follow. Its arguments escape, and its result is unknown."""
    modules.escape(walk, *call.args, *call.kwargs.values())
    walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    walk.collection_changes += 1


def _bind(walk: Walk, function: Function, call: SourceCall) -> dict[str, Any]:
    """Returns the function's local variables at its start."""
    parameters = function.node.args
    positional = [*parameters.posonlyargs, *parameters.args]
    bound = function.receiver is not None and "staticmethod" not in classes.decorators(function)
    given = [function.receiver, *call.args] if bound else call.args
    names: dict[str, Any] = dict.fromkeys(
        parameter.arg
        for parameter in (*positional, *parameters.kwonlyargs, parameters.vararg, parameters.kwarg)
        if parameter
    )
    defaults = [
        *zip(positional[::-1], parameters.defaults[::-1], strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    if not call.is_open:
        names.update(
            {
                parameter.arg: Const(default.value)
                for parameter, default in defaults
                if isinstance(default, ast.Constant)
            }
        )
    names.update(zip((parameter.arg for parameter in positional), given, strict=False))
    named = {parameter.arg for parameter in (*positional, *parameters.kwonlyargs)}
    names.update({name: value for name, value in call.kwargs.items() if name in named})
    others = {Const(name): value for name, value in call.kwargs.items() if name not in named}
    for parameter, rest in (
        (parameters.vararg, Items(tuple(given[len(positional) :]))),
        (parameters.kwarg, Items(tuple(others.values()), tuple(others))),
    ):
        if parameter and not call.is_open:
            names[parameter.arg] = containers.collection(walk, rest)
        else:
            modules.escape(walk, *rest.values)
    return names


def _lacks_arguments(function: Function, call: SourceCall) -> bool:
    """Such a call fails on any device, or else the walk has taken it for a call of the wrong function."""
    parameters = function.node.args
    positional = [*parameters.posonlyargs, *parameters.args]
    required = positional[len(call.args) + (function.receiver is not None) : len(positional) - len(parameters.defaults)]
    is_plain = not (call.is_open or getattr(function.node, "decorator_list", None))
    return is_plain and any(parameter.arg not in call.kwargs for parameter in required)


def _is_relevant(value: Any, depth: int = 2) -> bool:
    if type(value) is Tensor:
        return bool(value.device or value.gathered or value.loader)
    if is_a(value, InstanceKind.OBJECT):
        return depth > 0 and any(
            _is_relevant(leaf, depth - 1) for attribute in value.attributes.values() for leaf in parts(attribute)
        )
    return type(value) in (Instance, Rank, Moved)


def _has_relevant_argument(function: Function, call: SourceCall) -> bool:
    return any(
        _is_relevant(leaf)
        for argument in (function.receiver, *call.args, *call.kwargs.values())
        for leaf in parts(argument)
    )


def walk_alone(walk: Walk, function: Function, call: SourceCall) -> None:
    """Walks a function whose callers are unknown. They may have moved its object, or call it on one rank only."""
    modules.escape(walk, function.receiver)
    for module in modules.with_submodules(function.receiver):
        walk.note(module, {Fact.TRAINING: None})
    with walk.within(uncertain=True):
        run(walk, function, call, anyway=True)


def run(walk: Walk, function: Function, call: SourceCall, anyway: bool = False) -> Any:
    node, decorators = function.node, classes.decorators(function)
    has_relevant_argument = _has_relevant_argument(function, call)
    most = _MAX_DEPTH if has_relevant_argument else _MAX_PLAIN_DEPTH if walk.is_script else _MAX_PLAIN_DEPTH_ALONE
    too_deep = len(walk.frames) >= most or any(frame.node is node for frame in walk.frames)
    settings = node, *(value if type(value) in _SETTINGS else None for value in (*call.args, *call.kwargs.values()))
    is_worth_it = has_relevant_argument or settings not in walk.project.inert_calls
    if (
        too_deep
        or _lacks_arguments(function, call)
        or not (anyway or (decorators <= _HARMLESS_DECORATORS and is_worth_it))
    ):
        modules.escape(walk, function.receiver)
        walk.library_calls += is_worth_it  # What was not followed may well use torch.
        return unknown(walk, call)
    if not walk.context.muted:
        walk.project.walked.add(node)
    walk.tell(WalkEvent.FUNCTION_ENTERED, function, call)
    walk.count_step()
    outer, library_calls = (walk.scope, walk.returns, walk.yields), walk.library_calls
    walk.scope = Scope(function.scope.source, function.scope, _bind(walk, function, call))
    walk.returns, walk.yields = [], []
    if getattr(node, "name", "") == "forward":
        models.presume_input(walk, function)
    if function.owner:
        walk.scope.names["__class__"] = Super(function.receiver, function.owner)
    walk.frames.append(function)
    try:
        no_grad = walk.context.no_grad or bool(decorators & {"no_grad", "inference_mode"})
        uncertain = walk.context.uncertain or "rank_zero_only" in decorators
        autocast = None if "autocast" in decorators else walk.context.autocast
        with walk.within(no_grad=no_grad, uncertain=uncertain, autocast=autocast):
            if isinstance(node, ast.Lambda):
                return walk.evaluate(node.body)
            if walk.execute(node.body):
                walk.returns.append(None)
        result = _result(walk, function)
        gives_nothing = result is None or result == Const(None)
        if gives_nothing and walk.library_calls == library_calls and not (has_relevant_argument or function.receiver):
            walk.project.inert_calls.add(settings)
        return result
    finally:
        walk.frames.pop()
        walk.scope, walk.returns, walk.yields = outer


def _result(walk: Walk, function: Function) -> Any:
    """Merges the values of the function's return statements."""
    if walk.yields:
        return Repeated(containers.typical(walk, walk.yields))
    first, *others = walk.returns or [None]
    built = [value for value in walk.returns if value not in (None, Const(None))]
    if len(built) > 1 and all(_is_built_in(value, walk.scope) for value in built):
        return built[0]  # It builds one of several. The other models are checked on their own.
    for other in others:
        wraps = [
            one
            for one, bare in ((first, other), (other, first))
            if is_a(one, InstanceKind.WRAPPER) and one.attributes["module"] is bare
        ]
        # If it returns either a wrapper or the model inside, the wrapper counts only if this function created it.
        made_here = [one for one in wraps if function.node.lineno <= one.at.node.lineno <= function.node.end_lineno]
        first = made_here[0] if made_here else None if wraps else modules.or_unknown(walk, first, other)
    return first


def _is_built_in(value: Any, scope: Scope) -> bool:
    built = (leaf for leaf in parts(value) if type(leaf) is Instance and leaf.kind in _BUILT_BY_CHOICE)
    return any(instance[Fact.SERIAL] > scope.serial for instance in built)
