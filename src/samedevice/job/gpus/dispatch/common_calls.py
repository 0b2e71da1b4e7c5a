"""Quick paths for the calls that make up most of a training step. Anything unusual goes on to `general.run_op`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, float32
from torch.nn import Parameter, functional

from samedevice.job.gpus.compat import C, cuda, unwrapped
from samedevice.job.gpus.dispatch import gpu_call
from samedevice.job.gpus.dispatch.general import run_op
from samedevice.job.gpus.dispatch.handlers import Args, Function, Handler, Kwargs, handle
from samedevice.job.gpus.dispatch.python_functions import step_into
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.memory.allocator import Block
from samedevice.job.gpus.tensors import options
from samedevice.job.gpus.tensors.labels import NO_TENSORS, Label, label_new
from samedevice.job.state import job

_any_autocast, _deterministic = C._is_any_autocast_enabled, C._get_deterministic_algorithms
_ABOUT_DEVICES = options.SPECIAL | {"device"}
_VIEWS = "view transpose t permute unsqueeze squeeze expand detach"
# These are written in Python, but only pass their tensors on to one op.
_THIN_FUNCTIONS = (functional.layer_norm, functional.relu, functional.silu, functional.softmax, Tensor.split)
_ATTENTION_OPTIONS = frozenset({"attn_mask", "dropout_p", "is_causal", "scale"})
_PLAIN = Tensor, Parameter
_UNUSUAL = Label(HOST)


def _shared_label(values: Iterable[Any], label: Label | None = None) -> Label | None:
    """The label of these float32 tensors, if all are surely on one device. Anything else gives a label on the host."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            try:
                found = value.untyped_storage()._label
            except RuntimeError:  # it has no storage
                return _UNUSUAL
            if found is None or not found.sure or value.dtype is not float32:
                return _UNUSUAL
            if label is None:
                label = found
            elif found.gpu != label.gpu:
                return _UNUSUAL
        elif kind is tuple or kind is list:
            label = _shared_label(value, label)
        elif kind not in NO_TENSORS:
            return _UNUSUAL
    return label


def run_usual_op(func: Function, args: Args, kwargs: Kwargs, otherwise: Handler = run_op) -> Any:
    """Does what `run_op` does, for float32 tensors that are all known to be on one GPU, with fewer calls."""
    if job.exact_counter or _any_autocast() or _deterministic():
        return otherwise(func, args, kwargs)
    label = _shared_label(args)
    if kwargs:
        label = _shared_label(kwargs.values(), label) if _ABOUT_DEVICES.isdisjoint(kwargs) else None
    if label is None or label.gpu == HOST:
        return otherwise(func, args, kwargs)

    try:
        result = func(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if (translated := gpu_call.as_on_cuda(error, func, args, label)) is None:
            raise
    else:
        try:
            slot: Any = result.untyped_storage() if type(result) is Tensor else None
        except RuntimeError:
            slot = None
        if slot is None:
            if not (args and result is args[0]):  # a foreach op gives back its first list
                label_new(result, label)
        elif slot._label is None:
            slot._block, slot._label = Block(label.gpu, slot.nbytes()), label
        elif not slot._label.sure:
            label_new(result, label)
        return result
    raise translated


def _view(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A view shares the storage of its tensor, and so has its label already."""
    try:
        is_labelled = type(args[0]) in _PLAIN and args[0].untyped_storage()._label
    except RuntimeError:  # it has no storage
        is_labelled = False
    return func(*args, **kwargs) if is_labelled else run_op(func, args, kwargs)


def _attention(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """It needs CUDA's kernels only to draw its dropout, to count memory, or if the math kernel is switched off."""
    chance = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    if job.exact_counter or not C._get_math_sdp_enabled():
        return run_op(func, args, kwargs, cuda_kernels=True)
    if not chance:
        return run_usual_op(func, args, kwargs)
    is_self_attention = len(args) == 3 and kwargs.get("attn_mask") is None and _ATTENTION_OPTIONS.issuperset(kwargs)
    if is_self_attention and (label := _label_for_dropout(args, chance)) and all(map(_is_batch_of_heads, args)):
        scale, is_causal = kwargs.get("scale"), kwargs.get("is_causal", False)
        is_valid = type(is_causal) is bool and (scale is None or (type(scale) is float and scale > 0))
        if is_valid and args[0].shape == args[1].shape == args[2].shape:
            return _attend(label, *args, chance=chance, scale=scale, is_causal=is_causal)
    return run_op(func, args, kwargs, cuda_kernels=True)


def _is_batch_of_heads(value: Any) -> bool:
    return type(value) in _PLAIN and not value.is_nested and value.dim() == 4 and value.numel() > 0


def _attend(label: Label, *inputs: Tensor, chance: float, scale: float | None, is_causal: bool) -> Tensor:
    """The steps of ATen's math kernel."""
    query, key, value = inputs
    root = math.sqrt(scale or 1 / math.sqrt(query.size(-1)))
    scores = (query * root) @ (key.mT * root)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    result = _dropped(unwrapped._safe_softmax(scores, -1), chance, label) @ value
    label_new(result, label)
    return result


def _label_for_dropout(tensors: Args, chance: Any) -> Label | None:
    """The label of float32 tensors on one GPU, if nothing stands in the way of `_dropped`."""
    if type(chance) is not float or not 0 < chance < 1 or job.exact_counter or _any_autocast() or C._is_tracing():
        return None
    label = _shared_label(tensors)
    return label if label and label.gpu != HOST else None


def _dropped(signal: Tensor, chance: float, label: Label) -> Tensor:
    """The steps of ATen's dropout, with the GPU's generator. Reaching it through a Python kernel is much slower."""
    cuda._lazy_init()
    generator, kept = cuda.default_generators[label.gpu].next_draw(), 1 - chance
    result: Tensor = signal * unwrapped.empty_like(signal).bernoulli_(kept, generator=generator).div_(kept)
    return result


def _dropout(otherwise: Handler, func: Function, args: Args, kwargs: Kwargs) -> Any:
    signal, draws = args[0], kwargs.get("training") is True and not kwargs["inplace"]
    label = _label_for_dropout(args, kwargs["p"]) if draws else None
    if label and not signal.is_nested and signal.is_contiguous() and signal.numel():
        result = _dropped(signal, kwargs["p"], label)
        label_new(result, label)
        return result
    return otherwise(func, args, kwargs)


def _body_of(func: Any) -> Handler:
    return step_into(func) or run_op


def install() -> None:
    handle(_view, *(getattr(Tensor, name) for name in _VIEWS.split()))
    handle(functools.partial(_dropout, _body_of(functional.dropout)), functional.dropout)
    handle(_attention, functional.scaled_dot_product_attention)
    for func in _THIN_FUNCTIONS:
        handle(functools.partial(run_usual_op, otherwise=_body_of(func)), func)
