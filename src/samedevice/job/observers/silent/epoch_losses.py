"""Adds up a rank's training losses, to see whether the program divides that sum by the size of the whole dataset."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch

from samedevice.events import numbers
from samedevice.events.evidence import LossDiluted, Pass
from samedevice.job import printing, signals
from samedevice.job.frames import user_stack
from samedevice.job.gpus.compat import in_backward, modes_off
from samedevice.job.gpus.tensors.contents import is_real
from samedevice.job.hooks import listen
from samedevice.job.observers.silent import checksums, passes
from samedevice.job.state import job

_PASSES = 3


@dataclass
class _Sums:
    source: Pass | None = None
    plain: float = 0.0
    by_rows: float = 0.0


def _on_backward(outputs: Any, /, *args: Any, **kwargs: Any) -> None:
    batch = passes.latest_batch()
    if not (batch and batch.source.sharded and batch.source.number <= _PASSES) or batch.source.ended or in_backward():
        return
    with modes_off():
        loss = outputs[0] if kwargs.get("accumulate_grad") and len(outputs) == 1 else None
        if not (isinstance(loss, torch.Tensor) and checksums.is_plain(loss) and is_real(loss)):
            return
        value = float(loss.detach()) if loss.numel() == 1 and loss.is_floating_point() else 0.0
    if (sums := job.program[_Sums]).source is not batch.source:
        sums.source, sums.plain, sums.by_rows = batch.source, 0.0, 0.0
    sums.plain, sums.by_rows = sums.plain + value, sums.by_rows + value * batch.rows


def _on_print(text: str) -> None:
    sums = job.program[_Sums]
    if not ((source := sums.source) and source.ended and source.whole and source.samples < source.whole):
        return
    for number in numbers.found_in(text):
        is_diluted = any(number.shows(total / source.whole) for total in (sums.plain, sums.by_rows))
        if is_diluted and number.decimals and number.is_telling and (stack := user_stack(sys._getframe())):
            job.emit(LossDiluted(stack, source.made, number.text, source.samples, source.whole))
            sums.source = None
            return


def install() -> None:
    listen(torch.autograd, "_engine_run_backward")(_on_backward)
    signals.GROUP_JOINED.listen(lambda: printing.listen_to_lines(_on_print))
