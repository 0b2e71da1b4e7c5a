"""Runs at the start of every Python process of a rehearsal, from samedevice.pth. It must stay quick to import."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from samedevice import environment, system, versions
from samedevice.cards import Card
from samedevice.events.records import Attached, CannotEmulate
from samedevice.job import exits, gpu_count, library, patching, setup_lines, signals, tracebacks
from samedevice.job.files.guard import Guard, Watcher
from samedevice.job.files.recorder import Recorder
from samedevice.job.files.shared import SharedPaths
from samedevice.job.imports import after_import
from samedevice.job.processes import children, cluster, own, real_gpus, workers
from samedevice.job.state import job


def attach() -> None:
    # A virtual environment reads its .pth files twice, and our own tools are no part of the job.
    if job.is_open or environment.is_stand_in(sys.orig_argv):
        return
    folder = Path(os.environ[environment.FOLDER])
    job.open(folder, debugging=bool(os.environ.get(environment.DEBUG)))
    try:
        _install(folder)
    except Exception as error:  # Python would print it and go on, with the user's files unprotected
        _give_up(f"samedevice could not attach to the job ({error!r}); this is our bug, so please report it.")


def _install(folder: Path) -> None:
    job.rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
    job.cluster_node = environment.node() if os.environ.get(environment.ALLOCATION) else None
    job.emit(Attached())
    own.announce()
    job.debug(f"attached to {sys.orig_argv}")
    gpus, card = int(os.environ[environment.GPUS]), environment.card()
    environment.drop_decoys()
    real_gpus.install()
    watch()
    _watch_files(folder)
    if method := os.environ.get(environment.START_METHOD):
        after_import("multiprocessing", lambda package: _default_to(method, package.context))
    if os.environ.get(environment.EDITS):
        from samedevice.job import sources

        sources.load_edits()
    if os.environ.get(environment.REACH):
        from samedevice.job import reach

        reach.install()
    if os.environ.get(environment.QUICK):
        from samedevice.job.quick import parts as shortcuts

        shortcuts.install()  # first, so that its patches lie beneath those of the observers
    if plan := os.environ.get(environment.EXPERIMENT):
        from samedevice.job.experiment import parts as experiment

        experiment.install(plan)
    if os.environ.get(environment.COMMAND):
        cluster.install(folder)
        gpu_count.install()
    after_import("torch", lambda torch: _emulate(torch, int(os.environ.get(environment.GPUS, gpus)), card))


def watch() -> None:
    """Install everything that needs no torch."""
    system.after_fork(signals.FORKED.send)
    tracebacks.hide_our_frames()
    own.install()
    children.install()
    workers.install()
    exits.watch()
    setup_lines.install()
    library.install()


def _watch_files(folder: Path) -> None:
    chosen = filter(None, os.environ.get(environment.SHARED, "").split(os.pathsep))
    shared = SharedPaths(os.environ.get(environment.WORKING_FOLDER, str(folder)), chosen)
    if run := os.environ.get(environment.JOURNAL):
        Guard(str(folder), shared, Recorder(Path(run))).install()
    else:
        Watcher(str(folder), shared).install()


def _default_to(method: str, context: Any) -> None:
    """Only the default changes, so the program can still call set_start_method."""
    if method not in context._concrete_contexts:
        from samedevice.job.processes import forks

        forks.install()
    context._default_context._default_context = context._concrete_contexts[method]


def _emulate(torch: Any, gpus: int, card: Card) -> None:
    if reason := versions.refusal(torch.__version__):
        _give_up(reason)
    try:
        from samedevice.job import emulator
        from samedevice.job.gpus.cuda import driver

        driver.confine_real_gpus("")
        emulator.install(gpus, card)
    except patching.INCOMPATIBILITIES as error:
        _give_up(f"torch {torch.__version__} is not supported: its internals are not as samedevice expects ({error}).")


def _give_up(reason: str) -> None:
    job.emit(CannotEmulate(reason))
    sys.stdout.flush()
    os._exit(1)  # an exception could be caught, and the job would then go on without GPUs
