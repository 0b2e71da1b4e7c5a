"""Passes a call of a method whose code the walk cannot see to the handler for its object."""

from __future__ import annotations

import contextlib
from typing import Any

from samedevice.source.flow import modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.handlers import (
    collection_methods,
    forward,
    lightning,
    module_methods,
    operations,
    options,
    tensors,
    texts,
    wrappers,
)
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Instance,
    Items,
    Moved,
    NumpyArray,
    PythonNumber,
    Rank,
    Repeated,
    Super,
    Tensor,
    constant,
    is_a,
)

# On an object that the walk does not know, these are taken to be a logger's or a file's.
_ONLY_READ = frozenset({"debug", "info", "warning", "error", "log", "write", "format", "add_graph", "add_scalar"})


def _fit(walk: Walk, trainer: Instance, call: SourceCall) -> None:
    """Handles Lightning's Trainer.fit() and its like, which move the module and its batches to the GPU."""
    module = call.argument(0, "model")
    if is_a(module, InstanceKind.MODULE) and trainer[Fact.USES_GPU] and module.cls:
        return lightning.run(walk, module, call)
    return modules.escape(walk, module)


def _of_text(walk: Walk, text: str, call: SourceCall) -> Any:
    if call.name in ("lower", "startswith", "endswith") and all(isinstance(constant(part), str) for part in call.args):
        with contextlib.suppress(TypeError):
            return Const(getattr(text, call.name)(*map(constant, call.args)))
    if call.name == "format":
        modules.escape(walk, *(value for value in call.args if type(value) is Rank))
        return texts.formatted(walk, text, call)
    return modules.escape(walk, *call.args, *call.kwargs.values())


def _of_unknown(walk: Walk, call: SourceCall) -> Any:
    name = call.name
    if name in _ONLY_READ:
        return modules.escape(walk, *(value for value in call.args if type(value) is Rank))
    if call.receiver is None and name in options.METHODS:
        return options.call(walk, call)
    if call.receiver is None and (name, len(call.args)) in operations.GIVE_A_NUMBER:
        return PythonNumber(call.at)
    walk.collection_changes += 1
    if call.receiver is None and name in ("to", "cuda", "type_as"):
        return tensors.moved(walk, None, call)
    if call.receiver is None:
        walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    return modules.escape(walk, *call.args, *call.kwargs.values())


def call(walk: Walk, call: SourceCall) -> Any:
    receiver, name = call.receiver, call.name
    if type(receiver) is Tensor:
        return tensors.method(walk, receiver, call)
    if modules.is_module(receiver):
        return module_methods.call(walk, receiver, call)
    if type(receiver) is Super and modules.is_module(receiver.receiver):
        return module_methods.of_base_class(walk, receiver.receiver, call)
    if is_a(receiver, InstanceKind.ACCELERATOR):
        return wrappers.of_accelerator(walk, receiver, call)
    if is_a(receiver, InstanceKind.TRAINER) and name in ("fit", "validate", "test", "predict"):
        return _fit(walk, receiver, call)
    if is_a(receiver, InstanceKind.GENERATOR) and name == "manual_seed":
        modules.escape(walk, *call.args)
        return receiver
    if is_a(receiver, InstanceKind.SCALER) and name == "scale":
        return call.argument(0, "outputs")
    if "return_tensors" in call.kwargs:
        return forward.tokenized(call)
    if type(receiver) in (Items, Repeated):
        return collection_methods.call(walk, receiver, call)
    if isinstance(text := constant(receiver), str):
        return _of_text(walk, text, call)
    if type(receiver) is NumpyArray:
        return receiver if name in ("astype", "reshape", "transpose", "copy", "flatten") else None
    if type(receiver) is Moved:
        return tensors.moved(walk, None, call) if name in ("to", "cuda", "cpu") else None
    return _of_unknown(walk, call)
