"""The autograd engine makes gradients in C++, so they get their labels wherever they come back to Python."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function, graph

from samedevice.events.refusals import DeviceMismatch, GradientOnWrongDevice
from samedevice.job.errors import refused
from samedevice.job.gpus import machine
from samedevice.job.gpus.compat import TensorClass, modes_off
from samedevice.job.gpus.dispatch.handlers import Args, Function, Kwargs, handle
from samedevice.job.gpus.dispatch.mode import with_mode
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.placement.gradients import misplaced_gradient
from samedevice.job.gpus.tensors import labels
from samedevice.job.gpus.tensors.labels import Label, arrive, attach, label_of, slot_of
from samedevice.job.gpus.wording import tensor_type
from samedevice.job.hooks import around
from samedevice.job.imports import after_import
from samedevice.job.patching import supply
from samedevice.job.state import job

_SAME_DEVICE = "Please ensure that the gradient and the tensor are on the same device"
Labels = Sequence[Label | None]


def _labels_of(values: Sequence[Any]) -> Labels:
    with modes_off():
        return [label_of(value) if isinstance(value, Tensor) else None for value in values]


def _deliver(gradients: Sequence[Any], places: Labels) -> tuple[Any, ...]:
    with modes_off():
        return tuple(
            arrive(gradient, label) if label and isinstance(gradient, Tensor) else gradient
            for gradient, label in zip(gradients, [*places, *[None] * len(gradients)], strict=False)
        )


def _conflict(expected: Label | None, tensor: Any) -> Label | None:
    """The tensor's label, if it is surely not on the expected device."""
    (found,) = _labels_of([tensor])
    return found if expected and found and expected.sure and found.sure and found.gpu != expected.gpu else None


def _validate(gradients: Sequence[Any], places: Labels, prefix: str = "") -> None:
    for index, (gradient, expected) in enumerate(zip(gradients, places, strict=False)):
        if expected and (found := _conflict(expected, gradient)) and gradient.dim():  # 0-dim ones are moved silently
            raise misplaced_gradient(prefix, index, expected, found, ("gradient", gradient))


def _on_device(label: Label | None, call: Function, *args: Any, **kwargs: Any) -> Any:
    """CUDA runs each node of the graph with its device current."""
    previous = job.machine.thread.gpu
    if label and label.gpu != HOST:
        job.machine.thread.gpu = label.gpu
    try:
        return with_mode(call, *args, **kwargs)
    finally:
        job.machine.thread.gpu = previous


def _get_grad(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return _labelled(args[0], func(*args))


def labelled_gradient(tensor: Tensor) -> Any:
    """Do what reading `.grad` does under the mode, for a caller that has the modes off."""
    return _labelled(tensor, tensor.grad)


def _labelled(tensor: Tensor, gradient: Tensor | None) -> Any:
    if gradient is None or (label := label_of(tensor)) is None:
        return gradient
    slot = slot_of(gradient)
    if slot._label is None:
        attach(slot, label)
    if slot._label is label or slot._settled:
        return gradient
    delivered = arrive(gradient, label)
    if delivered is not gradient:
        tensor.grad = delivered
    return delivered


def _set_grad(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, gradient = args
    own = None if gradient is None else label_of(tensor)
    if own and (found := _conflict(own, gradient)):
        if HOST in (own.gpu, found.gpu):
            what = f"with device type '{found.device.type}' to a tensor with device type '{own.device.type}'"
        else:
            what = f"located on device with index '{found.gpu}' to a tensor located on device with index '{own.gpu}'"
        message = f"attempting to assign a gradient {what}. " + _SAME_DEVICE
        raise refused(DeviceMismatch(), RuntimeError(message), ("tensor", tensor), ("gradient", gradient))
    return func(*args)


def _register_hook(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args[0], args[1] if len(args) > 1 else kwargs["hook"]
    owner = weakref.ref(tensor)
    first = label_of(tensor)

    @functools.wraps(hook)
    def labelled(gradient: Any) -> Any:
        if not job.machine.installed:  # the tensor has outlived the GPUs
            return hook(gradient)
        label = _labels_of([owner()])[0] or first  # a parameter may have moved since
        (gradient,) = _deliver([gradient], [label])
        result = _on_device(label, hook, gradient)
        if label and (found := _conflict(label, result)) and HOST in (label.gpu, found.gpu):
            was, got = (tensor_type(result.dtype, side.gpu != HOST) for side in (label, found))
            name = getattr(hook, "__name__", "<unknown>")
            message = f"hook '{name}' has changed the type of value (was {was} got {got})"
            raise refused(GradientOnWrongDevice(), RuntimeError(message), ("gradient", result))
        return result

    return func(tensor, labelled)


def _run_backward(original: Function, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    places = _labels_of(outputs)
    _validate(gradients, places)
    strays = [_conflict(label, gradient) and label for label, gradient in zip(places, gradients, strict=False)]
    if any(strays):
        gradients = _deliver(gradients, strays)
    root = next(filter(None, places), None)
    previous, labels.backward.guess = labels.backward.guess, root and Label(root.gpu, root.origin, sure=False)
    try:
        results = with_mode(original, outputs, gradients, *args, **kwargs)
        inputs = args[2] if len(args) > 2 else kwargs.get("inputs", ())
        return results and _deliver(results, [label or labels.backward.guess for label in _labels_of(inputs)])
    finally:
        labels.backward.guess = previous


def _watch_custom_functions() -> None:
    stock_apply = function.Function.__dict__["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        result = stock_apply.__get__(None, cls)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        with modes_off():
            nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
            node = next((node for node in nodes if getattr(node, "_forward_cls", None) is cls), None)
        if node is not None:
            vars(node).update(_input_labels=_labels_of(args), _output_labels=_labels_of(outputs))
        return result

    supply(function.Function, apply=classmethod(apply))

    @around(function.BackwardCFunction, "apply")
    def backward(original: Function, node: Any, *gradients: Any) -> Any:
        places = getattr(node, "_output_labels", ())
        result = _on_device(next(filter(None, places), None), original, node, *_deliver(gradients, places))
        returned = result if isinstance(result, tuple) else (result,)
        wanted = zip(getattr(node, "_input_labels", ()), node.needs_input_grad, strict=False)
        prefix = f"Function {type(node).__name__} returned an "
        _validate(returned, [label if needed else None for label, needed in wanted], prefix)
        return result


def _watch_saved_tensors() -> None:
    """A pack hook runs inside an op, where the mode is off and the op's results have no label yet."""

    @around(graph.saved_tensors_hooks, "__init__")
    def initialise(original: Function, hooks: Any, pack_hook: Function, unpack_hook: Function) -> None:
        def pack(tensor: Tensor) -> Any:
            if machine.has_started() and _labels_of([tensor])[0] is None:
                _deliver([tensor], [Label(machine.current(), sure=False)])
            return with_mode(pack_hook, tensor)

        # Checkpointing's hooks need no devices.
        stock = type(hooks).__module__ == "torch.utils.checkpoint"
        original(hooks, pack_hook if stock else pack, unpack_hook)


def _compare_recomputation_on_host(checkpoint: Any) -> None:
    """Checkpointing compares a tensor's device, read inside an op, with its twin's, read outside."""
    checks = checkpoint._allowed_determinism_checks_to_fns
    stock = checks["default"]

    def metadata(tensor: Tensor) -> Any:
        with modes_off():
            return stock(tensor)

    checks["default"] = metadata
    job.on_close(lambda: checks.update(default=stock))


def install() -> None:
    handle(_get_grad, TensorClass.grad.__get__, TensorClass._grad.__get__)
    handle(_set_grad, TensorClass.grad.__set__, TensorClass._grad.__set__)
    handle(_register_hook, Tensor.register_hook)
    around(torch.autograd, "_engine_run_backward")(_run_backward)
    _watch_custom_functions()
    _watch_saved_tensors()
    after_import("torch.utils.checkpoint", _compare_recomputation_on_host)
