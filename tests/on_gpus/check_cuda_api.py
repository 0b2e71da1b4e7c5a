"""Calls all of the public API of torch.cuda and its kin. Collected by a pytest under samedevice, on two A100s."""

import contextlib
import importlib
import inspect
import os
import pkgutil
import re
import types

import pytest
import torch
from torch.backends import cuda as backend
from torch.cuda import nccl

from samedevice.job.errors import NotEmulatedError

pytestmark = pytest.mark.filterwarnings("ignore")

PACKAGES = (torch.cuda, torch.accelerator, torch.backends.cuda, torch.backends.cudnn)
UNSUPPORTED = [
    "CUDAGraph",
    "Graph",
    "graph_pool_handle",
    "make_graphed_callables",
    "GreenContext",
    "CUDAPluggableAllocator",
    "GdsFile",
    "gds_register_buffer",
    "gds_deregister_buffer",
    "current_blas_handle",
    "current_solver_handle",
    "change_current_allocator",
    "unique_id",
    "init_rank",
    "graph",
]
NOT_CALLED = {
    "mgpu_tune_gemm_in_file",  # it starts a process for each GPU
    "torch.cuda.profiler.init",  # only older releases have it, and it refuses CUDA 12
    *("cuFFTPlanCacheAttrContextProp", "CudnnModule"),  # PyTorch makes these for itself
}
REFUSED_BY_CUDA_TOO = {"torch.accelerator.get_device_capability": "doesn't support getting device capabilities"}


def on_each_gpu(size=4):
    return [torch.arange(size, device=gpu) + 10.0 * gpu for gpu in range(2)]


def attention():
    return *[torch.ones(1, 1, 8, 8, device="cuda")] * 3, None, 0.0, False, False


# A required argument gets its value by its name, or by the function's name and its own.
ARGUMENTS = {
    "device device_index peer_device debug_mode res code seed data_ptr stream_ptr range_id rank": lambda: 0,
    "size count duration iterations buffer_size num_ranks": lambda: 2,
    "enabled enable val": lambda: True,
    "msg annotation path path_to_so_file alloc_fn_name free_fn_name uid": lambda: "name",
    "filename": lambda: os.devnull,
    "flags": lambda: os.O_RDONLY,
    "fraction": lambda: 1.0,
    "tensor obj": lambda: torch.ones(2, device="cuda"),
    "s": lambda: torch.ones(2, device="cuda").untyped_storage(),
    "inputs tensors": on_each_gpu,
    "all_gather.outputs": lambda: on_each_gpu(8),
    "reduce_scatter.outputs": lambda: on_each_gpu(2),
    "reduce_add_coalesced.inputs": lambda: [[tensor] for tensor in on_each_gpu()],
    "broadcast_coalesced.tensors": lambda: on_each_gpu()[:1],
    "devices": lambda: [0, 1],
    "stream": lambda: torch.cuda.current_stream(),
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
    "mem_ptr": lambda: torch.cuda.caching_allocator_alloc(8),
    "pool": lambda: torch.cuda.MemPool(),
    "cuda_graph": lambda: torch.cuda.CUDAGraph(),
    "allocator": lambda: torch.cuda.memory._get_current_allocator(),
    "fn bwd callables": lambda: torch.relu,
    "sample_args": lambda: (torch.ones(2, device="cuda"),),
    "params": lambda: backend.SDPAParams(*attention()),
}
VALUES = {name: make for names, make in ARGUMENTS.items() for name in names.split()}
CALLS_WITHOUT_A_SIGNATURE = {
    "torch.backends.cuda.SDPAParams": attention,
    "torch.cuda.comm.broadcast": lambda: (torch.ones(2), [0, 1]),
    "torch.cuda.comm.scatter": lambda: (torch.ones(2), [0, 1]),
}


def public_callables():
    modules = list(PACKAGES)
    for package in (torch.cuda, torch.accelerator):
        names = [entry.name for entry in pkgutil.iter_modules(package.__path__) if not entry.name.startswith("_")]
        modules += [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    found = {}
    for module in modules:
        names = vars(getattr(module, "m", module))  # torch.backends.cudnn is an object around its module
        for name, value in names.items():
            home = str(getattr(value, "__module__", ""))
            is_own = home.startswith((*(package.__name__ for package in PACKAGES), "samedevice"))
            is_listed = name in names.get("__all__", ())
            path = f"{module.__name__}.{name}"
            if callable(value) and (is_own or is_listed) and not name.startswith("_") and not NOT_CALLED & {name, path}:
                found.setdefault(id(value), (path, value))
    return dict(found.values())


def arguments_for(path, function):
    if path in CALLS_WITHOUT_A_SIGNATURE:
        return CALLS_WITHOUT_A_SIGNATURE[path]()
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    names = [each.name for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
    return [(VALUES.get(f"{path.rpartition('.')[2]}.{name}") or VALUES[name])() for name in names]


CALLABLES = public_callables()


@pytest.mark.parametrize("path", CALLABLES)
def test_each_call_works_or_names_what_it_needs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, expectation = CALLABLES[path], contextlib.nullcontext()
    if path.rpartition(".")[2] in UNSUPPORTED:
        expectation = pytest.raises(NotEmulatedError, match=r"\w+")
    elif path in REFUSED_BY_CUDA_TOO:
        expectation = pytest.raises(RuntimeError, match=REFUSED_BY_CUDA_TOO[path])
    with expectation:
        result = function(*arguments_for(path, function))
        if hasattr(result, "__enter__"):
            with result:
                assert torch.ones(1, device="cuda").is_cuda


def test_no_native_function_is_left():
    assert len(CALLABLES) > 190
    native = [name for name, value in vars(torch._C).items() if isinstance(value, types.BuiltinFunctionType)]
    assert [name for name in native if re.match("_(cuda|nccl|gds)_", name)] == []


def test_settings_are_remembered():
    torch.backends.cudnn.benchmark_limit = 3
    with torch.backends.cudnn.flags(benchmark_limit=5):
        assert torch.backends.cudnn.benchmark_limit == 5
    assert torch.backends.cudnn.benchmark_limit == 3
    backend.cufft_plan_cache[1].max_size = 7
    backend.cufft_plan_cache.clear()
    assert [(backend.cufft_plan_cache[gpu].max_size, backend.cufft_plan_cache[gpu].size) for gpu in (0, 1)] == [
        (4096, 0),
        (7, 0),
    ]
    assert backend.preferred_linalg_library("cusolver").name == "Cusolver"
    assert backend.preferred_blas_library("cublaslt").name == "Cublaslt"


def test_raw_memory_is_counted():
    before = torch.cuda.memory_allocated(1)
    address = torch.cuda.caching_allocator_alloc(1024, 1)
    assert torch.cuda.memory_allocated(1) == before + 1024
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated(1) == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)


def test_legacy_sparse_types():
    indices, values = torch.tensor([[1]], device=1), torch.ones(1, device=1)
    made = torch.cuda.sparse.FloatTensor(indices, values, (2,))
    assert (made.to_dense() + values).tolist() == [1, 2]
    assert [isinstance(tensor, torch.cuda.sparse.FloatTensor) for tensor in (made, made.cpu())] == [True, False]


def test_streams_and_events_by_their_handles():
    stream = torch.cuda.Stream(1)
    assert torch.cuda.ExternalStream(stream.cuda_stream, 1) == stream
    event = torch.cuda.Event(interprocess=True)
    assert torch.cuda.Event.from_ipc_handle(1, event.ipc_handle()).device == torch.device(1)


def test_collectives_within_a_process():
    tensors, halves, wholes = on_each_gpu(), on_each_gpu(2), on_each_gpu(8)
    nccl.all_gather(tensors, wholes)
    nccl.reduce_scatter(tensors, halves)
    nccl.all_reduce(tensors)
    assert wholes[1].tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    assert [half.tolist() for half in halves] == [[10, 12], [14, 16]]
    assert [(tensor.get_device(), tensor.tolist()) for tensor in tensors] == [(gpu, [10, 12, 14, 16]) for gpu in (0, 1)]
    nccl.broadcast(halves, root=1)
    assert halves[0].tolist() == [14, 16]
    with pytest.raises(RuntimeError, match="unique devices"):
        nccl.all_reduce([tensors[0], tensors[0]])


@pytest.mark.skipif(not hasattr(torch.cuda, "MemPoolContext"), reason="newer releases of torch lack it")
def test_a_pool_is_active_while_its_context_lives():
    pool = torch.cuda.MemPool()
    context = torch.cuda.MemPoolContext(pool)
    assert torch.cuda.MemPoolContext.active_pool() is pool
    del context
    assert torch.cuda.MemPoolContext.active_pool() is None
