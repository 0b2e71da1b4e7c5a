"""Libraries that open files in C++ or Rust, where Python raises no audit event. These raise one for them."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from samedevice.patching import after_import, around

EVENT = "samedevice.write"
# The module, the function in it, and the position and name of the path among its arguments.
_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name"),
    ("torch", "_C.ScriptModule.save", 1, "filename"),
    ("torch", "_C.ScriptFunction.save", 1, "filename"),
    ("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("h5py", "File.__init__", 1, "name"),
    ("cv2", "imwrite", 0, "filename"),
)


def _announce(position: int, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = args[position] if position < len(args) else kwargs.get(name)
    also_reads = original.__qualname__ == "File.__init__"
    mode = kwargs.get("mode", args[2] if len(args) > 2 else "r") if also_reads else "w"
    if isinstance(path, str | os.PathLike) and mode != "r":
        sys.audit(EVENT, path)
    return original(*args, **kwargs)


def _patch(function: str, position: int, name: str, owner: Any) -> None:
    *steps, last = function.split(".")
    for step in steps:
        owner = getattr(owner, step, None)
    if hasattr(owner, last):
        around(owner, last)(functools.partial(_announce, position, name))


def install() -> None:
    for module, function, position, name in _WRITERS:
        after_import(module, functools.partial(_patch, function, position, name))
