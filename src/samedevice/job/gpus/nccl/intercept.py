"""Intercepts collectives in the dispatcher, which sees them all, whether Python, DDP's C++ or a DTensor issued them."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samedevice.events.ranks import Collective, Queue
from samedevice.events.refusals import BadCollectiveArgument, RanksShareGpu
from samedevice.job import signals
from samedevice.job.errors import notes_on, refused
from samedevice.job.frames import caller, calling_frame
from samedevice.job.gpus import machine
from samedevice.job.gpus.compat import C, in_backward, kernel_library, modes_off
from samedevice.job.gpus.dispatch.handlers import Function
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.nccl import arguments, copies, messages, process_group, reductions, works
from samedevice.job.gpus.nccl.arguments import Request
from samedevice.job.gpus.nccl.collectives import MESSAGES, OPERATIONS, Member
from samedevice.job.gpus.nccl.compat import c10d, native
from samedevice.job.gpus.nccl.messages import Message
from samedevice.job.gpus.nccl.process_group import ProcessGroupNCCL, Transfer
from samedevice.job.gpus.nccl.waiting import Operation, operations
from samedevice.job.gpus.nccl.world import world
from samedevice.job.gpus.tensors.contents import Contents, is_hollow, least_real, mark
from samedevice.job.gpus.tensors.labels import gpu_of, tensors_in
from samedevice.job.hooks import around
from samedevice.job.state import job


def _api_call() -> dict[str, Any] | None:
    """Return the locals of the torch.distributed function that issued this operation, or None if C++ issued it."""
    frame = calling_frame()
    return frame.f_locals if frame and frame.f_globals.get("__name__") == c10d.__name__ else None


def _normalised(values: dict[str, Any], api: dict[str, Any] | None) -> dict[str, Any]:
    """c10d's schemas name tensors in many ways, and pass some without a list."""
    arguments = {}
    for name, value in values.items():
        side = name.partition("_")[0].removesuffix("s")
        if side in ("input", "output") and "split" not in name:
            name, value = f"{side}s", [value] if isinstance(value, Tensor) else value
        elif name == "reduce_op":
            value = reductions.of(value, api)
        arguments[name] = value
    return arguments


@functools.cache
def _parameters(planner: Function) -> list[str]:
    return list(inspect.signature(planner).parameters)


def _describe(name: str, tensor: Tensor | None, queue: Queue) -> Collective:
    size = "" if tensor is None else f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
    return Collective(name, size, queue, caller(), in_backward())


def _run_on_nccl(
    nccl: ProcessGroupNCCL, facts: Collective, transfer: Transfer, result: Any, wait: bool, has_no_data: bool = False
) -> Any:
    if facts.gpu is not None:
        if facts.gpu not in nccl.gpus:
            nccl.gpus.append(facts.gpu)
            job.machine.pools[facts.gpu].communicators += nccl.size() > 1
        facts.communicator = nccl.gpus.index(facts.gpu) + 1
    operation = operations().enqueue(Operation(facts, nccl.timeout, has_no_data=has_no_data))
    if not wait:
        nccl.submit(operation, transfer, (), inline=False)
        return works.waiting_for(nccl, [operation], result)
    with operations().waiting_for(operation):
        nccl.submit(operation, transfer, (), inline=True)
        operations().finish(operation)
    return works.finished(result)


def _watch_gloo(work: Any, facts: Collective, wait: bool) -> None:
    facts.signature = "message" if facts.name in MESSAGES.values() else facts.name
    works.track(work, [operations().enqueue(Operation(facts))], stock=True)
    if wait:
        work.wait()


def _announce(facts: Collective, request: Request) -> None:
    inputs, outputs = ([operand.tensor for operand in side] for side in (request.inputs, request.outputs))
    ranks = [rank for rank, _ in facts.queue.members]
    if facts.name == "reduce" and ranks[request.arguments["root_rank"]] != job.rank:
        outputs = []  # only the root gets the result
    signals.COLLECTIVE_ISSUED.send(facts, ranks, inputs, outputs)


def _sender_and_receiver(name: str, rank: int, values: dict[str, Any]) -> tuple[int, int] | None:
    if name == "send":
        return rank, values["dst"]
    return (values["src"], rank) if name == "recv" else None


def _collective(nccl: ProcessGroupNCCL, facts: Collective, request: Request, result: Any, wait: bool) -> Any:
    planner, given = OPERATIONS[request.op][1], request.arguments
    plan = planner(request.member, **{name: given[name] for name in _parameters(planner) if name in given})
    shapes = [tensor.shape for tensor in given.get("tensors", ())] if nccl.compares_shapes else []
    facts.signature = repr((facts.name, plan.signature, *shapes))
    _announce(facts, request)
    operands = (*request.inputs, *request.outputs)
    has_no_data = plan.only_moves_data and all(is_hollow(operand.tensor) for operand in operands)
    return _run_on_nccl(nccl, facts, plan.transfer, result, wait, has_no_data)


def _message(nccl: ProcessGroupNCCL, group: Any, facts: Collective, request: Request) -> Any:
    own, given = request.inputs[-1], request.arguments
    facts.signature = repr(("message", own.tensor.numel(), own.tensor.dtype))
    _announce(facts, request)
    message = Message(facts, own, given["dst" if facts.name == "send" else "src"])
    if batch := works.open_batch(nccl):
        batch.messages.append(message)
        return works.finished([own.tensor])
    lazily = group.bound_device_id is None and os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") != "1"
    return works.waiting_for(nccl, messages.of(nccl).start_alone(message, lazily), [own.tensor])


def _kernel(op: Any, keys: Any, /, *args: Any) -> Any:
    with modes_off():
        values = dict(zip((entry.name for entry in op._schema.arguments), args, strict=False))
        group = dist.ProcessGroup.unbox(values["process_group"])
        stock = functools.partial(op.redispatch, keys.remove(C.DispatchKey.BackendSelect), *args)
        if not world().pids or group not in c10d._world.pg_group_ranks:
            return stock()

        op_name, api, nccl = op.overloadpacket.__name__, _api_call(), process_group.of(group)
        name = MESSAGES.get(op_name) or OPERATIONS[op_name][0]
        request = Request(op_name, Member(group.rank(), group.size()), _normalised(values, api))
        own = (request.outputs if name in ("scatter", "reduce_scatter") else request.inputs)[0]
        pair = _sender_and_receiver(name, group.rank(), values)
        # We cannot see when C++ waits for a Work, so the collectives that it issues finish before they return.
        wait = pair is None and (api is None or not values.get("async_op", True))

        if nccl is None or (request.is_for_host and torch.device("cpu") in group._device_types):
            facts = _describe(name, own.tensor, world().queue(group, is_nccl=False, pair=pair))
            _announce(facts, request)
            if contents := least_real(operand.tensor for operand in request.inputs):
                for operand in request.outputs:
                    mark(operand.tensor, min(contents, Contents.MADE_UP))
            result = stock()
            work = native.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            _watch_gloo(work, facts, wait)
            return result

        arguments.check(request)
        facts = _describe(name, own.tensor, world().queue(group, is_nccl=True, pair=pair))
        facts.gpu = own.gpu
        try:
            if pair:
                work = _message(nccl, group, facts, request)
            else:
                work = _collective(nccl, facts, request, tensors_in(args[:1]), wait)
        except dist.DistBackendError as error:
            if isinstance(notes_on(error).refusal, RanksShareGpu):
                raise refused(RanksShareGpu(), error, ("tensor", own.original)) from None
            raise
        return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()


def _barrier(original: Function, group: Any, opts: Any = None, **options: Any) -> Any:
    """This replaces the method rather than the kernel, since C++ would first make a tensor on a real GPU."""
    if not world().pids or group not in c10d._world.pg_group_ranks:
        return original(group, opts or native.BarrierOptions())
    nccl, named = process_group.of(group), getattr(opts, "device", None)
    if nccl is None or (named is not None and named.type == "cpu"):
        on_host = native.BarrierOptions()
        on_host.device = torch.device("cpu")
        work = original(group, on_host)
        _watch_gloo(work, _describe("barrier", None, world().queue(group, is_nccl=False)), wait=False)
        return work
    facts = _describe("barrier", None, world().queue(group, is_nccl=True))
    facts.signature = "barrier"
    # Without an index NCCL guesses a GPU, in a way that differs between versions, so none is assumed.
    facts.gpu = machine.locate(named) if named is not None and named.index is not None else None
    return _run_on_nccl(nccl, facts, lambda gloo: None, [], wait=not getattr(opts, "asyncOp", False))


def _receive_from_any(original: Function, group: Any, tensors: list[Tensor], tag: int) -> Any:
    with modes_off():
        on_gpu = gpu_of(tensors[0]) != HOST
    if on_gpu and process_group.of(group):
        error = RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        raise refused(BadCollectiveArgument(), error, ("tensor", tensors[0]))
    return original(group, tensors, tag)


class _Interception:
    is_installed = False


def ensure_installed() -> None:
    if job.lasting[_Interception].is_installed:
        return
    job.lasting[_Interception].is_installed = True
    library = kernel_library("c10d")
    for name in (*OPERATIONS, *MESSAGES):
        if packet := getattr(torch.ops.c10d, name, None):
            library.impl(name, functools.partial(_kernel, packet.default), "BackendSelect", with_keyset=True)
    around(dist.ProcessGroup, "barrier")(_barrier)
    around(dist.ProcessGroup, "recv_anysource")(_receive_from_any)
    copies.install()
    reductions.install()
    works.install()
