"""Liger's kernels are written in Triton, and run in its interpreter."""

from samedevice.events.terms import Unsupported
from samedevice.job.library import Library

LIBRARY = Library(
    runs=True,
    unsupported=Unsupported("Liger", "install it, which needs Linux, or rehearse without use_liger_kernel"),
    is_framework=True,
)
