"""Accelerate: what prepare() leaves on the CPU or keeps alive, its device maps, its state, and its accumulation."""

from __future__ import annotations

import gc
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

from samedevice.events.shortcuts import Shortened
from samedevice.events.sites import Site
from samedevice.events.terms import Step
from samedevice.job import activity, printing, signals
from samedevice.job.frames import user_site
from samedevice.job.hooks import after, listen
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.patching import supply
from samedevice.job.quick import plan
from samedevice.job.state import job

_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")
_MANY_MODELS = 3


class _PreparedModels(Counter[Site | None]):
    """How many models each line has prepared."""


def _is_dropped(models: list[Any], index: int) -> bool:
    """Whether only Accelerate's list, and the model itself, refer to a model."""
    holders = gc.get_referrers(models[index])
    return all(holder is models or isinstance(holder, types.MethodType | types.FrameType) for holder in holders)


def _on_prepare_model(accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    from samedevice.events.evidence import ModelsKept

    site, models, prepared = user_site(), accelerator._models, job.program[_PreparedModels]
    prepared[site] += 1
    if prepared[site] >= _MANY_MODELS and len(models) >= 2 and activity.is_due(prepared[site]):
        gc.collect()
        if _is_dropped(models, -2):  # the last one may still be in the loop's variable
            size = sum(weight.nbytes for weight in models[-2].parameters())
            job.emit(ModelsKept(site, prepared[site], size * prepared[site]))


def _watch_accelerator(module: Any) -> None:
    from samedevice.job.observers import library_facts

    library_facts.watch(module.Accelerator, "__init__", Step.ACCELERATOR)
    listen(module.Accelerator, "prepare_model")(_on_prepare_model)
    after(module.Accelerator, "prepare")(lambda result, /, *args, **kwargs: signals.PREPARED.send(result))


def _watch_device_maps(big_modeling: Any) -> None:
    """The program may have imported the public functions by name already, so this watches those that they call."""
    from samedevice.job.observers import device_maps

    listen(big_modeling, "check_device_map")(device_maps.on_applied)
    after(sys.modules["accelerate.utils.modeling"], "clean_device_map")(device_maps.on_inferred)


def _watch() -> None:
    after_import("accelerate.big_modeling", _watch_device_maps)
    after_import("accelerate.accelerator", _watch_accelerator)
    printing.watch_logger("accelerate.accelerator", "Accelerator", "log", "values")


def _shorten_accumulation(state: Any) -> None:
    stock = state.GradientState.num_steps

    def num_steps(gradient_state: Any) -> int:
        steps: int = stock.fget(gradient_state)
        if steps > plan.INTERVAL:
            what = f"gradients were accumulated over {plan.INTERVAL} batches, not {steps}"
            plan.taken(Shortened.SETTING, None, what)
        return min(steps, plan.INTERVAL)

    supply(state.GradientState, num_steps=property(num_steps))


def _keep_one_process(gpus: int) -> None:
    def change(settled: tuple[Any, ...], *args: Any) -> None:
        settled[0].num_processes, settled[0].multi_gpu = 1, False
        if job.cluster_node is not None:
            settled[0].num_machines = 1

    after_import("accelerate.commands.launch", lambda launch: after(launch, "_validate_launch_command")(change))


def _set_aside() -> Callable[[], None]:
    """Accelerate chooses its device once for the whole process."""
    module = sys.modules.get("accelerate.state")
    states = [getattr(module, name)._shared_state for name in _SINGLETONS] if module else []
    before = [dict(state) for state in states]
    for state in states:
        state.clear()

    def bring_back() -> None:
        for state, content in zip(states, before, strict=True):
            state.update(content)

    return bring_back


LIBRARY = Library(
    watch=_watch,
    shorten=lambda: after_import("accelerate.state", _shorten_accumulation),
    keep_one_process=_keep_one_process,
    is_framework=True,
    thin_modules=("accelerate.",),
    set_aside=_set_aside,
)
