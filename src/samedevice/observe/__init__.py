"""Watches modules, wrappers, loaders and optimizers without changing what they do."""

from samedevice.observe import accelerate, checkpoints, data_parallel, loaders, modules, ranks, relays, silent, usage
from samedevice.patching import attempt


def install() -> None:
    for part in (usage, modules, data_parallel, loaders, checkpoints, accelerate, ranks, relays, silent):
        attempt(part.__name__, part.install)
