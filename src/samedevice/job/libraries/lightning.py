"""Lightning: the numbers that it logs and reduces across ranks, and the shortcuts through its loop."""

from __future__ import annotations

import datetime
import functools
import re
import weakref
from typing import Any

from samedevice.events.terms import Step
from samedevice.job import gpu_count, printing, signals
from samedevice.job.activity import Activity
from samedevice.job.frames import user_site
from samedevice.job.hooks import Watching, around, listen
from samedevice.job.imports import after_import
from samedevice.job.library import Library
from samedevice.job.quick import plan
from samedevice.job.state import job


class _FirstSteps(weakref.WeakKeyDictionary[Any, int]):
    """The step at which each Trainer began to train. It is not 0 in a resumed run."""


def _on_log(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """The reduction comes later and deep inside Lightning, so a hang there would not show this line."""
    if kwargs.get("sync_dist") and not kwargs.get("rank_zero_only") and (site := user_site()):
        job.program[Activity].synced_logs.add(site)
        signals.REDUCTION_PLANNED.send(str(args[0] if args else kwargs.get("name")))
    elif not kwargs.get("sync_dist"):
        arguments = dict(zip(("name", "value"), args, strict=False), **kwargs)
        signals.LOGGED_UNREDUCED.send(str(arguments.get("name")), arguments.get("value"))


def _on_evaluation_step(loop: Any, batch: Any, batch_idx: int, *args: Any, **kwargs: Any) -> Watching:
    signals.BEFORE_EVALUATION_STEP.send(loop.trainer.lightning_module, batch_idx == 0)
    yield
    signals.AFTER_EVALUATION_STEP.send(loop.trainer.lightning_module)


def _watch_evaluation(module: Any) -> None:
    if hasattr(module, "_EvaluationLoop"):  # since Lightning 2
        listen(module._EvaluationLoop, "_evaluation_step")(_on_evaluation_step)


def _on_settings(owner: Any, /, *args: Any, devices: Any = None, accelerator: Any = "auto", **kwargs: Any) -> None:
    """`devices` is a count, or a list of indices. Either may be given as text."""
    numbers = [int(number) for number in re.findall(r"(?<![-\d])\d+", str(devices))]
    if numbers and accelerator in ("auto", "gpu", "cuda"):
        gpu_count.ask_for(numbers[0] if str(devices).strip().isdecimal() else max(numbers) + 1)


def _watch_settings(name: str, module: Any) -> None:
    from samedevice.job.observers import library_facts

    library_facts.watch(getattr(module, name), "__init__", Step.LIGHTNING)
    listen(getattr(module, name), "__init__")(_on_settings)


def _watch(package: str, fabric_package: str) -> None:
    after_import(f"{package}.trainer.trainer", functools.partial(_watch_settings, "Trainer"))
    after_import(f"{fabric_package}.fabric", functools.partial(_watch_settings, "Fabric"))
    after_import(f"{package}.loops.evaluation_loop", _watch_evaluation)
    after_import(f"{package}.core.module", lambda module: listen(module.LightningModule, "log")(_on_log))
    connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
    printing.watch_logger(connector, "_LoggerConnector", "log_metrics", "metrics")


def _clamp_intervals(trainer: Any) -> None:
    plan.clamp(trainer, "val_check_interval", plan.INTERVAL)
    plan.clamp(trainer, "accumulate_grad_batches", plan.INTERVAL)
    plan.clamp(trainer, "check_val_every_n_epoch", 1)
    plan.clamp(trainer, "log_every_n_steps", 1)
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    for phase in ("train", "val", "test", "predict"):
        name = f"limit_{phase}_batches"
        if 0 < getattr(trainer, name) < 1:  # a fraction of a few batches would be none
            setattr(trainer, name, 1.0)
    for callback in trainer.checkpoint_callbacks:
        plan.clamp(callback, "_every_n_train_steps", plan.INTERVAL)
        plan.clamp(callback, "_every_n_epochs", 1)
        plan.clamp(callback, "_train_time_interval", datetime.timedelta(microseconds=1))


def _searches(trainer: Any) -> bool:
    """Whether this is the learning-rate finder's own short run, which needs all its steps to suggest a rate."""
    return any(type(callback).__module__.endswith(".tuner.lr_finder") for callback in trainer.callbacks)


def _shorten_trainer(module: Any) -> None:
    @around(module.Trainer, "__init__")
    def make(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        _clamp_intervals(trainer)

    @around(module.call, "_call_callback_hooks")
    def call_hooks(original: Any, trainer: Any, hook: str, *args: Any, **kwargs: Any) -> None:
        original(trainer, hook, *args, **kwargs)
        first_steps = job.lasting[_FirstSteps]
        if hook == "on_train_start":
            first_steps[trainer] = trainer.global_step
        elif (
            hook == "on_train_batch_end"
            and (steps := trainer.global_step - first_steps[trainer]) >= plan.STEPS
            and not _searches(trainer)
        ):
            trainer.should_stop = True
            plan.training_ended(steps)

    @around(module._FitLoop, "setup_data")
    def set_up_data(original: Any, loop: Any) -> None:
        from samedevice.job.quick import loaders

        with loaders.fixing_lengths():  # Lightning plans the end of an epoch by len()
            original(loop)


def _keep_one_process(trainer_package: str, fabric_package: str, gpus: int) -> None:
    def make(original: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
        one_node = {} if job.cluster_node is None else {"num_nodes": 1}
        original(owner, *args, **{**kwargs, "devices": 1, **one_node, **({} if gpus else {"accelerator": "cpu"})})

    after_import(f"{trainer_package}.trainer.trainer", lambda module: around(module.Trainer, "__init__")(make))
    after_import(f"{fabric_package}.fabric", lambda module: around(module.Fabric, "__init__")(make))


def under_names(trainer_package: str, fabric_package: str) -> Library:
    """Describe Lightning, whose code is published under two sets of package names."""
    return Library(
        watch=functools.partial(_watch, trainer_package, fabric_package),
        shorten=functools.partial(after_import, f"{trainer_package}.trainer.trainer", _shorten_trainer),
        keep_one_process=functools.partial(_keep_one_process, trainer_package, fabric_package),
        is_framework=True,
        thin_modules=(f"{fabric_package}.",),
    )


LIBRARY = under_names("lightning.pytorch", "lightning.fabric")
