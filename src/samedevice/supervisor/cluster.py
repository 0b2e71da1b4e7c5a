"""Puts the stand-ins for SLURM in the place of the real commands, so that a rehearsal never reaches a cluster."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from samedevice import environment, system
from samedevice.slurm import allocation, options, script, submission

_ON_A_NODE = ("hostname", "module", "ml")
_SHELL = re.compile(r"(ba|da|z|k)?sh(\.exe)?")


def _stand_in(*words: str) -> list[str]:
    return [sys.executable, "-m", environment.SLURM, *words]


def _script_position(words: Sequence[str]) -> int | None:
    """Find the script in `job.sh` or in `bash -x job.sh`."""
    if not _SHELL.fullmatch(os.path.basename(words[0])):
        return None if words[0].endswith(".py") else 0
    for position, word in enumerate(words[1:], 1):
        if re.fullmatch(r"-[a-z]*[cs][a-z]*", word):
            return None
        if not word.startswith(("-", "+")) and not re.fullmatch(r"[-+][a-z]*[oO]", words[position - 1]):
            return position
    return None


def redirected(words: Sequence[str]) -> list[str] | None:
    """Return the command that rehearses a command of SLURM or a batch script. Raise SlurmError if it is wrong."""
    program = os.path.basename(words[0])
    if program in ("sbatch", "salloc", "srun"):
        given, rest = options.parse(program, words[1:])
        if program != "sbatch":
            allocation.shape_of(given)
        elif rest or "wrap" in given:
            submission.of_sbatch(given, rest).check()
        return _stand_in("command", program, *words[1:])
    if program in environment.SLURM_COMMANDS:
        return _stand_in(program, *words[1:])
    position = _script_position(words)
    if position is None or not os.path.isfile(words[position]) or not script.has_directives(words[position]):
        return None
    text = script.Script.read(words[position])
    if not position and not text.text.startswith("#!"):
        position, words = 1, ["bash", *words]
    submission.of_script(text, {}, words[:position] or text.interpreter(), []).check()
    return _stand_in("script", str(position), *words)


def variables(folder: Path, path: str) -> dict[str, str]:
    """Write the stand-ins. They are on the PATH only if the real ones are, since programs look there for a cluster."""
    for kind, names in (("slurm", environment.SLURM_COMMANDS), ("node", _ON_A_NODE)):
        environment.tools(folder, kind).mkdir()
        for name in names:
            system.write_launcher(environment.tools(folder, kind), name, environment.stand_in(name))
    # A real command that is reached in another way reads this file, and finds no controller in it.
    configuration = folder / "slurm.conf"
    configuration.write_text("# A rehearsal by samedevice has no cluster.\n")
    has_slurm = any(shutil.which(name, path=path) for name in environment.SLURM_COMMANDS)
    return {
        "PATH": os.pathsep.join([str(environment.tools(folder, "slurm")), path]) if has_slurm else path,
        "SLURM_CONF": str(configuration),
        # Reruns get the same ids. Lightning takes its port from the last four digits.
        environment.FIRST_JOB: str(1_000_000 + os.getpid() * 10 % 1_000_000),
    }
