"""Watches modules, wrappers, loaders and optimizers without changing what they do."""

from samedevice.observe import accelerate, checkpoints, data_parallel, loaders, modules, ranks, relays, silent, usage


def install() -> None:
    for part in (usage, modules, data_parallel, loaders, checkpoints, accelerate, ranks, relays, silent):
        part.install()
