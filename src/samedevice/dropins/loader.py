"""samedevice.DataLoader."""

from __future__ import annotations

import multiprocessing
from typing import Any, TypeVar

import torch.utils.data

from samedevice.dropins.workers import WorkerContext

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with workers that start under spawn without a main guard, in a notebook, and with lambdas."""

    # All of it is in the context, which survives when Accelerate or Lightning rebuilds the loader.
    @property
    def multiprocessing_context(self) -> Any:
        return self._context if self.num_workers else None

    @multiprocessing_context.setter
    def multiprocessing_context(self, chosen: Any) -> None:
        stock: Any = torch.utils.data.DataLoader.multiprocessing_context
        stock.fset(self, chosen)  # for its checks
        context = stock.fget(self)
        if context is None or type(context).__module__ == multiprocessing.context.__name__:
            context = WorkerContext(context and context.get_start_method())
        self._context = context
