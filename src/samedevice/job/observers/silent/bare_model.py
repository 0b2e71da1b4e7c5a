"""Compares DataParallel with the bare model in a copy of the process, where nothing can be disturbed."""

from __future__ import annotations

import dataclasses
import functools
import time
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from samedevice import system
from samedevice.events.evidence import ParallelResult, ParallelShape
from samedevice.events.made_up import Question
from samedevice.job import signals
from samedevice.job.containers import named_leaves
from samedevice.job.files import isolation
from samedevice.job.frames import caller, user_site
from samedevice.job.gpus import machine
from samedevice.job.gpus.compat import modes_off, unwrapped
from samedevice.job.gpus.kernels import dropout
from samedevice.job.gpus.tensors.contents import is_real
from samedevice.job.hooks import Watching
from samedevice.job.observers import wrappers
from samedevice.job.observers.silent import checksums, shapes
from samedevice.job.observers.unanswered import give_up
from samedevice.job.state import job

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2

_MAX_CHECKS = 8
_THREADS_END_S = 0.3


class _Checked(weakref.WeakKeyDictionary[nn.Module, set[tuple[bool, bool]]]):
    """The kinds of call that were compared for each wrapper: with or without gradients, and split evenly or not."""


class _Comparisons:
    def __init__(self) -> None:
        self.count = 0
        # These vectors of per-replica means would give a wrong overall mean. They wait, by id, for mean().
        self.skewed: dict[int, tuple[weakref.ref[Tensor], ParallelResult]] = {}


def _threads() -> int:
    import psutil

    return psutil.Process().num_threads()


def _tensors(output: Any) -> dict[str, Tensor]:
    found = named_leaves(output, "output")
    return {path: leaf for path, leaf in found if isinstance(leaf, Tensor) and checksums.is_plain(leaf)}


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = (tensor.double().nan_to_num(0, 0, 0) for tensor in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(1e-6))


def _note_batch_statistics(found: list[Any], func: Any, args: Any, kwargs: Any, result: Any) -> None:
    if func is nn.functional.batch_norm and kwargs.get("training"):
        found.append(func)


def _count_tokens(counts: Counter[int], func: Any, args: Any, kwargs: Any, result: Any) -> None:
    if func in (nn.functional.cross_entropy, nn.functional.nll_loss) and not args[1].is_floating_point():
        with modes_off():
            counts[machine.current()] += int((args[1] != kwargs["ignore_index"]).sum()) if is_real(args[1]) else 0


def _compare(wrapper: Any, args: Any, kwargs: Any, facts: ParallelResult) -> list[ParallelResult | ParallelShape]:
    job.machine.recover()
    job.send_to(None)
    torch.set_num_threads(1)
    dropout.switch_off()
    for layer in wrapper.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):  # each replica rightly has its own statistics
            if layer.running_mean is None:
                return []
            layer.eval()
    tokens: Counter[int] = Counter()
    signals.TORCH_CALLED.listen(functools.partial(_count_tokens, tokens))
    normalised: list[Any] = []  # a layer of the program's own may do what BatchNorm does
    signals.TORCH_CALLED.listen(functools.partial(_note_batch_statistics, normalised))
    parallel = _tensors(wrapper(*args, **kwargs))
    if normalised:
        return []
    shares = wrapper.scatter(args, kwargs, wrapper.device_ids)
    rows = [checksums.rows_in(column) for column in zip(*shares, strict=False)]
    weightings = [[tokens[gpu] for gpu in wrapper.device_ids[: len(rows)]], rows]
    wrapper.device_ids = wrapper.device_ids[:1]
    bare, again = _tensors(wrapper(*args, **kwargs)), _tensors(wrapper(*args, **kwargs))
    with modes_off():
        real = (name for name in bare if name in parallel and is_real(bare[name]) and is_real(parallel[name]))
        repeatable = [name for name in real if bare[name].is_floating_point() and bare[name].equal(again[name])]
        found = (
            _judge(dataclasses.replace(facts, output=name), parallel[name], bare[name], weightings)
            for name in repeatable
        )
        reshaped = (
            ParallelShape(
                facts.called, facts.wrapped, name, tuple(parallel[name].shape), tuple(tensor.shape), len(rows)
            )
            for name, tensor in bare.items()
            if name in parallel and tensor.numel() > 1 and parallel[name].shape != tensor.shape == again[name].shape
        )
        return [*filter(None, found), *reshaped]


def _judge(facts: ParallelResult, parallel: Tensor, bare: Tensor, weightings: list[list[int]]) -> ParallelResult | None:
    inexact = torch.is_autocast_enabled("cuda") or bare.element_size() < 4
    tolerance = _HALF_TOLERANCE if inexact else _TOLERANCE
    if bare.dim():
        per_replica = parallel.numel() <= len(weightings[0])  # such as a loss that keeps a dimension
        facts.gap = _relative_error(parallel, bare) if parallel.shape == bare.shape and not per_replica else 0.0
        return facts if facts.gap > tolerance else None
    facts.gap, facts.scalar = _relative_error(parallel.mean(), bare), True
    if facts.gap <= tolerance or _relative_error(parallel.sum(), bare) <= tolerance:
        return None
    for counts in (weighting for weighting in weightings if len(weighting) == len(parallel) and any(weighting)):
        if _relative_error((parallel.nan_to_num() * unwrapped.tensor(counts)).sum() / sum(counts), bare) <= tolerance:
            facts.counts = counts
    return facts


def _on_model(module: Any, /, *args: Any, **kwargs: Any) -> Watching:
    is_stock = isinstance(module, nn.DataParallel) and type(module).forward is nn.DataParallel.forward
    if not is_stock or len(module.device_ids) < 2 or job.group_id:
        return
    with modes_off():
        rows = checksums.rows_in([args, kwargs])
    kind = torch.is_grad_enabled(), bool(rows % len(module.device_ids))
    checked, comparisons = job.lasting[_Checked].setdefault(module, set()), job.program[_Comparisons]
    if rows < 2 or kind in checked or comparisons.count >= _MAX_CHECKS:
        return
    checked.add(kind)
    comparisons.count += 1
    started, threads = time.monotonic(), _threads()
    outcome = yield
    if outcome.error is None:
        _check(module, args, kwargs, started, threads, outcome.value)


def _check(wrapper: Any, args: Any, kwargs: Any, started: float, threads: int, output: Any) -> None:
    facts = ParallelResult(user_site(), wrappers.wrapped_at(wrapper), "", 0.0)
    patience = 10 + 10 * (time.monotonic() - started)
    # A replica's thread holds the BLAS library's lock as it ends, after join() has returned.
    deadline = time.monotonic() + _THREADS_END_S
    while _threads() > threads and time.monotonic() < deadline:
        time.sleep(0.001)
    if system.CAN_FORK:
        in_a_copy = isolation.in_a_fork
    else:
        from samedevice.job.observers.silent.twin import call as in_a_copy
    found = in_a_copy(functools.partial(_compare, wrapper, args, kwargs, facts), patience)
    if found is None:
        job.unchecked("whether DataParallel's result equals the bare model's")
    with modes_off():
        tensors = _tensors(output)
        if not all(map(is_real, tensors.values())):
            give_up(Question.PARALLEL_RESULT)
    for event in found or ():
        if isinstance(event, ParallelShape):
            shapes.await_use(event, tensors)
        elif not event.scalar:
            job.emit(event)
        elif (vector := tensors.get(event.output)) is not None:
            job.program[_Comparisons].skewed[id(vector)] = weakref.ref(vector), event
            signals.TORCH_CALLED.listen(_on_op)


def _on_op(func: Any, args: Any, kwargs: Any, result: Any) -> None:
    if (func is Tensor.mean or func is torch.mean) and args:
        vector, facts = job.program[_Comparisons].skewed.pop(id(args[0]), (lambda: None, None))
        if facts and vector() is args[0]:
            origin = caller()
            facts.averaged, facts.by_program = origin.site, not origin.via
            job.emit(facts)


def install() -> None:
    signals.MODULE_CALLED.listen(_on_model)
