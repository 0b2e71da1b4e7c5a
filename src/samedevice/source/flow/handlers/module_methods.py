"""Handles the methods that a module inherits from torch or another library."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from samedevice.source.flow import containers, devices, modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, Placed, WrapperStyle
from samedevice.source.flow.handlers import forward, layers, tensors, wrappers
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.project import Gap
from samedevice.source.flow.values import (
    Const,
    Instance,
    Items,
    Provenance,
    Ref,
    Repeated,
    StateDict,
    Tensor,
    constant,
)

_LEAVE_IN_PLACE = frozenset(
    {"load_state_dict", "zero_grad", "modules", "named_modules", "buffers", "named_buffers", "flatten_parameters"}
    | {"num_parameters", "reset_parameters", "no_sync", "log", "log_dict", "save_hyperparameters", "reset", "compute"}
    | {"save_pretrained", "init_weights", "post_init", "resize_token_embeddings", "gradient_checkpointing_enable"}
)
_HALF = (Ref("torch.float16"), Ref("torch.half"))


def call(walk: Walk, module: Instance, call: SourceCall) -> Any:
    walk.library_calls += 1
    name = call.name
    if name in ("to", "cuda", "cpu", "half", "float", "double", "bfloat16"):
        names_device, device = tensors.target_of(walk, call) if name in ("to", "cuda", "cpu") else (False, None)
        if names_device:
            modules.move(walk, module, device)
            if device:
                devices.note_use(walk, call.at, device)
            else:
                walk.lose_sight(Gap.DEVICE, call.at)
        if name != "cuda" and (name != "to" or len(call.args) + len(call.kwargs) > names_device):
            is_half = name == "half" or any(argument in _HALF for argument in (*call.args, *call.kwargs.values()))
            for submodule in modules.with_submodules(module):
                walk.note(submodule, {Fact.HALF_AT: call.at if is_half else None})
        return module
    if name in ("train", "eval"):
        training = constant(call.argument(0, "mode", Const(True))) if name == "train" else False
        for submodule in modules.with_submodules(module):
            walk.lasting_changes += training is False and submodule[Fact.RECURRENT_AT] is not None
            walk.note(submodule, {Fact.TRAINING: training, Fact.MODE_SET_AT: call.at})
        return module
    if name in ("parameters", "named_parameters"):
        return Instance(InstanceKind.PARAMETERS, call.at, name, attributes={Fact.MODEL: module})
    if name == "state_dict":
        return StateDict(module, call.at)
    if name in ("register_buffer", "register_parameter"):
        key, value = constant(call.argument(0, "name")), call.argument(1, "tensor")
        if isinstance(key, str) and value != Const(None):
            held = value if type(value) is Tensor else Tensor(None)
            walk.write(
                module.attributes, key, replace(held, is_parameter=True, origin=Provenance(Placed.WEIGHT, call.at))
            )
    elif name in ("append", "add_module", "register_module", "insert", "extend") and call.args:
        layers.add(walk, module, call.args[0] if name == "extend" else Repeated(call.args[-1]))
    elif name in ("values", "items") and module[Fact.LAYERS]:
        layer = containers.typical(walk, containers.members(module))
        return Repeated(layer if name == "values" else Items((None, layer)))
    elif name in ("generate", "forward", "update", "encode", "decode") and module[Fact.HAS_WEIGHTS]:
        return forward.call(walk, module, call)
    elif name == "children" and module[Fact.LAYERS] and not module.cls:
        return Repeated(containers.typical(walk, containers.members(module)))
    elif name == "children" and module[Fact.HAS_WEIGHTS] and not module.cls:
        return Repeated(modules.part_of(walk, module))
    elif module.path.startswith(modules.VISION_LIBRARIES) and type(call.argument(0, "")) is Tensor:
        return forward.call(walk, module, call)  # It is one of the model's layers.
    elif name == "forward" and module.kind == InstanceKind.WRAPPER:
        return wrappers.call(walk, module, call)
    elif name in ("apply", "requires_grad_"):
        return module
    elif module[Fact.WRAPPER_STYLE] in (WrapperStyle.DATA_PARALLEL, WrapperStyle.DDP):
        modules.escape(walk, *call.args)
    elif name not in _LEAVE_IN_PLACE and not name.startswith("register_"):
        modules.escape(walk, module, *call.args)
    return None


def of_base_class(walk: Walk, module: Instance, call: SourceCall) -> Any:
    """Handles a call through super() that reaches a library's class."""
    if call.name == "forward":
        return forward.call(walk, module, call)
    if call.name == "__init__" and module.path.startswith("torch.nn."):
        return layers.initialize(walk, module, module.path.rpartition(".")[2], call)
    return modules.escape(walk, *call.args, *call.kwargs.values())
