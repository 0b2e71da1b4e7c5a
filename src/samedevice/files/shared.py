"""The paths that a rehearsal may change for good: download caches, and what is no file of the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

_VARIABLES = """HF_HUB_CACHE HUGGINGFACE_HUB_CACHE TRANSFORMERS_CACHE HF_XET_CACHE HF_MODULES_CACHE TORCH_EXTENSIONS_DIR
    TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PIP_CACHE_DIR KAGGLEHUB_CACHE NLTK_DATA TIKTOKEN_CACHE_DIR"""
_IN_HUGGING_FACE = ("hub", "xet", "modules", "assets", os.path.join("datasets", "downloads"))
_IN_CACHE = ("torch_extensions", "pip", "kagglehub", "clip", "whisper", "matplotlib")
# Hub caches may be anywhere, and are known by their layout.
_NAMES = re.compile(r"[\\/](__pycache__|\.locks|torchinductor_[^\\/]*|(models|datasets|spaces)--[^\\/]+)([\\/]|$)")
_DEVICES = re.compile(r"/(proc|sys|dev(?!/shm/))/|\\\\\.\\")


class SharedPaths:
    def __init__(self, others: Iterable[str]) -> None:
        self._others = list(others)

    def _roots(self) -> list[str]:
        """Read each time, since a script may set HF_HOME itself."""
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        hugging_face = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
        roots = [
            *self._others,
            *filter(None, map(os.environ.get, _VARIABLES.split())),
            *(os.path.join(hugging_face, name) for name in _IN_HUGGING_FACE),
            *(os.path.join(cache, name) for name in _IN_CACHE),
            os.path.join(os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub"),
            "~/nltk_data",
        ]
        return [os.path.join(os.path.realpath(os.path.expanduser(root)), "") for root in roots]

    def __contains__(self, path: str) -> bool:
        if _NAMES.search(path) or _DEVICES.match(path):
            return True
        return os.path.join(path, "").startswith(tuple(self._roots()))

    def leads_to_one(self, path: str) -> bool:
        """Whether it is a folder above a cache, such as ~/.cache on a new machine."""
        return any(root.startswith(os.path.join(path, "")) for root in self._roots())
