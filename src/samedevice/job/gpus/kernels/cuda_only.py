"""Gives the ops that only CUDA has a kernel for the backend's data.

These kernels lie beneath autograd and the device checks, as CUDA's do, so both treat the op as they would on a GPU.
"""

from __future__ import annotations

import functools
from typing import Any

from samedevice.job.gpus import backend, ops
from samedevice.job.gpus.compat import has_kernel, kernel_library, modes_off, overloads
from samedevice.job.gpus.dispatch.handlers import Function
from samedevice.job.gpus.kernels import out_dtype  # noqa: F401 (it registers its ops)
from samedevice.job.gpus.kernels.layers import AUTOCAST
from samedevice.job.gpus.machine import HOST
from samedevice.job.gpus.ops import Aspect
from samedevice.job.gpus.tensors.labels import label_of, tensors_in


def _run(op: Any, kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    with modes_off(), AUTOCAST.paused():
        if all(label and label.sure and label.gpu == HOST for label in map(label_of, tensors_in(args))):
            raise NotImplementedError(
                f"Could not run '{op.name()}' with arguments from the 'CPU' backend. This could be because the "
                "operator doesn't exist for this backend."
            )
        return kernel(op, *args, **kwargs)


def install() -> None:
    library, key = kernel_library("aten"), backend.current().kernel_keys.highestPriorityTypeId().name
    for rule in ops.rules(Aspect.CUDA_ONLY):
        for op in overloads(rule.name):
            if not has_kernel(op, key):
                library.impl(op, functools.partial(_run, op, rule.function), key)
