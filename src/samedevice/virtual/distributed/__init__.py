"""NCCL, played by gloo on loopback, and a record of what each rank is waiting for."""

import torch


def leave() -> None:
    """Call it as the process ends."""
    if torch.distributed.is_available():
        from samedevice.virtual.distributed import groups

        groups.leave()


def install() -> None:
    if torch.distributed.is_available():
        from samedevice.virtual.distributed import backend, ddp, dtensor, groups

        for part in (backend, groups, ddp, dtensor):
            part.install()
