"""The one TorchFunctionMode, through which every call on a tensor passes."""

from __future__ import annotations

import threading
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from samedevice.events.sites import thread_start, user_site
from samedevice.patching import after_import, around
from samedevice.virtual import calls, factories, python_functions
from samedevice.virtual.compat import C
from samedevice.virtual.handlers import (
    HANDLERS,
    Args,
    Function,
    GpuModeBase,
    Handler,
    Kwargs,
    as_is,
    enter_mode,
    with_mode,
)

_listeners: list[Function] = []


class GpuMode(GpuModeBase):
    def __torch_function__(self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if kwargs is None:
            kwargs = {}
        for kind in types:
            # A subclass normally comes after the modes. It must see the GPUs, so it goes first and calls back.
            if kind is not Tensor and _overrides(kind):
                result = with_mode(kind.__torch_function__, func, types, args, kwargs)
                if result is not NotImplemented:
                    return result
        result = (HANDLERS.get(func) or _choose_handler(func))(func, args, kwargs)
        for listener in _listeners:
            listener(func, args, kwargs, result)
        return result


def listen(listener: Function) -> None:
    """From now on it gets each call's function, arguments, keywords and result."""
    if listener not in _listeners:
        _listeners.append(listener)


def _overrides(kind: Any) -> bool:
    return kind.__torch_function__ is not C._disabled_torch_function_impl and C._is_torch_function_enabled()


def _choose_handler(func: Function) -> Handler:
    handler: Handler | None = None
    if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
        handler = as_is  # collectives are checked where they reach the dispatcher
    elif isinstance(func, FunctionType):
        handler = python_functions.step_into(func)
    if handler is None:
        handler = factories.create if factories.is_factory(func) else calls.handler_for(func)
    HANDLERS[func] = handler
    return handler


def _enter_in_new_threads() -> None:
    """Modes are per thread."""

    @around(threading.Thread, "start")
    def start(original: Function, thread: Any) -> None:
        thread._samedevice_start = user_site()
        original(thread)

    @around(threading.Thread, "_bootstrap_inner")
    def bootstrap(original: Function, thread: Any) -> None:
        thread_start.site = vars(thread).pop("_samedevice_start", None)
        enter_mode()
        try:
            original(thread)
        finally:
            C._pop_torch_function_stack()  # C++ would otherwise free it after the interpreter has gone


def _enter_in_old_pools(futures_thread: Any) -> None:
    """A pool's threads may be older than torch."""

    @around(futures_thread._WorkItem, "run")
    def run(original: Function, *args: Any) -> None:
        with_mode(original, *args)


def _enter_in_importing_threads() -> None:
    """If another thread imported torch first, this one has no mode until it asks about CUDA."""

    @around(torch.cuda, "_is_compiled")
    def is_compiled(original: Function) -> Any:
        if threading.get_ident() in older:
            older.remove(threading.get_ident())
            enter_mode()
        return original()

    older = {thread.ident for thread in threading.enumerate() if thread is not threading.current_thread()}


def install() -> None:
    GpuModeBase.instance = GpuMode()
    enter_mode()
    _enter_in_new_threads()
    _enter_in_importing_threads()
    after_import("concurrent.futures.thread", _enter_in_old_pools)
