"""Rehearse PyTorch jobs on virtual GPUs, and run them on real ones without the usual traps."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.dropins.accelerator import Accelerator as Accelerator
    from samedevice.dropins.data_parallel import DataParallel
    from samedevice.dropins.loader import DataLoader
    from samedevice.dropins.moving import to_device
    from samedevice.dropins.wrappers import unwrap

__version__ = "0.1.0"
__all__ = ["DataLoader", "DataParallel", "to_device", "unwrap"]  # Accelerator needs an extra, which `*` must not

# Imported at first use: the command itself never needs torch.
_HOMES = {
    "Accelerator": "dropins.accelerator",
    "DataLoader": "dropins.loader",
    "DataParallel": "dropins.data_parallel",
    "to_device": "dropins.moving",
    "unwrap": "dropins.wrappers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samedevice' has no attribute '{name}'")
    try:
        return getattr(importlib.import_module(f"samedevice.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "accelerate":
            raise
        raise ImportError("samedevice.Accelerator needs Accelerate: pip install accelerate") from error
