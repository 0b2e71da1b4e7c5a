"""What DataParallel was doing when the program failed."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samedevice import system
from samedevice.events.crash import ArgumentFacts, Crash, ParallelCall, Stage
from samedevice.events.sites import Arrival, Site
from samedevice.job.containers import leaves, named_items, named_leaves
from samedevice.job.files import isolation
from samedevice.job.frames import USER, Trace, author, author_of_file, function_name
from samedevice.job.gpus.compat import modes_off
from samedevice.job.gpus.tensors.labels import gpu_of, slot_of
from samedevice.job.observers import modules, wrappers
from samedevice.job.observers.names import Namer
from samedevice.job.observers.wrappers import WrapperCall
from samedevice.job.state import job

_STAGES = (("gather", Stage.GATHER), ("parallel_apply", Stage.APPLY), ("scatter", Stage.SCATTER))
_GATHER = "torch.nn.parallel.data_parallel.gather"
_THREADS_END_S = 0.2  # a replica's thread holds the BLAS library's lock as it ends, and a fork would inherit that
_PATIENCE_S = 120


def gather_facts(
    crash: Crash, trace: Trace, namer: Namer, calls: list[WrapperCall], conflict: list[Tensor]
) -> ParallelCall | None:
    """`calls` holds the calls of DataParallel that the exception passed through, the outermost first."""
    call = calls[0] if calls else wrappers.latest_call()
    if call is None or not call.wrapper.device_ids:
        return None
    wrapper, model = call.wrapper, call.wrapper.module
    failed = (stage for name, stage in _STAGES if f"torch.nn.parallel.data_parallel.{name}" in crash.functions)
    stage = next(failed, Stage.CHECK) if calls else Stage.DONE
    layers = [nested.wrapper for nested in calls] or [wrapper]
    with modes_off():
        facts = ParallelCall(
            wrapped=[wrappers.wrapped_at(layer) for layer in layers],
            called=call.site,
            device_ids=wrapper.device_ids,
            dim=wrapper.dim,
            arguments=list(_arguments(call, trace)),
            stage=stage,
            forward=definition(type(model).forward),
            sequence_first=any(getattr(layer, "batch_first", True) is False for layer in model.modules()),
            stacked_lengths=job.program[wrappers.Calls].stacked_lengths,
            lost=modules.set_in_replicas(model),
        )
        weights = list(itertools.chain(model.parameters(), model.buffers()))
        if stage is Stage.CHECK and (
            misplaced := [weight for weight in weights if gpu_of(weight) != wrapper.device_ids[0]]
        ):
            facts.misplaced = namer.describe(misplaced[0])
        for tensor, tensor_facts in zip(conflict, crash.conflict, strict=False):
            tensor_facts.original_weight = any(slot_of(tensor) is slot_of(weight) for weight in weights)
        if stage is Stage.GATHER:
            outputs = next(frame.f_locals["outputs"] for frame, _ in trace if function_name(frame) == _GATHER)
            facts.ungatherable = list(_ungatherable(outputs[0]))
    gathered = any(operand.origin and operand.origin.action is Arrival.GATHERED for operand in crash.operands)
    if not crash.refusal and (stage is Stage.APPLY or (stage is Stage.DONE and gathered)):
        _try_bare_model(call, facts)
    return facts


def definition(function: Any) -> Site | None:
    """Where a function is defined, if the user wrote it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and author_of_file(code.co_filename, function.__module__) is USER:
        return Site(code.co_filename, code.co_firstlineno, code.co_name)
    return None


def _arguments(call: WrapperCall, trace: Trace) -> Iterator[ArgumentFacts]:
    """Describe the call's arguments, under the names of the caller's variables where possible."""
    callers = (frame for frame, _ in trace if author(frame) is USER and call.site)
    caller = next((frame for frame in callers if call.site and frame.f_code.co_name == call.site.function), None)
    variables = {id(value): name for name, value in (caller.f_locals if caller else {}).items()}
    given = [*((f"argument {index + 1}", value) for index, value in enumerate(call.args)), *call.kwargs.items()]
    for name, value in given:
        yield from _argument(variables.get(id(value), name), value)


def _argument(name: str, value: Any) -> Iterator[ArgumentFacts]:
    kind = type(value).__name__
    if isinstance(value, Tensor):
        yield ArgumentFacts(name, kind, shape=tuple(value.shape))
    elif isinstance(value, dict):
        for path, item in named_items(value, name):
            yield from _argument(path, item)
    elif isinstance(value, list | tuple):
        if value and all(any(isinstance(leaf, Tensor) for leaf in leaves(item)) for item in value):
            yield ArgumentFacts(name, kind, length=len(value), of_tensors=True)
        elif value and not any(isinstance(item, Tensor) for item in value):
            yield ArgumentFacts(name, kind, length=len(value))
        for path, item in named_items(value, name):
            if isinstance(item, Tensor):
                yield from _argument(path, item)
    elif getattr(value, "ndim", 0):
        yield ArgumentFacts(name, kind, length=len(value))
    elif not isinstance(value, nn.Module):
        members = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
        rows = [len(member) for member in members if isinstance(member, Tensor) and member.dim()]
        yield ArgumentFacts(name, kind, length=rows[0] if rows else None)


def _ungatherable(output: Any) -> Iterator[str]:
    for path, leaf in named_leaves(output, "output", enter=lambda value: isinstance(value, dict | list | tuple)):
        name = "the output" if leaf is output else path
        if isinstance(leaf, Tensor):
            if gpu_of(leaf) < 0:
                yield f"{name} is a tensor on the CPU"
        elif leaf is not None:
            yield f"{name} is of type {type(leaf).__name__}"


@contextlib.contextmanager
def _restoring_state(model: nn.Module) -> Iterator[None]:
    """Restore the buffers and random states afterwards, since a notebook or a test goes on using the model."""
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _bare_shapes(call: WrapperCall) -> list[torch.Size] | None:
    """Return the shapes of the unwrapped model's output for the same arguments, or None if it fails too."""
    wrapper, silence = call.wrapper, io.StringIO()
    with contextlib.suppress(Exception), contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        args, kwargs = wrapper.scatter(call.args, call.kwargs, wrapper.device_ids[:1])
        autocast = torch.autocast("cuda", torch.float16, enabled=call.autocast is not None)  # as in a replica
        with torch.cuda.device(wrapper.device_ids[0]), torch.set_grad_enabled(call.grad), autocast:
            return wrappers.shapes_in(wrapper.module(*args[0], **(kwargs[0] if kwargs else {})))
    return None


def _bare_shapes_in_a_fork(call: WrapperCall) -> list[torch.Size] | None:
    job.machine.recover()
    job.send_to(None)
    torch.set_num_threads(1)  # the parent's pool of threads is not copied
    return _bare_shapes(call)


def _try_bare_model(call: WrapperCall, facts: ParallelCall) -> None:
    """Run the model without its wrapper, which is the only way to show that the wrapper is to blame."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # the model may wait for other ranks
    shapes = None
    if not system.CAN_FORK:
        with contextlib.suppress(Exception), _restoring_state(call.wrapper.module):
            shapes = isolation.in_this_thread(lambda: _bare_shapes(call))
    else:
        time.sleep(_THREADS_END_S)
        shapes = isolation.in_a_fork(lambda: _bare_shapes_in_a_fork(call), _PATIENCE_S)
    if shapes is not None:
        facts.bare_model_works = True
        pairs = zip(shapes, call.output_shapes or [], strict=False)
        facts.bare_shapes_differ = any(len(bare) and bare != gathered for bare, gathered in pairs)
