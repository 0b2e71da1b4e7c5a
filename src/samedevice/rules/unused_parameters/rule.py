"""DDP waits for the gradient of every parameter."""

import ast
import re
from typing import Any

from samedevice.detection import frameworks, libraries, syntax
from samedevice.detection.crashes import fails, wrapped
from samedevice.detection.frameworks import Framework
from samedevice.detection.libraries import LibraryError
from samedevice.detection.logs import LoggedError
from samedevice.detection.rule import Rule, Tier
from samedevice.events.crash import Crash
from samedevice.report import summary
from samedevice.report.model import Finding
from samedevice.source.flow import containers, modules
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Instance,
    is_a,
)

_REMOVE = "remove what the loss does not use or freeze it before wrapping"
rule = Rule(
    __name__,
    depends_on_path=True,
    advice=f"{_REMOVE}, or pass find_unused_parameters=True",
    tier=Tier.WRAPPER,
)
_ERROR = "Expected to have finished reduction|LightningModule has parameters that were not used"
_FINDING_UNUSED = {
    Framework.TRAINER: "set ddp_find_unused_parameters=True in the training arguments",
    Framework.LIGHTNING: 'give Trainer strategy="ddp_find_unused_parameters_true"',
    Framework.ACCELERATE: (
        "give Accelerator kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]"
    ),
}


def _advice(framework: Framework, finds_unused: bool) -> str:
    if finds_unused:
        return "use every output of forward in the loss, or detach it: DDP waits for whatever the outputs depend on"
    switch = _FINDING_UNUSED.get(framework)
    return f"{switch}, or {_REMOVE}" if switch else rule.advice


def _advice_for_log(error: LoggedError) -> str:
    framework = Framework.LIGHTNING if "LightningModule" in error.text else error.framework
    return _advice(framework, "`find_unused_parameters=True` is enabled" in error.text)


rule.in_log(rf"{_ERROR}|which did not receive grad for rank", advice=_advice_for_log)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not re.search(_ERROR, crash.messages):
        return None
    unused = crash.wrapper.parameters if crash.wrapper else []
    finds_unused = bool(crash.wrapper and crash.wrapper.finds_unused)
    names = summary.some_of([f"`{parameter}`" for parameter, _ in unused], 4)
    in_backward = any(function.endswith("backward") for function in crash.functions)
    return rule.finding(
        f"{names or 'some parameters'} got no gradient in the last step, and DDP waits for them all",
        fails(crash, f"at the next {'backward' if in_backward else 'forward'}"),
        *((site, f"{parameter} is defined here") for parameter, site in unused[:2]),
        frameworks.settings(crash, "DDP is configured here"),
        wrapped(crash),
        advice=_advice(frameworks.of(crash), finds_unused),
    )


_CHANGING = (
    LibraryError(
        "torch",
        "Your training graph has changed in this iteration",
        "static_graph=True promises DDP the same parameters in every step, and this step used others",
        "drop static_graph, and pass find_unused_parameters=True",
        ("static_graph", "_set_static_graph"),
    ),
)
libraries.explain(rule, _CHANGING)


# With any of these, a layer may be frozen or tolerated, or be called without its name.
_MAY_BE_HANDLED = ("requires_grad=", "requires_grad_", "children", "named_children", "_modules", "get_submodule")


@rule.on_source(Called("DistributedDataParallel"))
def _wrapped(walk: Walk, call: SourceCall) -> None:
    tolerates = any(
        call.kwargs.get(name, Const(False)) != Const(False) for name in ("find_unused_parameters", "static_graph")
    )
    if tolerates or call.is_open or not call.path.startswith("torch.") or walk.uses(*_MAY_BE_HANDLED):
        return
    registered = modules.with_submodules(call.argument(0, "module"))
    held = [value for module in registered for value in (*module.attributes.values(), *containers.members(module))]
    for module in (module for module in registered if module.cls and module.path == "torch.nn.Module"):
        for name, layer in module.attributes.items():
            is_layer = is_a(layer, InstanceKind.MODULE) and layer[Fact.HAS_WEIGHTS] and not layer.path.endswith("Loss")
            if is_layer and sum(value is layer for value in held) == 1 and _is_never_read(walk, module, name, layer):
                message = f"`{name}` is never used, so DistributedDataParallel waits for its gradients in vain"
                lines = (layer.at, "made here"), (call.at, "wrapped here")
                rule.report(walk, message, *lines, provided=lambda: walk.notes(_Training).is_in_loop)


def _is_never_read(walk: Walk, module: Any, name: str, layer: Instance) -> bool:
    is_in_own_class = layer.at.source is module.cls.scope.source and syntax.spans(module.cls.node, layer.at.node.lineno)
    by_name = any(getattr(node, "id", "") == "getattr" for node in ast.walk(module.cls.node))
    return bool(is_in_own_class and not by_name and not walk.uses(name))


class _Training:
    is_in_loop = False  # The error comes in the second iteration.


@rule.on_source(Called("backward"))
def _backward(walk: Walk, call: SourceCall) -> None:
    if walk.context.loops:
        walk.notes(_Training).is_in_loop = True
