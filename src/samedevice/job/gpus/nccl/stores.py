"""PyTorch for Windows lacks the backend that TCPStore uses by default, so there torchrun would fail at its start."""

from __future__ import annotations

from typing import Any

from samedevice.job.gpus.nccl.compat import native
from samedevice.job.hooks import around


def _connect(original: Any, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(store, *args, **kwargs)
    except RuntimeError as error:
        if "without libuv" not in str(error):
            raise
    return original(store, *args, **kwargs | {"use_libuv": False})


def install() -> None:
    around(native.TCPStore, "__init__")(_connect)
