"""Handles tensor operations: the device and dimensions of a result, and operands on different devices."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

from samedevice.source.flow import devices, modules
from samedevice.source.flow.events import KEYWORD_ONLY, Clash, SourceCall, WalkEvent
from samedevice.source.flow.facts import Placed
from samedevice.source.flow.handlers import operations
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    CPU,
    GPU,
    Const,
    Device,
    Items,
    NumpyArray,
    Provenance,
    PythonNumber,
    Ref,
    Repeated,
    Tensor,
    constant,
    on_cpu,
    on_gpu,
    parts,
)
from samedevice.source.parsing import At

Operands = list[tuple[Any, At | None]]  # Each value, with the expression that was written for it.


def target_of(walk: Walk, call: SourceCall) -> tuple[bool, Device | None]:
    """Returns whether a call such as .to() or .cuda() names a device at all, and that device if it is known."""
    if call.name == "cpu":
        return True, CPU
    named = call.argument(0, "device" if call.name in ("to", "cuda") else "dtype", Const(None))
    if call.name == "cuda":
        return True, devices.here(walk, devices.BARE if named == Const(None) else devices.named_by(named) or GPU)
    if type(named) is Ref and named.path.startswith("torch."):
        is_type = named.path.endswith("Tensor")  # Unlike a dtype, a type such as torch.FloatTensor has a device.
        return is_type, devices.here(walk, devices.BARE if ".cuda." in named.path else CPU) if is_type else None
    return named != Const(None), devices.here(walk, devices.named_by(named))


def clashes(walk: Walk, stray: Tensor, other: Device | None, is_presumed: bool = False) -> bool:
    """What is only presumed counts against nothing but a tensor that the module itself has made."""
    if stray.presumed or not devices.are_different(walk, other, stray.device):
        return False
    how = stray.origin and stray.origin.how
    if walk.context.in_lone_model and how is Placed.MOVED and on_cpu(stray):
        return False
    return not is_presumed or how in (Placed.CREATED, Placed.PLAIN_ATTRIBUTE, Placed.UNREGISTERED) or on_gpu(stray)


class _Reported(set[object]):
    """The origins of the tensors that have drawn a finding."""


def tell_clash(walk: Walk, clash: Clash) -> None:
    """A tensor that was made on the wrong device is reported at its first use only."""
    origin, alarms = clash.stray.origin, len(walk.project.alarms)
    if origin not in walk.notes(_Reported):
        walk.tell(WalkEvent.DEVICES_CLASHED, clash)
    if origin and origin.how is Placed.CREATED and len(walk.project.alarms) > alarms:
        walk.notes(_Reported).add(origin)


def _rank_as_lead(pair: tuple[Tensor, Any]) -> tuple[bool, ...]:
    device = pair[0].device or CPU
    return device.of_replica or device.of_rank, device.gpu, not device.bare, not pair[0].presumed


def combine(walk: Walk, at: At, operands: Operands, strict: bool = False) -> Tensor | None:
    """Returns the result of an operation on several tensors, and tells the listeners if their devices clash."""
    found = [(leaf, written if leaf is value else None) for value, written in operands for leaf in parts(value)]
    known = [(leaf, written) for leaf, written in found if type(leaf) is Tensor]
    if not known:
        return None
    lead, lead_written = max(known, key=_rank_as_lead)
    for tensor, written in known:
        must_agree = (strict and not tensor.scalar) or tensor.dims or on_gpu(tensor)
        if must_agree and clashes(walk, tensor, lead.device, lead.presumed):
            tell_clash(walk, Clash(at, tensor, written, lead, lead_written))
            return Tensor(None)
        if must_agree and devices.are_different(walk, tensor.device, lead.device):
            return Tensor(None)  # Something that was presumed is wrong.
    plain = all(type(leaf) in (Tensor, Const, PythonNumber, Ref) for leaf, _ in found)
    if not on_gpu(lead):
        lead = next((tensor for tensor, _ in known if on_cpu(tensor) and tensor.dims), lead)
    # An unknown operand may be a GPU tensor, which a CPU scalar would join.
    is_sure = on_gpu(lead) or (plain and all(on_cpu(tensor) for tensor, _ in known))
    stays = on_cpu(lead) and lead.dims and not any(type(leaf) is Tensor and not leaf.device for leaf, _ in found)
    vector = next((tensor for tensor, _ in known if tensor.per_gpu), None)
    is_gathered = lead.origin and lead.origin.how is Placed.GATHERED
    has_own_part = not plain or any(tensor.origin != lead.origin for tensor, _ in known)
    return Tensor(
        lead.device if is_sure or stays else None,
        max(tensor.dims for tensor, _ in known),
        None if is_gathered and has_own_part else lead.origin,
        scalar=plain and all(tensor.scalar for tensor, _ in known),
        presumed=lead.presumed,
        loader=lead.loader,
        gathered=vector.gathered if vector else None,
        per_gpu=bool(vector),
        may_be_single=bool(vector and vector.may_be_single),
    )


def _field(walk: Walk, batch: Tensor, node: Any, key: Any) -> Tensor:
    """Indexes what may be a collection of tensors, or a single one."""
    batch, is_named = modules.fields_of(walk, batch), isinstance(constant(key), str)
    if isinstance(node, ast.Slice) or not batch.gathered:
        return replace(batch, per_gpu=False, dims=batch.dims if is_named or isinstance(node, ast.Slice) else 0)
    # Whatever DataParallel gathers has a value from each GPU. The index may also choose a row of one tensor.
    return replace(batch, holds_tensors=False, per_gpu=is_named or key == Const(0), dims=0)


def index(walk: Walk, tensor: Tensor, node: ast.Subscript, key: Any) -> Tensor | None:
    for leaf in parts(key):
        if (
            on_cpu(tensor)
            and on_gpu(leaf)
            and not leaf.scalar
            and (leaf.dims or isinstance(node.slice, ast.Compare))
            and not (leaf.presumed or tensor.holds_tensors)
        ):
            written = walk.at(node.slice) if leaf is key else None
            tell_clash(walk, Clash(walk.at(node), tensor, walk.at(node.value), leaf, written))
            return None
    is_tuple = isinstance(node.slice, ast.Tuple)
    if tensor.holds_tensors and not is_tuple:
        return _field(walk, tensor, node.slice, key)
    if tensor.presumed and not (is_tuple or isinstance(node.slice, ast.Slice)):
        return None
    items: list[Any] = getattr(node.slice, "elts", [node.slice]) if is_tuple else [node.slice]
    constants = [item.value for item in items if isinstance(item, ast.Constant)]
    added, slices = constants.count(None), sum(isinstance(item, ast.Slice) for item in items)
    dims = max(tensor.dims - (len(items) - added - slices - constants.count(...)), slices, 0) + added
    picked = max((leaf.dims for leaf in parts(key) if type(leaf) is Tensor), default=0)
    return _derived(tensor, max(dims, min(picked, 1)))


def _derived(tensor: Tensor, dims: int, scalar: bool = False) -> Tensor:
    return Tensor(tensor.device, dims, tensor.origin, scalar, presumed=tensor.presumed, loader=tensor.loader)


def moved(walk: Walk, tensor: Tensor | None, call: SourceCall) -> Tensor | None:
    """Returns the result of .to(), .cuda(), .cpu(), .type() or .type_as()."""
    walk.library_calls += 1
    names_device, device = target_of(walk, call)
    if not names_device:
        return tensor
    if device:
        devices.note_use(walk, call.at, device)
    elif tensor is None:
        return None
    tensor, like = tensor or Tensor(None), call.argument(0, "other")
    is_copy = tensor.learns and on_cpu(tensor) and device and device.gpu
    return replace(
        tensor,
        device=device,
        origin=Provenance(Placed.OFFLOADED if device and device.offloaded else Placed.MOVED, call.at),
        is_parameter=False,
        presumed=type(like) is Tensor and like.presumed,
        learns=False,
        copied_at=call.at if is_copy else None,
    )


def positional(call: SourceCall) -> Operands:
    return [(value, call.written(position)) for position, value in enumerate(call.args)]


def _operands(call: SourceCall) -> Operands:
    named = [(value, call.written(KEYWORD_ONLY, key)) for key, value in call.kwargs.items() if key != "out"]
    return positional(call) + named


def operate(walk: Walk, call: SourceCall) -> Tensor | None:
    """Handles a function or a method that `operations.py` lists."""
    name, operands = call.name, _operands(call)
    if not call.path:
        operands.insert(0, (call.receiver, call.owner))
    first = operands[0][0] if operands else None
    if name in operations.BROADCAST or (
        name in ("max", "min") and len(operands) == 2 and type(operands[1][0]) is Tensor
    ):
        return combine(walk, call.at, operands)
    if name in operations.LOSSES:
        result = combine(walk, call.at, operands, strict=True) or Tensor(None)
        reduction = constant(call.argument(KEYWORD_ONLY, "reduction", Const("mean")))
        return _derived(result, 0, scalar=reduction in ("mean", "sum", "batchmean") and "reduce" not in call.kwargs)
    if name in operations.STRICT or name in operations.STRICT_OF_ANY_SHAPE:
        tensors = [pair for pair in operands if type(pair[0]) not in (Const, PythonNumber)]
        joined = combine(walk, call.at, tensors, strict=True)
        return joined and _derived(joined, int(name in operations.STRICT or name.startswith("scatter")))
    if name in operations.ALIKE and "device" in call.kwargs:
        return Tensor(devices.here(walk, devices.named_by(call.kwargs["device"])), 0, Provenance(Placed.MOVED, call.at))
    if name == "meshgrid":
        grid = combine(walk, call.at, operands)
        return grid and _derived(grid, 2)
    if type(first) is not Tensor or "out" in call.kwargs:
        return None
    if name in operations.SAME_SHAPE:
        learns = name == "requires_grad_" and len(operands) == 1
        rows = None if name.startswith(("t", "permute", "movedim")) else first.rows
        return replace(first, is_parameter=False, holds_tensors=False, rows=rows, learns=learns, copied_at=None)
    if name in operations.REDUCE:
        whole = len(operands) == 1
        return _derived(first, 0 if whole else max(first.dims - 1, int("keepdim" in call.kwargs)), scalar=whole)
    if name in operations.RESHAPE:
        is_one_row = name.startswith("unsqueeze") and operands[-1][0] == Const(0)
        return replace(_derived(first, int(call.args != [Items(())])), rows=1 if is_one_row else None)
    return _derived(first, first.dims if name.endswith("_like") else 0)


def shape(tensor: Tensor, at: At) -> Items | Repeated:
    return Items(()) if tensor.scalar else Repeated(PythonNumber(at))


def method(walk: Walk, tensor: Tensor, call: SourceCall) -> Any:
    name = call.name
    if name in ("to", "cuda", "cpu", "type_as") or (name == "type" and call.args):
        return moved(walk, tensor, call)
    if name == "item":
        walk.tell(WalkEvent.USED_AS_NUMBER, call.owner, tensor)
        return PythonNumber(call.at)
    if name in ("size", "dim", "numel"):
        return shape(tensor, call.at) if name == "size" and not (call.args or call.kwargs) else PythonNumber(call.at)
    if name == "numpy":
        return NumpyArray()
    if name in (
        "eval",
        "train",
        "apply",
        "pin_memory",
    ):  # The walk takes the result of `unknown.to(device)` for a tensor.
        return tensor
    if name in operations.ALL:
        return operate(walk, call)
    if name not in ("keys", "items", "values", "get", "tolist", "backward"):
        modules.escape(walk, tensor, *call.args, *call.kwargs.values())
    return None
