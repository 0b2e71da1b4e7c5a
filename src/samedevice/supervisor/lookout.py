"""Reads the events of an open GpuSession and ends deadlocked ranks, as following.py does for `samedevice run`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from samedevice.events import log
from samedevice.events.ranks import Deadlocked
from samedevice.events.records import Event
from samedevice.supervisor import processes
from samedevice.supervisor.deadlock import DeadlockWatch

_POLL_S = 0.2


class Lookout:
    def __init__(self, folder: Path, abandon_own_waits: Callable[[], None]) -> None:
        """This process may be one of the deadlocked ranks.

        In that case the callback is called instead of killing it.
        """
        self._abandon_own_waits = abandon_own_waits
        self._reader, self._deadlocks = log.Reader(folder), DeadlockWatch(processes.is_running)
        self._events: list[Event] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="samedevice-lookout", daemon=True)
        self._thread.start()

    def take(self) -> list[Event]:
        """Return the events that have arrived since the last call."""
        self.look()
        with self._lock:
            taken, self._events = self._events, []
        return taken

    def look(self) -> None:
        with self._lock:
            news = self._reader.new_events()
            self._events += news
            if stuck := self._deadlocks.update(news):
                self._end(Deadlocked(stuck, self._deadlocks.vanished))
                self._deadlocks = DeadlockWatch(processes.is_running)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            self.look()

    def _end(self, deadlock: Deadlocked) -> None:
        import psutil

        log.append_beside(deadlock.ranks[0].pid, self._reader.folder, deadlock)
        pids = {rank.pid for rank in deadlock.ranks}
        if os.getpid() in pids:
            self._abandon_own_waits()
        for pid in pids - {os.getpid()}:
            with contextlib.suppress(psutil.Error):
                psutil.Process(pid).kill()
