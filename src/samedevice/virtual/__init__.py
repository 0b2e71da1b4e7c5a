"""The virtual GPUs. Tensors stay on the host; a label on their storage says where they are meant to be."""

from samedevice.cards import Card
from samedevice.virtual import (
    autograd,
    comm,
    compilers,
    default_device,
    distributed,
    factories,
    generators,
    grouping,
    host_arguments,
    labels,
    legacy_types,
    machine,
    memory,
    mode,
    moves,
    profiler,
    properties,
    runtime,
    sharing,
    storage,
    streams,
    unsupported,
)

_PARTS = (
    labels,
    runtime,
    memory,
    streams,
    generators,
    storage,
    sharing,
    properties,
    grouping,
    moves,
    host_arguments,
    factories,
    default_device,
    legacy_types,
    autograd,
    comm,
    distributed,
    compilers,
    profiler,
    unsupported,
    mode,
)


def install(gpus: int, card: Card, exact_memory: bool = False) -> None:
    """Give this process `gpus` virtual GPUs, for the rest of its life."""
    machine.build(gpus, card)
    for part in _PARTS:
        part.install()
    if exact_memory:
        from samedevice.virtual import exact

        exact.install()
