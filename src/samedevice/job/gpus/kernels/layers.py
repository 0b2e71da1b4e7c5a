"""Installs the registry's Python kernels in PyTorch's dispatcher, where they also catch the ops of composite ops.

They borrow the autocast keys of two other backends, which sit above autograd, and are on only during a GPU call. A
kernel is called as `kernel(op, proceed, *args, **kwargs)`, where `proceed` runs the op without that kernel.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from samedevice.job.containers import map_leaves
from samedevice.job.gpus import ops
from samedevice.job.gpus.compat import C, kernel_library, overloads
from samedevice.job.gpus.dispatch.handlers import Function
from samedevice.job.gpus.ops import Aspect
from samedevice.job.gpus.tensors.labels import Label
from samedevice.job.state import job

_include, _exclude = C._dispatch_tls_set_dispatch_key_included, C._dispatch_tls_set_dispatch_key_excluded


class _Running(threading.local):
    label: Label  # the label of the GPU call that is running


running = _Running()


class Layer:
    def __init__(self, key: str, aspect: Aspect) -> None:
        self._name, self.key, self._aspect = key, getattr(C.DispatchKey, key), aspect

    def switch(self, on: bool) -> None:
        _include(self.key, on)
        _exclude(self.key, not on)

    def paused(self) -> Any:
        """Return a context manager inside which this layer is off."""
        return C._ExcludeDispatchKeyGuard(C.DispatchKeySet(self.key))

    def install(self) -> None:
        kernels: dict[Any, list[Function]] = {}
        for rule in ops.rules(self._aspect):
            for op in filter(rule.where, overloads(rule.name)):
                kernels.setdefault(op, []).append(rule.function)
        aten, everything = kernel_library("aten"), kernel_library("_")
        everything.fallback(torch.library.fallthrough_kernel, self._name)
        for op, its_kernels in kernels.items():
            aten.impl(op, functools.partial(self._enter, op, its_kernels[::-1]), self._name, with_keyset=True)

    def _enter(self, op: Any, innermost_first: list[Function], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        proceed: Function = functools.partial(op._handle.redispatch_boxed, keys.remove(self.key))
        for kernel in innermost_first:
            proceed = functools.partial(kernel, op, proceed)
        return proceed(*args, **kwargs)


AUTOCAST = Layer("AutocastHPU", Aspect.AUTOCAST)  # it dispatches before KERNELS
KERNELS = Layer("AutocastIPU", Aspect.KERNEL)


class _Installation:
    def __init__(self) -> None:
        self.lock, self.is_done = threading.Lock(), False


def ensure_installed() -> None:
    """Install the kernels at their first use, since a job that never reaches a GPU should not pay for them."""
    installation = job.lasting[_Installation]
    if not installation.is_done:
        with installation.lock:  # DataParallel's replicas get here together
            if not installation.is_done:
                AUTOCAST.install()
                KERNELS.install()
                installation.is_done = True


def is_functional(op: Any) -> bool:
    return not op._schema.is_mutable


def argument(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the value of an op's argument, whether it was passed by position, by keyword or not at all."""
    position, default = _declared(op).get(name, (len(args), None))
    return args[position] if position < len(args) else kwargs.get(name, default)


@functools.cache
def _declared(op: Any) -> dict[str, tuple[int, Any]]:
    return {entry.name: (position, entry.default_value) for position, entry in enumerate(op._schema.arguments)}


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)
