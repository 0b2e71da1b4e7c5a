"""The virtual GPUs. Tensors stay on the host; a label on their storage says where they are meant to be."""

from samedevice.patching import attempt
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


def install(exact_memory: bool = False) -> None:
    """Make torch see the machine that `driver.start` has built, until the patches are undone."""
    for part in _PARTS:
        attempt(part.__name__, part.install)
    if exact_memory:
        from samedevice.virtual import exact

        exact.install()
