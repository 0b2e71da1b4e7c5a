"""Turns on the virtual GPUs and their observers, in a process that has imported torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from samedevice import environment, system, versions
from samedevice.cards import Card
from samedevice.events.records import Caution, TorchLoaded
from samedevice.job import entry_points, exits
from samedevice.job.gpus import parts as gpu_parts
from samedevice.job.gpus.cuda import driver
from samedevice.job.hardware import Machine
from samedevice.job.observers import library_facts
from samedevice.job.observers import parts as observers
from samedevice.job.patching import attempt
from samedevice.job.state import job

_SELF_CHECK_S = 30


def install(gpus: int, card: Card) -> None:
    """Turn the virtual GPUs on. They stay on until the job's state is closed."""
    job.machine = Machine(gpus, card)
    job.on_close(driver.restart())
    entry_points.install()
    exact_memory = bool(os.environ.get(environment.MEMORY) or os.environ.get(environment.COUNT_MEMORY))
    gpu_parts.install(exact_memory, bool(os.environ.get(environment.SHAPES_ONLY)))
    observers.install(trace_seed=int(seed) if (seed := os.environ.get(environment.TRACE)) else None)
    attempt(library_facts.__name__, library_facts.install)
    job.lasting[exits.Describer].describe = lambda error: library_facts.add_to(observers.describe_crash(error), error)
    job.emit(TorchLoaded(str(torch.__version__)))
    if not versions.is_tested(torch.__version__):
        _check_self(card)


@contextlib.contextmanager
def another_machine(gpus: int, card: Card) -> Iterator[None]:
    """Switch to a new machine for the length of a `with` block. The virtual GPUs must be on already."""
    put_back = driver.restart()
    try:
        with job.on_machine(Machine(gpus, card)):
            yield
    finally:
        put_back()


def _check_self(card: Card) -> None:
    from samedevice.job import self_check

    def failures() -> list[str]:
        with job.sending_to(None), another_machine(2, card):
            return self_check.failures()

    # The check runs in a fork where the system has one, so that it starts none of torch's threads in the job.
    failed = system.in_a_fork(failures, _SELF_CHECK_S) if system.CAN_FORK else failures()
    about = versions.describe_untested(torch.__version__)
    if failed is None or failed:
        job.part_failed(f"{about}, and the self-check failed on: {', '.join(failed or ['its start'])}")
    else:
        job.emit(Caution(f"{about}; the {len(self_check.CHECKS)} checks of its self-check passed"))
