"""Runs the command once on virtual GPUs and returns all that was seen."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from samedevice import environment, system
from samedevice.files import hollow
from samedevice.job import library
from samedevice.supervisor import cluster, processes, shell
from samedevice.supervisor.command import UsageError
from samedevice.supervisor.files import home
from samedevice.supervisor.files.protection import Protection
from samedevice.supervisor.settings import Settings

if TYPE_CHECKING:
    from samedevice.events.job import Job
    from samedevice.report.model import Files


def _variables(settings: Settings, folder: Path, protection: Protection | None, seed: int | None) -> dict[str, str]:
    for_children = environment.for_children(folder, settings.gpus, settings.card)
    return {
        **system.JOB_VARIABLES,
        **os.environ,
        **library.default_variables(),
        **library.tracker_variables(folder),
        **for_children,
        **cluster.variables(folder, for_children["PATH"]),
        **shell.variables(folder),
        environment.GPUS_CHOSEN: "" if "gpus" in settings.defaulted else "1",
        environment.CARD_CHOSEN: "" if "card" in settings.defaulted else "1",
        environment.INHERITED_GPUS: os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        environment.COMMAND: "1",
        environment.MEMORY: str(settings.memory or ""),
        environment.SHAPES_ONLY: "1" if settings.shapes_only else "",
        environment.DEBUG: "1" if settings.debug else "",
        environment.START_METHOD: "spawn" if settings.spawn else "fork" if settings.fork else "",
        environment.QUICK: "1" if settings.quick else "",
        environment.TRACE: "" if seed is None else str(seed),
        environment.JOURNAL: str(protection.run) if protection else "",
        environment.SHARED: os.pathsep.join(settings.shared),
        environment.WORKING_FOLDER: os.path.realpath("."),
    }


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Record stop signals instead of dying of them. The job gets Ctrl-C itself, and we outlive it to report."""
    received: list[int] = []
    wanted = [number for number in system.STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def protecting(settings: Settings, files: list[Files]) -> Iterator[Protection | None]:
    """Protect the user's files for the length of a `with` block, and then add what was put back to `files`."""
    if settings.keep_files and settings.shapes_only:
        raise UsageError("--keep-files does not go with --shapes-only, whose checkpoints would replace real ones.")
    if settings.keep_files:
        yield None
        return
    try:
        protection = Protection()
    except OSError as error:
        raise UsageError(
            f"Cannot keep a journal in {error.filename or home.state()} ({error.strerror}): set SAMEDEVICE_HOME to "
            "another folder, or pass --keep-files."
        ) from error
    try:
        yield protection
    finally:
        files.append(outcome := protection.finish())
        if settings.shapes_only and outcome.folder:
            hollow.delete_among(Path(outcome.folder).rglob("*"))


@contextlib.contextmanager
def rehearsal(
    command: list[str],
    settings: Settings,
    protection: Protection | None,
    signals: list[int],
    seed: int | None = None,
    variables: dict[str, str] | None = None,
    hidden: bool = False,
    is_measured: Callable[[Job], bool] | None = None,
) -> Iterator[Job]:
    """Start the command. The end of the `with` block waits for it, and fills in the Job that was yielded.

    With a seed, the job is traced for compare. A hidden job gets no input, and its output is dropped.
    The job is ended early once `is_measured` holds for it.
    """
    started, clock = time.time(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="samedevice-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if protection:
            protection.watch(folder)
        try:
            stream = subprocess.DEVNULL if hidden else None
            chosen = _variables(settings, folder, protection, seed) | (variables or {})
            child = subprocess.Popen(command, env=chosen, stdin=stream, stdout=stream, stderr=stream, close_fds=False)
        except OSError as error:
            raise UsageError(f"Cannot start '{command[0]}': {error.strerror}.") from error
        job = None
        try:
            # This is imported while the job starts, so that it adds nothing to the total time.
            from samedevice.supervisor.following import Follower

            with contextlib.closing(Follower(child, folder, settings, started)) as follower:
                yield (job := follower.job)
                follower.follow(signals, clock + (settings.timeout or float("inf")), protection, is_measured)
        finally:
            processes.end_all(folder, gently=not (job and job.deadlock))
            child.wait()
        follower.gather_the_rest(command)
    job.seconds = time.monotonic() - clock
    if settings.debug:
        from samedevice.supervisor import debugging

        print(debugging.describe(job), file=sys.stderr, flush=True)
