"""The folder that holds each run's journal and files. Unlike a temporary folder, it survives a restart."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from samedevice import system

VARIABLE = "SAMEDEVICE_HOME"
_KEPT_RUNS, _KEPT_S = 20, 7 * 24 * 3600


def folder() -> Path:
    return Path(os.path.realpath(os.environ.get(VARIABLE) or system.state_folder() / "samedevice"))


@contextlib.contextmanager
def locked(home: Path) -> Iterator[None]:
    """Held while any rehearsal saves or restores, so that two never do so at once."""
    with open(home / "lock", "ab") as file:
        system.lock(file)
        yield


def runs(home: Path) -> list[Path]:
    return sorted(home.glob("run-*"))


def prune(home: Path) -> None:
    """Delete old runs. One that still has a journal holds originals, and stays."""
    finished = [run for run in runs(home) if not (run / "journal").exists()]
    for age, run in enumerate(reversed(finished)):
        if age >= _KEPT_RUNS or time.time() - run.stat().st_mtime > _KEPT_S:
            shutil.rmtree(run, ignore_errors=True)
