"""The environment variables through which the supervisor passes its settings to the processes of a job."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from samedevice import system
from samedevice.cards import CARDS, Card

FOLDER = "SAMEDEVICE_RUN"  # samedevice.pth does nothing without it
GPUS = "SAMEDEVICE_GPUS"
CARD = "SAMEDEVICE_CARD"
GPUS_CHOSEN = "SAMEDEVICE_GPUS_CHOSEN"  # the user gave the count, so the job cannot change it
CARD_CHOSEN = "SAMEDEVICE_CARD_CHOSEN"
INHERITED_GPUS = "SAMEDEVICE_INHERITED_GPUS"  # CUDA_VISIBLE_DEVICES, as the supervisor got it
MEMORY = "SAMEDEVICE_MEMORY"
SHAPES_ONLY = "SAMEDEVICE_SHAPES_ONLY"
LARGE_FROM = "SAMEDEVICE_LARGE_FROM"  # under --shapes-only: the elements from which a floating-point tensor is hollow
COUNT_MEMORY = "SAMEDEVICE_COUNT_MEMORY"  # for fit: count as --memory does, but keep the card's size
OVERDRAFT = "SAMEDEVICE_OVERDRAFT"  # a GPU that has run out of memory lets the job go on, to see what it needs
START_METHOD = "SAMEDEVICE_START_METHOD"
QUICK = "SAMEDEVICE_QUICK"
SPARED = "SAMEDEVICE_SPARED"  # as JSON: the shortcuts that a run under --quick must not take
TRACE = "SAMEDEVICE_TRACE"  # for compare: the seed of a program that sets none
EXPERIMENT = "SAMEDEVICE_EXPERIMENT"  # in a rerun that explains a failure: its plan, as JSON
EDITS = "SAMEDEVICE_EDITS"  # for fix, as JSON: each edited file's real path, and the file that holds its new text
REACH = "SAMEDEVICE_REACH"  # for fix: the user's lines are counted
HOLLOW_FILES = "SAMEDEVICE_HOLLOW_FILES"  # where no journal is kept, a list of the checkpoints that lack values
JOURNAL = "SAMEDEVICE_JOURNAL"
SHARED = "SAMEDEVICE_SHARED"
WORKING_FOLDER = "SAMEDEVICE_WORKING_FOLDER"
DEBUG = "SAMEDEVICE_DEBUG"
_DECOYS = "SAMEDEVICE_DECOYS"  # for each variable, as JSON: the decoy, and the value that the user had set
COMMAND = "SAMEDEVICE_COMMAND"  # set by `run` and `compare`, and not by `with virtual_gpus()`

FIRST_JOB = "SAMEDEVICE_FIRST_JOB"  # the id of the first SLURM job
ALLOCATION = "SAMEDEVICE_ALLOCATION"  # inside a SLURM job, as JSON: its id and its size
SUBMITTERS = "SAMEDEVICE_SUBMITTERS"  # one to a line: the job's script, after those of the jobs that submitted it
NODE = "SAMEDEVICE_NODE"  # the number of this process's node in that job
GPUS_ALLOCATED = "SAMEDEVICE_GPUS_ALLOCATED"  # that job's options give the count
GPUS_BOUND = "SAMEDEVICE_GPUS_BOUND"  # srun shows this task only its own GPUs

# These modules stand in for other programs, and are no part of the job.
NVIDIA_SMI = "samedevice.job.nvidia_smi"
SLURM = "samedevice.slurm"
TWIN = "samedevice.job.observers.silent.twin"  # it stands in for a fork
SLURM_COMMANDS = ("sbatch", "salloc", "srun", "scancel", "scontrol", "squeue", "sinfo", "sacct")


def is_stand_in(command: Sequence[str]) -> bool:
    return tuple(command[1:3]) in (("-m", NVIDIA_SMI), ("-m", SLURM), ("-m", TWIN))


def stand_in(program: str) -> list[str]:
    """Return the arguments with which Python stands in for a program."""
    return ["-m", NVIDIA_SMI] if program == "nvidia-smi" else ["-m", SLURM, program]


def folder() -> Path:
    return Path(os.environ[FOLDER])


def tools(folder: Path, kind: str) -> Path:
    """Return the folder of one kind of stand-in, which is put on the PATH where they are needed."""
    return folder / f"bin-{kind}"


def node() -> int:
    return int(os.environ.get(NODE) or 0)


def node_name(node: int) -> str:
    """A node is named by a loopback address, which every program can reach without a name server."""
    return f"127.0.0.{node + 1}"


def for_children(folder: Path, gpus: int, card: str) -> dict[str, str]:
    """Return the variables that make a process attach to the run in this folder."""
    programs = tools(folder, "gpu")
    programs.mkdir()
    system.write_launcher(programs, "nvidia-smi", stand_in("nvidia-smi"))
    return {
        "PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)]),
        FOLDER: str(folder),
        system.PYTHON: sys.executable,
        GPUS: str(gpus),
        GPUS_CHOSEN: "1",
        CARD: card,
    }


def ours() -> dict[str, str]:
    """Return those of this process's variables that make a child attach to the same run."""
    names = (name for name in os.environ if name.startswith(("SAMEDEVICE_", "SLURM_CONF")) and name != _DECOYS)
    return {name: os.environ[name] for name in names}


def card() -> Card:
    model = CARDS[os.environ[CARD]]
    return model.with_memory(int(os.environ[MEMORY])) if os.environ.get(MEMORY) else model


def with_decoys(decoys: dict[str, str]) -> dict[str, str]:
    """Return these variables, with one more that records the user's values which they hide."""
    hidden = {name: (decoy, os.environ.get(name, "")) for name, decoy in decoys.items()}
    return {**decoys, _DECOYS: json.dumps(hidden)}


def behind_decoy(name: str, value: str) -> str:
    """Return the user's value of a variable. A shell script may pass on our decoy where the user meant their own."""
    decoy, users = json.loads(os.environ.get(_DECOYS, "{}")).get(name, (None, ""))
    return str(users) if value == decoy else value


def drop_decoys() -> None:
    for name in json.loads(os.environ.get(_DECOYS, "{}")):
        if value := behind_decoy(name, os.environ.pop(name, "")):
            os.environ[name] = value
