"""Tensors that Accelerator.prepare() hands back as they were."""

from __future__ import annotations

from typing import Any

from samedevice.observe.loaders import set_origin
from samedevice.patching import after_import, around
from samedevice.virtual.compat import modes_off
from samedevice.virtual.handlers import Function
from samedevice.virtual.labels import label_here
from samedevice.virtual.machine import HOST


def _watch(module: Any) -> None:
    @around(module.Accelerator, "prepare")
    def prepare(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with modes_off():
            set_origin(result, label_here(HOST, "prepared"))
        return result


def install() -> None:
    after_import("accelerate.accelerator", _watch)
