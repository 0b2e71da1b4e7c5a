"""Hides a machine's real GPUs from every library in the job, while the program goes on seeing its own variable.

Python reads os.environ, which is a copy, and the driver reads the real environment. There, the variable begins with an
index that no GPU has, at which the driver stops reading. The program's value follows it, for a child to recover.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from samedevice import system
from samedevice.job.hooks import around
from samedevice.job.state import job

_NAME, _HIDDEN = "CUDA_VISIBLE_DEVICES", "-1,samedevice"


class _Hiding:
    is_on = False


def for_child(chosen: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """A command gets the program's value, since a shell script may read it. A Python then hides the GPUs itself."""
    return os.environ if chosen is None and job.lasting[_Hiding].is_on else chosen


def install() -> None:
    inherited = os.environ.get(_NAME, "")
    if inherited == _HIDDEN:
        del os.environ[_NAME]
    elif inherited.startswith(f"{_HIDDEN}="):
        os.environ[_NAME] = inherited.partition("=")[2]
    if not system.has_gpu_driver():
        return
    job.lasting[_Hiding].is_on = True
    put, unset = os.putenv, os.unsetenv

    def hide(value: Any) -> None:
        put(_NAME, _HIDDEN if value is None else f"{_HIDDEN}={os.fsdecode(value)}")

    @around(os, "putenv")
    def putenv(original: Any, name: Any, value: Any, /) -> Any:
        return hide(value) if os.fsdecode(name) == _NAME else original(name, value)

    @around(os, "unsetenv")
    def unsetenv(original: Any, name: Any, /) -> Any:
        return hide(None) if os.fsdecode(name) == _NAME else original(name)

    def with_programs_value(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _NAME in os.environ:
            put(_NAME, os.environ[_NAME])
        else:
            unset(_NAME)
        try:
            return original(*args, **kwargs)
        finally:
            hide(os.environ.get(_NAME))

    for name in ("system", "execv"):
        around(os, name)(with_programs_value)
    hide(os.environ.get(_NAME))
