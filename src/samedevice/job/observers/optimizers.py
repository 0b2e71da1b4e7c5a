"""Records where each optimizer was made, and where it got its state."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samedevice.events.sites import Site
from samedevice.job import signals
from samedevice.job.activity import Activity
from samedevice.job.frames import user_site
from samedevice.job.hooks import after, listen
from samedevice.job.observers.usage import Coverage
from samedevice.job.state import job


class MadeAt(weakref.WeakKeyDictionary[Optimizer, Site | None]):
    """The line that made each optimizer."""


class StateMadeAt(weakref.WeakKeyDictionary[Optimizer, Site | None]):
    """The line that loaded each optimizer's state, or else that of its first step."""


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [weight for group in groups for weight in group["params"]]


def _on_made(result: None, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    counts = job.program[Activity]
    counts.stage_start = counts.steps
    job.program[Coverage].has_optimizer = True
    job.lasting[MadeAt][optimizer] = user_site()


def _on_load(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    job.lasting[StateMadeAt][optimizer] = user_site()


def _on_step(optimizer: Optimizer) -> None:
    if optimizer not in (sites := job.lasting[StateMadeAt]):
        sites[optimizer] = user_site()


def install() -> None:
    after(Optimizer, "__init__")(_on_made)
    listen(Optimizer, "load_state_dict")(_on_load)
    signals.AFTER_STEP.listen(_on_step)
