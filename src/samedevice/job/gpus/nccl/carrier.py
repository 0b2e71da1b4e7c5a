"""The gloo groups that carry NCCL's data."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import tempfile
import threading
import time
from typing import Any

from samedevice import environment
from samedevice.events.terms import Unsupported
from samedevice.job.errors import not_emulated
from samedevice.job.gpus.compat import RELEASE
from samedevice.job.gpus.nccl.compat import native

_FOR_EVER = datetime.timedelta(days=7)  # a rank on a CPU may be slow; hangs are found by other means
_NO_GLOO = Unsupported(
    "NCCL with this build of torch, whose gloo does not start", "install another release, such as 2.7"
)
_GREETS = (2, 8) <= RELEASE < (2, 11)
_GREETING = re.compile(rb"\[Gloo\] Rank \d+ is connected to .*\n")


def _options() -> Any:
    chosen = native.ProcessGroupGloo._Options()
    try:
        chosen._devices = [native.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    except RuntimeError as error:  # as in torch 2.9 for Windows
        raise not_emulated(_NO_GLOO) from error
    chosen._timeout, chosen._threads = _FOR_EVER, 1
    return chosen


def _private_store() -> Any:
    if hasattr(native, "HashStore"):
        return native.HashStore()
    # Windows has none, and a TCPStore would open a port.
    folder = tempfile.mkdtemp(dir=os.environ.get(environment.FOLDER))
    return native.FileStore(os.path.join(folder, "store"), 1)


def idle(rank: int, size: int) -> tuple[Any, ...]:
    """Make the arguments of a gloo group that waits for no other rank.

    Newer releases ask the group for its rank, and allow it to stay unconnected.
    """
    chosen = _options()
    if hasattr(chosen, "enable_reconfigure"):
        chosen.enable_reconfigure = True
    else:
        rank, size = 0, 1
    return _private_store(), rank, size, chosen


def connect(store: Any, prefix: str, rank: int, size: int) -> Any:
    """Connect a gloo group. This returns once every member has called it."""
    clones = hasattr(store, "clone")
    store = native.PrefixStore(prefix, store.clone() if clones else store)
    if clones:
        store.set_timeout(_FOR_EVER)
    if _GREETS or not clones:  # wait here, because gloo would wait while it holds stdout or the program's store
        store.set(f"here/{rank}", "")
        while not store.check([f"here/{other}" for other in range(size)]):
            time.sleep(0.005)
    with without_greeting:
        return native.ProcessGroupGloo(store, rank, size, _options())


class _StdoutFilter:
    """Groups connect on several threads, so the first to enter diverts stdout and the last to exit restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._caught, self._stdout = tempfile.TemporaryFile(), os.dup(1)
                os.dup2(self._caught.fileno(), 1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                os.dup2(self._stdout, 1)
                with self._caught, open(self._stdout, "wb") as stdout:
                    self._caught.seek(0)
                    stdout.write(_GREETING.sub(b"", self._caught.read()))


# Some releases print a line when a gloo group connects, which NCCL would not. All other output is passed on.
without_greeting = _StdoutFilter() if _GREETS else contextlib.nullcontext()
