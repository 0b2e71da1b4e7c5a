"""Handles calls of torch's own functions and classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samedevice.source.flow import devices, modules
from samedevice.source.flow.events import KEYWORD_ONLY, SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact, WrapperStyle
from samedevice.source.flow.handlers import batches, creation, layers, operations, ranks, tensors, texts, wrappers
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    GPU,
    Const,
    Device,
    Instance,
    Items,
    Rank,
    Repeated,
    StateDict,
    Tensor,
    constant,
    is_a,
    mapped,
    parts,
)

_QUIET = ("all_reduce", "all_gather", "broadcast", "barrier", "reduce", "is_initialized", "is_available")


def _autocast(walk: Walk, call: SourceCall) -> Instance:
    on_cuda = "cuda" in call.path or constant(call.argument(0, "device_type")) == "cuda"
    enabled = call.argument(0 if "cuda" in call.path else 2, "enabled", Const(True)) == Const(True)
    return _context(call, autocast=call.at if on_cuda and enabled else None)


def _context(call: SourceCall, **changes: Any) -> Instance:
    return Instance(InstanceKind.CONTEXT, call.at, attributes={Fact.CONTEXT_CHANGES: changes})


def _is_alone(walk: Walk, call: SourceCall) -> bool:
    """A script that can spawn ranks also calls their function directly, with a constant rank, to run one process."""
    rank = call.kwargs.get("rank")
    if call.kwargs.get("world_size") == Const(1) or type(rank) is Const:
        return True
    may_be_launched = type(rank) is Rank or walk.context.spawned or not walk.is_script
    return not may_be_launched and bool(walk.project.calls(walk.start, "spawn"))


def _init_process_group(walk: Walk, call: SourceCall) -> None:
    backend, rank = constant(call.argument(0, "backend")), call.written(KEYWORD_ONLY, "rank")
    if rank and type(call.kwargs["rank"]) not in (Const, Rank):
        walk.rebind(rank.node, Rank())
    if _is_alone(walk, call):
        return walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    for fact in (ProcessFact.PROCESS_GROUP_AT, ProcessFact.GROUP_ON_SOME_PATH, ProcessFact.MAY_HAVE_GROUP):
        walk.write(walk.facts, fact, call.at)
    return walk.write(walk.facts, ProcessFact.NCCL_GROUP_AT, walk.statement if backend == "nccl" else None)


def _spawn(walk: Walk, call: SourceCall) -> None:
    extra = call.argument(1, "args", Items(()))
    with walk.within(on_import=None, spawned=True):
        args = [Rank(), *getattr(extra, "values", ())]
        walk.invoke(
            call.argument(0, "fn"),
            call._replace(name="__call__", path="", args=args, kwargs={}, is_open=type(extra) is not Items),
        )


def _cuda_query(answer: Any) -> Callable[[Walk, SourceCall], Any]:
    """Returns a handler that gives this answer. Unlike device_count(), the query starts CUDA."""

    def ask(walk: Walk, call: SourceCall) -> Any:
        if not walk.facts.get(ProcessFact.CUDA_STARTED_AT):
            walk.write(walk.facts, ProcessFact.CUDA_STARTED_AT, call.at)
        return answer

    return ask


def _is_available(walk: Walk, call: SourceCall) -> Any:
    backend = call.path.split(".")[-2]
    if backend in ("cuda", "accelerator"):
        return _cuda_query(Const(True))(walk, call)
    return Const(False) if backend in ("mps", "xpu", "npu") else None


def _save(walk: Walk, call: SourceCall) -> None:
    if path := texts.path_of(walk, call, 1, "f"):
        walk.write(walk.facts, (ProcessFact.SAVED_FILE, path), call.argument(0, "obj"))


def _load(walk: Walk, call: SourceCall) -> Any:
    saved = walk.facts.get((ProcessFact.SAVED_FILE, texts.path_of(walk, call, 0, "f") or ""))
    return mapped(lambda leaf: leaf if type(leaf) is StateDict else None, saved)


def _set_default_device(walk: Walk, call: SourceCall) -> None:
    given = call.argument(0, "device")
    is_gpu = "cuda" in str(constant(given, getattr(given, "path", ""))) or getattr(given, "gpu", False)
    walk.write(walk.facts, ProcessFact.DEFAULT_GPU_AT, call.at if is_gpu else None)


def _device(walk: Walk, call: SourceCall) -> Device | None:
    device = devices.named_by(call.argument(0, "type"))
    return (devices.named_by(call.args[1]) or GPU) if device and device.gpu and len(call.args) > 1 else device


def _pad_packed_sequence(walk: Walk, call: SourceCall) -> Items:
    fixed = call.argument(3, "total_length", Const(None)) != Const(None)
    packed = call.argument(0, "sequence")
    device = packed.device if type(packed) is Tensor and not packed.presumed else None
    return Items((Tensor(device, 2, ragged=None if fixed else call.at), None))


def _variable(walk: Walk, call: SourceCall) -> Tensor | None:
    data, learns = call.argument(0, "data"), call.kwargs.get("requires_grad") == Const(True)
    return replace(data, learns=learns, copied_at=None) if type(data) is Tensor else None


def _part_of(call: SourceCall) -> Any:
    """A part of a dataset has the same kind of samples, but another number of them."""
    dataset = call.argument(0, "dataset")
    if not is_a(dataset, InstanceKind.DATASET):
        return dataset if is_a(dataset, InstanceKind.OBJECT) else None
    rows = mapped(lambda leaf: replace(leaf, rows=None) if type(leaf) is Tensor else leaf, dataset[Fact.ROWS])
    return replace(dataset, attributes={Fact.ROWS: rows})


_BY_NAME: dict[str, Callable[[Walk, SourceCall], Any]] = {
    "device": lambda walk, call: _device(walk, call) if call.path == "torch.device" else None,
    "is_available": _is_available,
    "current_accelerator": lambda walk, call: devices.BARE,
    "device_count": lambda walk, call: Const(1) if devices.sees_one_gpu(walk) else ranks.GPUS,
    "current_device": _cuda_query(GPU),
    "set_device": lambda walk, call: walk.tell(
        WalkEvent.DEVICE_USED, call.at, devices.named_by(call.argument(0, "device")) or GPU
    ),
    "get_world_size": lambda walk, call: ranks.GPUS,
    "get_rank": lambda walk, call: Rank(),
    "init_process_group": _init_process_group,
    "destroy_process_group": lambda walk, call: walk.write(walk.facts, ProcessFact.PROCESS_GROUP_AT, None),
    "spawn": _spawn,
    "checkpoint": lambda walk, call: walk.invoke(
        call.argument(0, "function"),
        call._replace(
            name="__call__",
            path="",
            receiver=call.argument(0, "function"),
            args=call.args[1:],
            kwargs={},
            is_inner=True,
            has_other_arguments=True,
        ),
    ),
    "Generator": lambda walk, call: Instance(
        InstanceKind.GENERATOR,
        call.at,
        attributes={Fact.DEVICE: devices.named_by(call.argument(0, "device", Const("cpu")))},
    ),
    "Variable": _variable,
    "is_tensor": lambda walk, call: None,
    "random_split": lambda walk, call: Repeated(_part_of(call)),
    "Subset": lambda walk, call: _part_of(call),
    "pack_padded_sequence": lambda walk, call: (
        replace(first, holds_tensors=True, rows=None) if type(first := call.argument(0, "input")) is Tensor else None
    ),
    **dict.fromkeys(
        ("BatchSampler", "convert_sync_batchnorm", "weight_norm", "spectral_norm"),
        lambda walk, call: next(iter(call.args), None),
    ),
    "DataLoader": batches.loader,
    "TensorDataset": lambda walk, call: Instance(
        InstanceKind.DATASET, call.at, attributes={Fact.ROWS: None if call.is_open else Items(tuple(call.args))}
    ),
    "DistributedSampler": lambda walk, call: Instance(
        InstanceKind.SAMPLER, call.at, attributes={Fact.SHUFFLES: call.argument(3, "shuffle", Const(True))}
    ),
    "autocast": _autocast,
    "no_grad": lambda walk, call: _context(call, no_grad=True),
    "inference_mode": lambda walk, call: _context(call, no_grad=True),
    "GradScaler": lambda walk, call: Instance(
        InstanceKind.SCALER,
        call.at,
        attributes={Fact.IS_ENABLED: call.kwargs.get("enabled", Const(True)) == Const(True)},
    ),
    "compile": lambda walk, call: (
        wrappers.wrap(walk, WrapperStyle.COMPILED, call.args[0], call)
        if call.args and modules.is_module(call.args[0])
        else None
    ),
    "save": _save,
    "load": _load,
    "set_default_device": _set_default_device,
    "set_default_tensor_type": _set_default_device,
    "pad_packed_sequence": _pad_packed_sequence,
    "manual_seed": lambda walk, call: modules.escape(walk, *call.args),
}


def _optimizer(call: SourceCall) -> Instance | None:
    for weights in parts(call.argument(0, "params")):
        if is_a(weights, InstanceKind.PARAMETERS):
            has_state = call.name != "SGD" or call.argument(2, "momentum", Const(0)) != Const(0)
            facts: dict[str, Any] = {Fact.MODEL: weights[Fact.MODEL], Fact.HAS_STATE: has_state}
            return Instance(InstanceKind.OPTIMIZER, call.at, attributes=facts)
    return None


def call(walk: Walk, call: SourceCall) -> Any:
    name, path = call.name, call.path
    if name in wrappers.STYLES:
        return wrappers.wrap(walk, wrappers.STYLES[name], call.argument(0, "module"), call)
    if path in creation.PATHS:
        return creation.tensor(walk, call)
    if name in _BY_NAME:
        return _BY_NAME[name](walk, call)
    if path.startswith("torch.nn.") and name[0].isupper() and not path.startswith("torch.nn.utils."):
        return layers.of_torch(walk, call)
    if path.startswith("torch.optim."):
        return _optimizer(call)
    if path == "torch.sparse_coo_tensor" or (path.startswith("torch.sparse.") and name.endswith("Tensor")):
        return creation.sparse(call)
    if path.startswith("torch.fft.") and "freq" not in name:
        return tensors.operate(walk, call._replace(name="reshape"))
    if name in operations.ALL and path.rpartition(".")[0] in ("torch", "torch.nn.functional", "torch.linalg"):
        return tensors.operate(walk, call)
    if path.startswith(("torch.nn.init.", "torch.nn.utils.")) or (
        path.startswith("torch.distributed.") and name in _QUIET
    ):
        return None
    if path.startswith("torch.distributed."):
        walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    return modules.escape(walk, *call.args, *call.kwargs.values())
