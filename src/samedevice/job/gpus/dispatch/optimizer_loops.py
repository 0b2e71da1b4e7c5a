"""Quick paths for the optimizers' loops over their parameters, in which each look at a tensor would reach the mode."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Parameter

from samedevice.job import signals
from samedevice.job.gpus.compat import modes_off
from samedevice.job.gpus.dispatch.handlers import Function
from samedevice.job.gpus.dispatch.mode import without_mode
from samedevice.job.gpus.tensors.autograd import labelled_gradient
from samedevice.job.hooks import around


def _zero_grad(original: Function, optimizer: Any, set_to_none: bool = True) -> Any:
    """Dropping a gradient involves no device."""
    return without_mode(original, optimizer, True) if set_to_none else original(optimizer, set_to_none)


def _has_its_state(optimizer: Any, parameter: Any) -> bool:
    return type(parameter) is Parameter and (labelled_gradient(parameter) is None or optimizer.state.get(parameter))


def _init_group(original: Function, optimizer: Any, group: dict[str, Any], *lists: Any, **named: Any) -> Any:
    """Once the state exists and the gradients have their labels, this only puts tensors into lists."""
    if named or signals.TORCH_CALLED.listeners:
        return original(optimizer, group, *lists, **named)
    with modes_off():
        is_ready = all(_has_its_state(optimizer, parameter) for parameter in group["params"])
    return without_mode(original, optimizer, group, *lists) if is_ready else original(optimizer, group, *lists)


def install() -> None:
    around(torch.optim.Optimizer, "zero_grad")(_zero_grad)
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        if "_init_group" in vars(kind):  # from torch 2.7 on, AdamW inherits it
            around(kind, "_init_group")(_init_group)
