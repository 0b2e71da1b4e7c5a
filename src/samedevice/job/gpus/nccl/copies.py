"""C++ often communicates copies of the program's tensors. These carry no label, so the originals' devices count."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samedevice.job.gpus.compat import C, kernel_library, modes_off
from samedevice.job.gpus.nccl import reductions
from samedevice.job.gpus.tensors.labels import label_of, tensors_in

_FUNCTIONAL = """all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ broadcast broadcast_
    all_to_all_single all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced
    reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced isend irecv batch_p2p_ops"""


class _Thread(threading.local):
    originals: tuple[Tensor, ...] = ()


_thread = _Thread()


@contextlib.contextmanager
def on_behalf_of(tensors: list[Tensor]) -> Iterator[None]:
    """C++ is about to communicate copies of these tensors."""
    before, _thread.originals = _thread.originals, tuple(tensors)
    try:
        yield
    finally:
        _thread.originals = before


def originals(tensors: list[Tensor]) -> list[Tensor]:
    """Replace each copy in one argument of a collective with the tensor that it was made from."""
    known = _thread.originals
    if not known:
        return tensors
    sources = known if len(known) == len(tensors) else known[:1] * len(tensors)
    return [tensor if label_of(tensor) else source for tensor, source in zip(tensors, sources, strict=True)]


def _functional(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = dict(zip((entry.name for entry in op._schema.arguments), args, strict=False))
    with modes_off(), on_behalf_of(tensors_in(args)), reductions.asking(values.get("reduce_op")):
        return op.redispatch(keys.remove(C.DispatchKey.BackendSelect), *args, **kwargs)


def install() -> None:
    library = kernel_library("_c10d_functional")
    for name in _FUNCTIONAL.split():
        if packet := getattr(torch.ops._c10d_functional, name, None):
            library.impl(name, functools.partial(_functional, packet.default), "BackendSelect", with_keyset=True)
