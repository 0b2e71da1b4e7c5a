"""Follows a command that has started, until it ends or must be stopped."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from samedevice.events import log
from samedevice.events.cluster import GpusProvided, ScriptStarted
from samedevice.events.host import HostMemoryShort
from samedevice.events.job import Job, Stop
from samedevice.events.processes import ProcessBegan
from samedevice.events.records import Usage
from samedevice.supervisor import processes, shell
from samedevice.supervisor.census import Census
from samedevice.supervisor.deadlock import DeadlockWatch
from samedevice.supervisor.files.protection import Protection
from samedevice.supervisor.host_memory.watch import HostWatch
from samedevice.supervisor.progress import Progress
from samedevice.supervisor.rendezvous import RendezvousWatch
from samedevice.supervisor.settings import Settings

_POLL_S = 0.1
_GRACE_S = 2.0  # the time that the program gets to handle Ctrl-C itself


class Follower:
    def __init__(self, child: subprocess.Popen[bytes], folder: Path, settings: Settings, started: float) -> None:
        self.job = Job(settings.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"), settings.quick, settings.memory, started)
        self.job.shapes_only = settings.shapes_only
        self._child, self._reader = child, log.Reader(folder)
        self._shortages: list[HostMemoryShort] = []
        self._watch = HostWatch(lambda: processes.belonging_to(folder), settings.host_memory, self._shortages.append)

    def close(self) -> None:
        self._watch.close()

    def follow(
        self,
        signals: list[int],
        deadline: float,
        protection: Protection | None,
        is_measured: Callable[[Job], bool] | None,
    ) -> None:
        """Collect the job's events, and return once it has ended or `job.stopped` says why it must."""
        job, child, reader, shortages = self.job, self._child, self._reader, self._shortages
        deadlocks, progress, census = DeadlockWatch(processes.is_running), Progress(), Census(reader.folder)
        rendezvous = RendezvousWatch(reader.folder)
        waiter = threading.Thread(target=child.wait, daemon=True)  # a wait with a timeout would notice the end late
        waiter.start()
        while True:
            waiter.join(_POLL_S)
            news = reader.new_events()
            job.events += news + census.update(news)
            progress.update(job)
            if protection:
                protection.beat()
            if signals:
                waiter.join(_GRACE_S)
                job.stopped = Stop.INTERRUPT
            elif shortages:
                job.stopped = Stop.HOST_MEMORY
                job.events.append(shortages[0])
            elif child.returncode is not None and (child.returncode or not census.waits_for_background(job)):
                job.exit_code = child.returncode
                return
            elif stuck := deadlocks.update(news):
                job.stopped, job.deadlock, job.vanished = Stop.DEADLOCK, stuck, deadlocks.vanished
            elif rendezvous.is_stuck(news):
                job.stopped = Stop.RENDEZVOUS
            elif news and is_measured and is_measured(job):
                job.stopped = Stop.MEASURED
            elif time.monotonic() > deadline:
                job.stopped = Stop.TIMEOUT
            elif child.returncode is not None:
                time.sleep(_POLL_S)
            if job.stopped:
                return

    def gather_the_rest(self, command: list[str]) -> None:
        """Add the last events, and what the shell saw. No process of the job may be left."""
        job, last = self.job, [*self._reader.new_events(), *shell.events(self._reader.folder)]
        job.events = sorted([*job.events, *last], key=lambda event: event.time)
        for script in dict.fromkeys([tuple(command), *(event.command for event in job.all(ScriptStarted))]):
            job.events += shell.read_script(script, job.all(ProcessBegan))
        job.gpus = _gpus_in_the_end(job)


def _gpus_in_the_end(job: Job) -> int:
    """A script may also use GPUs outside its SLURM jobs."""
    provided = [event.count for event in job.all(GpusProvided)]
    used = [gpu + 1 for usage in job.all(Usage) for gpu in usage.peak_bytes]
    return max(provided + used) if provided else job.gpus
