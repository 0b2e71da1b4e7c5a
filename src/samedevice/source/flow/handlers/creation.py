"""Handles the functions of torch that create tensors."""

from __future__ import annotations

from typing import Any

from samedevice.source.flow import devices
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Placed
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    CPU,
    Const,
    Device,
    Items,
    NumpyArray,
    Provenance,
    PythonNumber,
    Repeated,
    Tensor,
    constant,
)

# The position of the argument that gives the size.
_SIZED = {"zeros": 0, "ones": 0, "empty": 0, "rand": 0, "randn": 0, "full": 0, "randint": -1}
# The number of dimensions of the result.
_FACTORIES = {"arange": 1, "linspace": 1, "logspace": 1, "randperm": 1, "eye": 2, "hann_window": 1, "from_numpy": 1}
_FROM_DATA = ("tensor", "as_tensor")
_TYPES = tuple(f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Byte", "Bool"))
PATHS = frozenset(
    [
        *(f"torch.{name}" for name in (*_SIZED, *_FACTORIES, *_FROM_DATA, *_TYPES)),
        *(f"torch.cuda.{name}" for name in _TYPES),
    ]
)


def _size(call: SourceCall) -> Any:
    return call.kwargs.get("size", call.args[_SIZED.get(call.name, 0)] if call.args else None)


def _least_dims(call: SourceCall) -> int:
    """Returns the least number of dimensions that the created tensor can have."""
    given = _size(call)
    if call.name in _FACTORIES:
        return _FACTORIES[call.name]
    if call.name in _FROM_DATA:
        return int(type(given) in (Items, Repeated))
    if type(given) is Items:
        return len(given.values) if call.name in _SIZED else 1
    return 1 if call.name in ("full", "randint") else max(len(call.args), 1)


def _rows(call: SourceCall) -> int | None:
    size = _size(call) if call.name in _SIZED else None
    rows = constant(size.values[0] if type(size) is Items and size.values else size)
    return rows if type(rows) is int else None


def _device(walk: Walk, call: SourceCall) -> Device | None:
    if call.kwargs.keys() & {"device", "out", "**"}:
        if device := devices.here(walk, devices.named_by(call.kwargs.get("device"))):
            devices.note_use(walk, call.at, device)
        return device
    if call.path.startswith("torch.cuda."):
        devices.note_use(walk, call.at, devices.BARE)
        return devices.here(walk, devices.BARE)
    data = call.argument(0, "data")
    if call.name == "Tensor" and type(data) is Tensor:
        return data.device
    if call.name in _FROM_DATA and len(call.args) == 1:  # These keep the device of a tensor.
        is_plain = type(data) in (Const, Items, Repeated, PythonNumber, NumpyArray)
        return (
            data.device
            if type(data) is Tensor and not data.holds_tensors
            else devices.default(walk)
            if is_plain
            else None
        )
    return (
        CPU if call.name == "from_numpy" or (call.name in _TYPES and call.name != "Tensor") else devices.default(walk)
    )


def tensor(walk: Walk, call: SourceCall) -> Tensor:
    device = _device(walk, call)
    how = Placed.MOVED if device and (device.gpu or "device" in call.kwargs) else Placed.CREATED
    learns = call.kwargs.get("requires_grad") == Const(True)
    return Tensor(device, _least_dims(call), Provenance(how, call.at), learns=learns, rows=_rows(call))


def sparse(call: SourceCall) -> Tensor | None:
    """A sparse tensor lies where its values do."""
    values = call.argument(1, "values")
    if type(values) is not Tensor or call.kwargs.keys() & {"device", "**"}:
        return None
    return Tensor(values.device, 1, values.origin, presumed=values.presumed)
