"""Transformers: its settings, the numbers that Trainer logs, and the shortcuts through its loop."""

from __future__ import annotations

import importlib.util
import sys
import weakref
from typing import Any

from samedevice.events.shortcuts import Shortened
from samedevice.events.terms import Step
from samedevice.job import library, printing
from samedevice.job.frames import user_site
from samedevice.job.hooks import around, listen
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.quick import plan
from samedevice.job.state import job


class _FirstSteps(weakref.WeakKeyDictionary[Any, int]):
    """The step at which each flow callback began to train. It is not 0 in a resumed run."""


def _strategy(args: Any, name: str) -> Any:
    """Before 4.41, `eval_strategy` was called `evaluation_strategy`."""
    return getattr(args, f"{name}_strategy" if hasattr(args, f"{name}_strategy") else "evaluation_strategy")


def _shorten_training(module: Any) -> None:
    """The training arguments stay as they are, so that schedules and checkpoints are those of the real job."""

    @listen(module.DefaultFlowCallback, "on_train_begin")
    def begin(flow: Any, args: Any, state: Any, control: Any, **others: Any) -> None:
        job.lasting[_FirstSteps][flow] = state.global_step

    @around(module.DefaultFlowCallback, "on_step_end")
    def end_step(original: Any, flow: Any, args: Any, state: Any, control: Any, **others: Any) -> Any:
        original(flow, args, state, control, **others)
        steps = state.global_step - job.lasting[_FirstSteps].get(flow, 0)
        if steps >= plan.STEPS and not control.should_training_stop:
            control.should_training_stop = True
            plan.training_ended(steps)
        if steps in (plan.INTERVAL, plan.STEPS):
            for name, flag in (("logging", "should_log"), ("eval", "should_evaluate"), ("save", "should_save")):
                if _strategy(args, name) == "steps" and not getattr(control, flag):
                    setattr(control, flag, True)
                    interval = getattr(state if hasattr(state, f"{name}_steps") else args, f"{name}_steps")
                    what = f"{name}_steps came at step {plan.INTERVAL}, not every {interval}"
                    plan.taken(Shortened.SETTING, user_site(), what)
        return control


def _shorten_on_first_use(module: Any) -> None:
    """A release that these patches do not fit matters only to a job that makes a Trainer."""
    pending = [lambda: after_import("transformers.trainer_callback", _shorten_training)]

    def on_made(trainer: Any, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        while pending:
            pending.pop()()
        plan.clamp(args, "gradient_accumulation_steps", plan.INTERVAL)

    if hasattr(module, "Trainer"):
        listen(module.Trainer, "__init__")(on_made)


def _watch_arguments(module: Any) -> None:
    if "torch" in sys.modules:  # Transformers also works without it
        from samedevice.job.observers import library_facts

        library_facts.watch(module.TrainingArguments, "__post_init__", Step.TRAINING_ARGUMENTS)


def _hide_triton(import_utils: Any) -> None:
    """Libraries that ask this, such as TRL, have a path in plain PyTorch for machines without Triton."""

    def is_triton_available(original: Any, *args: Any, **kwargs: Any) -> bool:
        if original(*args, **kwargs):
            job.unchecked(
                "the Triton kernels of TRL and other libraries that ask Transformers: they took plain PyTorch"
            )
        return False

    if hasattr(import_utils, "is_triton_available"):
        around(import_utils, "is_triton_available")(is_triton_available)


def _supply_flash_attention(modeling: Any) -> None:
    """Transformers looks for flash-attn before it imports it, and remembers the answer."""
    utils = sys.modules["transformers.utils.import_utils"]

    def on_choice(model: Any, attn_implementation: str | None = None, *args: Any, **kwargs: Any) -> None:
        if str(attn_implementation).endswith("flash_attention_2") and not importlib.util.find_spec("flash_attn"):
            library.require("flash_attn")
            packages = getattr(utils, "PACKAGE_DISTRIBUTION_MAPPING", None) or utils._package_distribution_mapping()
            packages["flash_attn"] = ["flash-attn"]
            for name, function in vars(utils).items():
                if name.startswith("is_flash_attn") and hasattr(function, "cache_clear"):
                    function.cache_clear()

    if hasattr(modeling.PreTrainedModel, "_check_and_adjust_attn_implementation"):
        listen(modeling.PreTrainedModel, "_check_and_adjust_attn_implementation")(on_choice)


def _watch() -> None:
    after_import("transformers.modeling_utils", _supply_flash_attention)
    printing.watch_logger("transformers.trainer", "Trainer", "log", "logs")
    after_import("transformers.training_args", _watch_arguments)
    after_import("transformers.utils.import_utils", _hide_triton)


LIBRARY = Library(
    watch=_watch,
    shorten=lambda: after_import("transformers.trainer", _shorten_on_first_use),
    defaults={"USE_HUB_KERNELS": "0"},  # otherwise it would download GPU kernels
    is_framework=True,
)
