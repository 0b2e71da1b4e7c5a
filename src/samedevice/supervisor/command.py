"""Turns what the user typed into a command that can start, or says in one sentence why it cannot."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from samedevice import ipynb, system
from samedevice.slurm.options import SlurmError
from samedevice.supervisor import cluster

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?", re.IGNORECASE)
_PROBE = "import importlib.util as u; print(*(n for n in ('samedevice', 'torch') if not u.find_spec(n)))"


class UsageError(ValueError):
    """The user gave a wrong command or option. The message is one sentence that is shown without a traceback."""


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def resolve(words: Sequence[str]) -> list[str]:
    """Return the command line to start. A script or a notebook gets the program that runs it put in front."""
    try:
        if stand_in := cluster.redirected(words):
            return stand_in
    except SlurmError as error:
        raise UsageError(f"Cannot rehearse the SLURM job: {error}.") from error
    program, *arguments = words
    if program.endswith(".py"):
        program, arguments = sys.executable, list(words)
    elif program.lower().endswith(".ipynb"):
        _check_notebook(program, arguments)
        program, arguments = sys.executable, ["-m", "samedevice.job.cells", program]
    elif program.endswith(".sh") and os.path.isfile(program):
        runnable = not system.WINDOWS and os.access(program, os.X_OK) and Path(program).read_bytes().startswith(b"#!")
        program, arguments = (os.path.abspath(program), arguments) if runnable else ("bash", list(words))

    path = shutil.which(program)
    if path is None:
        problem = "is not executable" if os.path.exists(program) else "was not found"
        raise UsageError(f"The command '{program}' {problem}.")
    if is_python(path):
        _check_python(path, arguments)
    return [path, *arguments]


def _check_notebook(file: str, arguments: list[str]) -> None:
    if arguments:
        raise UsageError(f"A notebook takes no arguments, and samedevice's options go before it: '{arguments[0]}'.")
    try:
        data = Path(file).read_bytes()
        language, _ = ipynb.language(data), ipynb.code_cells(data)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the notebook '{file}': {getattr(error, 'strerror', error)}.") from error
    if not language.lower().startswith("python"):
        raise UsageError(f"The notebook '{file}' is written in {language}, not in Python.")


def _check_python(python: str, arguments: list[str]) -> None:
    script = next((word for word in arguments if word in ("-m", "-c") or not word.startswith("-")), "")
    if script.endswith(".py") and not os.path.isfile(script):
        raise UsageError(f"The script '{script}' does not exist.")

    if os.path.dirname(os.path.abspath(python)) == os.path.dirname(sys.executable):
        missing = [] if importlib.util.find_spec("torch") else ["torch"]
    else:
        probe = subprocess.run([python, "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        missing = probe.stdout.split()
    if "samedevice" in missing:
        raise UsageError(f"samedevice is not installed in {python}: install it there, beside the job's torch.")
    if "torch" in missing and script.endswith(".py") and "torch" in Path(script).read_text("latin-1"):
        raise UsageError(f"torch is not installed in {python}: install samedevice in the environment of the job.")
