"""Runs at the start of every Python process of a rehearsal, from samedevice.pth. It must stay light."""

from __future__ import annotations

import gc
import os
import sys
from pathlib import Path
from typing import Any

from samedevice.cards import Card
from samedevice.events import log
from samedevice.events.records import Attached, CannotEmulate, TorchLoaded
from samedevice.events.sites import mark
from samedevice.files.guard import Guard
from samedevice.patching import after_import, around
from samedevice.run import environment, exits, outside, tracebacks

_attached = False


def attach() -> None:
    global _attached
    if _attached:  # a virtual environment reads its .pth files twice
        return
    _attached = True
    folder = Path(os.environ[environment.FOLDER])
    log.write_to(folder)
    log.rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
    log.emit(Attached())
    gpus, card = int(os.environ[environment.GPUS]), environment.card()
    journal, shared = os.environ.get(environment.JOURNAL), os.environ.get(environment.SHARED, "").split(os.pathsep)
    Guard(Path(journal) if journal else None, folder, filter(None, shared)).install()
    outside.install()
    tracebacks.hide_our_frames()
    exits.watch()
    _watch_visible_devices()
    if os.environ.get(environment.SPAWN):
        after_import("multiprocessing.context", _default_to_spawn)
    after_import("torch", lambda torch: _emulate(torch, gpus, card))
    if os.environ.get(environment.QUICK):
        from samedevice import quick

        quick.install(folder)


def _watch_visible_devices() -> None:
    @around(type(os.environ), "__setitem__")
    def set_variable(original: Any, variables: Any, name: str, value: str) -> None:
        if name == "CUDA_VISIBLE_DEVICES":
            mark("visible devices")
        original(variables, name, value)


def _default_to_spawn(context: Any) -> None:
    """Only the default changes, so the program can still call set_start_method."""
    context._default_context._default_context = context._concrete_contexts["spawn"]


def _emulate(torch: Any, gpus: int, card: Card) -> None:
    version = str(torch.__version__)
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < environment.OLDEST_TORCH:
        oldest = ".".join(map(str, environment.OLDEST_TORCH))
        _give_up(f"torch {version} is too old: samedevice needs {oldest} or newer.")
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # our imports would set off a collection over all of torch's objects
        from samedevice import observe, virtual
        from samedevice.observe import crash, silent, usage

        virtual.install(gpus, card, exact_memory=bool(os.environ.get(environment.MEMORY)))
        observe.install()
        if seed := os.environ.get(environment.TRACE):
            from samedevice.observe import trace

            trace.install(int(seed))
    except (AttributeError, ImportError, KeyError) as error:
        _give_up(f"torch {version} is not supported: its internals are not as samedevice expects ({error}).")
    finally:
        if was_collecting:
            gc.enable()
    exits.describe, exits.before_exit = crash.describe, [usage.send, silent.send, virtual.distributed.leave]
    log.emit(TorchLoaded(version))
    if release not in environment.TESTED_TORCH:
        log.unchecked(f"whether the emulation is exact on torch {version}, with which samedevice is untested")


def _give_up(reason: str) -> None:
    log.emit(CannotEmulate(reason))
    sys.stdout.flush()
    os._exit(1)  # an exception could be caught, and the job would go on without GPUs
