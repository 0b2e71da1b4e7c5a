"""Lets Python see each op just above its kernel, where the tensors that C++ makes for itself appear too.

A TorchDispatchMode would see them as well, but PyTorch picks other formulas while one is on, and those allocate
differently. So this borrows a dispatch key that lies beneath tensor subclasses and modes. Views never stop at it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from samedevice.job.gpus.compat import C, has_kernel, kernel_library, modes_off
from samedevice.job.gpus.dispatch.handlers import Args, Kwargs
from samedevice.job.gpus.kernels.layers import AUTOCAST, KERNELS
from samedevice.job.state import job

Runner = Callable[[Any, Args, Kwargs], Any]  # it gets an op with its arguments, and runs with this layer paused

# A factory picks its backend before it would reach the first key, so it is caught at the second.
_OPS, _FACTORIES = "CustomRNGKeyId", "DeferredInit"
_KEYS = [C._parse_dispatch_key(name) for name in (_OPS, _FACTORIES)]
_PAUSED = functools.reduce(lambda keys, key: keys.add(key), _KEYS, C.DispatchKeySet(AUTOCAST.key).add(KERNELS.key))
_WITH_KERNEL = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_LEFT_ALONE = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler", "prim", "prims", "inductor", "quantized")
_META, _PYTHON = C.DispatchKey.Meta, C.DispatchKey.Python


class _Layer:
    def __init__(self) -> None:
        self.run: Runner | None = None
        self.seen: set[str] = set()
        self.libraries: dict[str, Any] = {}

    def library(self, namespace: str) -> Any:
        if namespace not in self.libraries:
            self.libraries[namespace] = kernel_library(namespace)
        return self.libraries[namespace]


def paused() -> Any:
    """Return a context manager inside which ops go straight to the host's kernels."""
    return C._ExcludeDispatchKeyGuard(_PAUSED)


def switch(on: bool) -> None:
    """Turn the layer on or off for this thread, if it is installed."""
    if job.lasting[_Layer].run or not on:
        for key in _KEYS:
            C._dispatch_tls_set_dispatch_key_included(key, on)


def _enter(run: Runner, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with paused(), modes_off():
        return op(*args, **kwargs) if keys.has(_META) else run(op, args, kwargs)


def _enter_factory(run: Runner, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if keys.has(_PYTHON):  # a dispatch mode goes first, and calls the op again
        return op._handle.redispatch_boxed(keys.remove(_KEYS[1]), *args, **kwargs)
    return _enter(run, op, keys, *args, **kwargs)


def _is_wanted(op: Any) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":  # without a formula for its shapes, the ops inside it say more
        return has_kernel(op, "Meta") and not op.is_view
    only_reads_shape = name.endswith("_like") or name.startswith(("new_", "_new_zeros"))  # it calls a factory
    is_view = op.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    return not (only_reads_shape or is_view or (torch.Tag.inplace_view in op.tags and not name.startswith("resize")))


def cover_new_ops() -> None:
    """Cover the ops that libraries have defined since the last call."""
    layer = job.lasting[_Layer]
    if layer.run is None:
        return
    for name in set(C._dispatch_get_all_op_names()) - layer.seen:
        layer.seen.add(name)
        namespace, _, rest = name.partition("::")
        has = functools.partial(C._dispatch_has_kernel_for_dispatch_key, name)
        is_cuda_only = has("Meta") and not has("CompositeImplicitAutograd")
        if namespace not in _LEFT_ALONE and (is_cuda_only or any(map(has, _WITH_KERNEL))):
            packet, _, overload = rest.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            if _is_wanted(op) and not has(_OPS):
                layer.library(namespace).m.impl(name, _KEYS[0], functools.partial(_enter, layer.run, op), True)


def install(run: Runner) -> None:
    layer = job.lasting[_Layer]
    layer.run = run
    for key in (_OPS, _FACTORIES):
        layer.library("_").fallback(torch.library.fallthrough_kernel, key)
    cover_new_ops()
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        layer.library("aten").impl(op, functools.partial(_enter_factory, run, op), _FACTORIES, with_keyset=True)
    switch(True)
    job.on_close(lambda: switch(False))
