"""Collects every rank's results, and leaves out the samples that were added to even out the batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather, gather_object
from torch import Tensor

from samedevice.dropins.containers import leaves, map_leaves, members, rebuilt
from samedevice.dropins.merging import pad_alike

# From each rank's number of rows to the (rank, start, stop) of the pieces that make up the result.
Selection = Callable[[list[int]], list[tuple[int, int, int]]]


class _Slot:
    """Stands for a tensor while the rest of a result travels by pickle."""

    __slots__ = ("dtype", "on_host", "shape", "start", "stop")

    def __init__(self, tensor: Tensor, start: int) -> None:
        self.shape, self.dtype, self.on_host = tuple(tensor.shape), tensor.dtype, tensor.device.type == "cpu"
        self.start, self.stop = start, start + tensor.nbytes


def from_every_rank(data: Any, device: torch.device) -> list[Any]:
    """The tensors go in one buffer, so ranks whose results differ in form still make the same collectives."""
    chunks: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        slot = _Slot(leaf, sum(map(len, chunks)))
        chunks.append(leaf.new_empty(leaf.numel(), device=device).copy_(leaf.detach().reshape(-1)).view(torch.uint8))
        return slot

    outline = map_leaves(take, data)
    size = sum(map(len, chunks))
    outlines, sizes = zip(*gather_object([(outline, size)]), strict=True)
    padding = torch.zeros(max(*sizes, 1) - size, dtype=torch.uint8, device=device)
    buffers = gather(torch.cat([*chunks, padding])).view(len(sizes), -1)

    def restore(buffer: Tensor, leaf: Any) -> Any:
        if not isinstance(leaf, _Slot):
            return leaf
        tensor = buffer[leaf.start : leaf.stop].clone().view(leaf.dtype).view(leaf.shape)
        return tensor.cpu() if leaf.on_host else tensor

    return [
        map_leaves(lambda leaf, buffer=buffer: restore(buffer, leaf), outline)  # type: ignore[misc]
        for outline, buffer in zip(outlines, buffers, strict=True)
    ]


def everything(rows: list[int]) -> list[tuple[int, int, int]]:
    return [(rank, 0, count) for rank, count in enumerate(rows)]


@dataclass
class LastBatch:
    """Each rank has `share` samples. Counted across the ranks, only the first `real` are not repeats."""

    share: int
    real: int

    def __call__(self, rows: list[int]) -> list[tuple[int, int, int]]:
        pieces = []
        for rank, count in enumerate(rows):
            own = min(max(self.real - rank * self.share, 0), self.share)
            if 0 < own < self.share and count % self.share:
                warnings.warn(
                    "gather_for_metrics cannot remove the repeated samples of the last batch from a value that has "
                    "no row for each sample, such as a mean. Gather one value a sample instead.",
                    stacklevel=2,
                )
                own = self.share
            pieces.append((rank, 0, count * own // self.share))
        return pieces


@dataclass
class WholePass:
    """The ranks took turns at `batches` batches of `share` samples each, out of `real` samples in all."""

    batches: int
    share: int
    real: int

    def __call__(self, rows: list[int]) -> list[tuple[int, int, int]]:
        if set(rows) != {self.batches * self.share}:
            return everything(rows)  # not one row for each sample of that pass
        pieces = []
        for turn, first in enumerate(range(0, self.real, self.share)):
            batch, rank = divmod(turn, len(rows))
            pieces.append((rank, batch * self.share, batch * self.share + min(self.share, self.real - first)))
        return pieces


def _is_list_of_samples(parts: Sequence[Any]) -> bool:
    """As in Accelerate, a list of tensors is several results, and any other list has one item a sample."""
    if not all(type(part) is list or (type(part) is tuple and all(isinstance(x, str) for x in part)) for part in parts):
        return False
    return len(set(map(len, parts))) > 1 or not all(isinstance(leaf, Tensor) for leaf in leaves(list(parts)))


def join(parts: Sequence[Any], select: Selection, pad_index: int, as_objects: bool = False) -> Any:
    first = parts[0]
    if as_objects or _is_list_of_samples(parts):
        lists = [list(part) if isinstance(part, list | tuple) else [part] for part in parts]
        return [item for rank, start, stop in select(list(map(len, lists))) for item in lists[rank][start:stop]]
    if isinstance(first, bool | int | float):
        exact = torch.float64 if any(isinstance(part, float) for part in parts) else None
        return join([torch.tensor(part, dtype=exact) for part in parts], select, pad_index)
    if type(first).__module__ == "numpy":
        return join([torch.as_tensor(part) for part in parts], select, pad_index).numpy()
    if isinstance(first, Tensor):
        tensors = [torch.atleast_1d(part.detach()).to(first.device) for part in parts]
        pieces = [tensors[rank][start:stop] for rank, start, stop in select(list(map(len, tensors)))]
        return torch.cat(pad_alike([piece for piece in pieces if len(piece)] or pieces[:1], pad_index))
    columns = [members(part) or {} for part in parts]
    if not any(columns):
        return first if first is None or members(first) is not None else join(parts, select, pad_index, True)
    if any(column.keys() != columns[0].keys() for column in columns):
        keys = " against ".join(dict.fromkeys(str(list(column)) for column in columns))
        raise ValueError(f"gather_for_metrics needs the same keys on every rank, and got {keys}.")
    return rebuilt(first, {key: join([column[key] for column in columns], select, pad_index) for key in columns[0]})
