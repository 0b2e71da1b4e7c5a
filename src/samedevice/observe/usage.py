"""What the job has covered so far. It is sent as it grows, since the process may be killed."""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from samedevice.events.log import emit
from samedevice.events.records import Usage
from samedevice.events.sites import mark
from samedevice.virtual import machine
from samedevice.virtual.allocator import on_first_use, pools

_INTERVAL_S = 0.25

samples: Counter[int] = Counter()
_phases: set[str] = set()
_steps = 0
_next_send = 0.0


def send() -> None:
    global _next_send
    _next_send = time.monotonic() + _INTERVAL_S
    used = {machine.visible()[pool.gpu]: pool for pool in pools if pool.used}
    peaks = {physical: pool.lifetime_peak for physical, pool in used.items()}
    emit(Usage(peaks, {physical: samples[pool.gpu] for physical, pool in used.items()}, _steps, frozenset(_phases)))


def send_now_and_then() -> None:
    if time.monotonic() > _next_send:
        send()


def reached(phase: str) -> None:
    if phase not in _phases:
        _phases.add(phase)
        send()


def _count_step(*_: Any) -> None:
    global _steps
    _steps += 1
    if _steps == 1:
        mark("first step")
        send()
    send_now_and_then()


def _forget() -> None:
    """A forked child must not report its parent's work again."""
    global _steps
    _steps = 0
    samples.clear()
    for pool in pools:
        pool.used = False


def install() -> None:
    register_optimizer_step_post_hook(_count_step)
    on_first_use.append(send)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget)
