"""Keeps the commands that this process starts inside the rehearsal, and reports how they end."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import weakref
from collections.abc import Mapping
from typing import Any

from samedevice import environment, system
from samedevice.events.processes import CommandFailed, Ended
from samedevice.events.sites import Site
from samedevice.files.journal import is_within
from samedevice.job import library
from samedevice.job.frames import caller
from samedevice.job.hooks import after, around, listen
from samedevice.job.processes import real_gpus
from samedevice.job.state import job

_ENV_POSITION = 6  # among the arguments of Popen._execute_child, on every system
_ENDING = {*system.STOP_SIGNALS, getattr(signal, "SIGKILL", signal.SIGTERM)}


class _Inherited(dict[str, str]):
    """The variables that attached this process, in case the program clears its environment."""


class _Started(weakref.WeakKeyDictionary[Any, tuple[Site | None, bool]]):
    """For each command that the user's own code started: the line, and whether it hides the error output."""


def _with_our_variables(chosen: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    given = os.environ if chosen is None else chosen
    if environment.FOLDER in given or os.fsencode(environment.FOLDER) in (chosen or ()):
        return chosen
    ours = environment.ours() if environment.FOLDER in os.environ else job.lasting[_Inherited]
    return {**given, **ours, **(library.tracker_switches() if ours.get(environment.COMMAND) else {})}


def _with_stand_in(command: Any) -> Any:
    """Without a shell, Windows looks only for an .exe, and first in its own folder, where the real nvidia-smi is."""
    is_list = isinstance(command, list | tuple)
    if not command or not (is_list or isinstance(command, str)):
        return command
    program, *rest = command if is_list else command.split(" ", 1)
    name = os.path.basename(os.fsdecode(program)).lower().removesuffix(".exe")
    found = shutil.which(f"{name}.bat")
    if not (found and os.environ.get(environment.FOLDER) and is_within(found, os.environ[environment.FOLDER])):
        return command
    words = [os.environ[system.PYTHON], *environment.stand_in(name)]
    return [*words, *rest] if is_list else " ".join([subprocess.list2cmdline(words), *rest])


def _text(command: Any) -> str:
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    return " ".join(map(os.fsdecode, words))


def _on_started(result: None, child: Any, /, *args: Any, **kwargs: Any) -> None:
    site, via = caller()
    if site and via.partition(".")[0] in ("subprocess", "os", "asyncio"):
        job.lasting[_Started][child] = site, kwargs.get("stderr") is not None


def _on_status(status: int | None, child: Any, /, *args: Any, **kwargs: Any) -> None:
    if status and (started := job.lasting[_Started].pop(child, None)):
        text = _text(child.args)
        status = system.status_of_command(text, status) if isinstance(child.args, str) else status
        job.emit(CommandFailed(text, status, started[0], child.pid, silenced=started[1]))


def _watch_subprocess() -> None:
    @around(subprocess.Popen, "_execute_child")
    def execute_child(original: Any, child: Any, /, *args: Any) -> Any:
        before, (chosen, *rest) = args[:_ENV_POSITION], args[_ENV_POSITION:]
        if system.WINDOWS:
            before = (_with_stand_in(before[0]), *before[1:])
        return original(child, *before, _with_our_variables(real_gpus.for_child(chosen)), *rest)

    after(subprocess.Popen, "__init__")(_on_started)
    for name in ("wait", "poll"):
        after(subprocess.Popen, name)(_on_status)
    for name in ("terminate", "kill"):  # on Windows, these do not go through os.kill
        listen(subprocess.Popen, name)(lambda child: job.emit(Ended(child.pid)))


def _on_system(result: int, command: Any) -> None:
    site, via = caller()
    if result and site and not via:
        text = _text(command)
        job.emit(CommandFailed(text, system.status_of_command(text, system.status_of_shell(result)), site))


def _on_signal(target: int, number: int) -> None:
    if number in _ENDING and target != os.getpid():
        job.emit(Ended(target or -system.process_group()))


def install() -> None:
    @around(os, "execve")
    def execve(original: Any, path: Any, argv: Any, env: Any) -> Any:
        return original(path, argv, _with_our_variables(env))

    job.lasting[_Inherited].update(environment.ours())
    _watch_subprocess()
    after(os, "system")(_on_system)
    listen(os, "kill")(_on_signal)
    if hasattr(os, "killpg"):
        listen(os, "killpg")(lambda group, number: _on_signal(-group, number))
