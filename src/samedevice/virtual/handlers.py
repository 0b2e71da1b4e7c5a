"""The table of functions that need more than the general rule, and the mode's place on torch's stack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from samedevice.virtual.compat import C

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Function, Args, Kwargs], Any]

HANDLERS: dict[Function, Handler] = {}


def handle(handler: Handler, *functions: Function) -> None:
    """Handlers run with the mode off."""
    HANDLERS.update(dict.fromkeys(functions, handler))


def as_is(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


class GpuModeBase(TorchFunctionMode):
    """Lets the parts find the one mode without importing it."""

    instance: GpuModeBase


def with_mode(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call a function that must see the GPUs, from wherever the mode may be off."""
    mode = GpuModeBase.instance
    if C._len_torch_function_stack() and C._get_function_stack_at(0) is mode:
        return function(*args, **kwargs)
    C._push_on_torch_function_stack(mode)
    try:
        return function(*args, **kwargs)
    finally:
        C._pop_torch_function_stack()


def enter_mode() -> None:
    """Put the mode at the bottom of this thread's stack, so that every other mode sees the GPUs."""
    others = leave_mode()
    for mode in [GpuModeBase.instance, *others]:
        C._push_on_torch_function_stack(mode)


def leave_mode() -> list[TorchFunctionMode]:
    """Empty this thread's stack, and return the other modes that were on it, lowest first."""
    stack = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
    return [mode for mode in reversed(stack) if mode is not GpuModeBase.instance]
