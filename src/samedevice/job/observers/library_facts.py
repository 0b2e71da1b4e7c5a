"""Records the calls that set up devices and ranks, and adds them to a crash."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import nn

from samedevice.events.crash import Crash
from samedevice.events.libraries import LibraryFacts
from samedevice.events.sites import Site
from samedevice.events.terms import Step
from samedevice.job.frames import LIBRARY, USER, Author, Trace, author, function_name, user_site
from samedevice.job.gpus.compat import modes_off
from samedevice.job.hooks import after
from samedevice.job.observers import device_maps, loaders, refused_models
from samedevice.job.state import job

_CHECK_WEIGHTS = ("torch.nn.parallel.distributed.__init__", "torch.distributed.fsdp.")
_CHOOSE_UNITS = ("accelerate.utils.dataclasses.", "accelerate.utils.fsdp_utils.")


class _Steps(dict[Step, Site | None]):
    """The line of the latest step of each kind."""


def _record(step: Step) -> None:
    job.lasting[_Steps][step] = user_site()


def watch(owner: Any, name: str, step: Step) -> None:
    """Count each call of `owner.name` that returns as this step."""
    after(owner, name)(lambda result, /, *args, **kwargs: _record(step))


def install() -> None:
    if torch.distributed.is_available():

        @after(torch.distributed.distributed_c10d, "_update_default_pg")
        def on_default_group(result: None, pg: Any) -> None:
            _record(Step.GROUP_DESTROYED if pg is None else Step.GROUP_MADE)


def add_to(crash: Crash, error: BaseException) -> Crash:
    try:
        with modes_off():
            crash.process = _gather(crash, list(traceback.walk_tb(error.__traceback__)))
    except Exception as failure:  # the program's own modules can do anything, and the other facts still hold
        job.debug(f"the facts about the libraries' settings could not be gathered: {failure!r}")
    return crash


def _gather(crash: Crash, trace: Trace) -> LibraryFacts:
    running = list(filter(_is_module, (frame.f_locals.get("self") for frame, _ in trace)))
    given = list(_variables(trace, LIBRARY))
    involved = [*running, *filter(_is_module, given)] or list(filter(_is_module, _variables(trace, USER)))
    world_size = os.environ.get("WORLD_SIZE", "")
    facts = LibraryFacts(
        **vars(crash.process),
        steps=dict(job.lasting[_Steps]),
        device_map=device_maps.facts(involved, running),
        sharded=refused_models.sharded_at(involved),
        loader=next(filter(None, map(loaders.made_at, filter(_is_loader, given))), None),
        launched=int(world_size) if world_size.isdecimal() else None,
    )
    if (checked := _argument(trace, _CHECK_WEIGHTS, "module")) is not None:
        facts.weights = refused_models.weights(checked)
        facts.disputed = refused_models.disputed(checked, crash.message)
    if (prepared := _argument(trace, _CHOOSE_UNITS, "model")) is not None:
        facts.block = refused_models.block(prepared)
    return facts


def _argument(trace: Trace, functions: tuple[str, ...], name: str) -> nn.Module | None:
    """The module that the outermost of these functions was given."""
    values = (frame.f_locals.get(name) for frame, _ in trace if function_name(frame).startswith(functions))
    return next(filter(_is_module, values), None)


def _is_module(value: Any) -> TypeGuard[nn.Module]:
    """One whose constructor failed may not be a working module yet."""
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), torch.utils.data.DataLoader)


def _variables(trace: Trace, whose: Author) -> Iterator[Any]:
    for frame, _ in trace:
        if author(frame) is whose:
            yield from list(frame.f_locals.values())
