"""Only a launcher sets the variables from which the ranks learn their places."""

import re

from samedevice.detection import libraries
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding

rule = Rule(
    __name__,
    advice=(
        "start the program with torchrun --nproc-per-node N, or with accelerate launch; a program that spawns its "
        "own ranks must set MASTER_ADDR and MASTER_PORT, and pass rank= and world_size= to init_process_group"
    ),
)

_VARIABLE = r"(LOCAL_RANK|RANK|WORLD_SIZE|LOCAL_WORLD_SIZE|MASTER_ADDR|MASTER_PORT)"
_READ = rf"^KeyError: '{_VARIABLE}'"
_START = "start the program with torchrun --nproc-per-node N"
_SRUN_ADVICE = (
    "have srun start torchrun once on each node, or take the rank from SLURM_PROCID, SLURM_LOCALID and SLURM_NTASKS "
    "and export MASTER_ADDR and MASTER_PORT in the batch script"
)
_UNSET = LibraryError("torch", "environment variable ... expected, but not set")
_ERRORS = (
    LibraryError(
        "transformers",
        "Using fsdp only works in distributed training",
        "FSDP shards a model among ranks, and no launcher has started any",
        f"{_START}, or leave out the fsdp setting",
    ),
    LibraryError(
        "lightning",
        "To use Fabric with more than one device, you must call",
        "Fabric has several devices, and has not started its ranks",
        "call launch() on the Fabric before anything is set up",
    ),
)
libraries.in_logs(rule, [_UNSET, *_ERRORS])
rule.in_log(_READ)


def _spawn_advice(variable: str) -> str:
    if variable.startswith("MASTER"):
        return (
            "set MASTER_ADDR and MASTER_PORT in os.environ before spawning, or give init_process_group an init_method"
        )
    if variable.startswith("LOCAL"):
        return "use the index that spawn passes as the function's first argument"
    return "take the rank from the function's first argument, and pass rank= and world_size= to init_process_group"


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if error := libraries.raised(crash, _ERRORS):
        steps = facts(crash).steps
        chosen = steps.get(Step.LIGHTNING) or libraries.setting(crash, "fsdp") or steps.get(Step.TRAINING_ARGUMENTS)
        return rule.finding(error.message, fails(crash), (chosen, "chosen here"), advice=error.advice)
    is_read = libraries.went_through(crash, "os.__getitem__") and re.search(_READ, f"{crash.type}: {crash.message}")
    unset = is_read or (_UNSET.fits(crash) and re.search(rf"variable {_VARIABLE}", crash.message))
    if not unset:
        return None
    if libraries.went_through(crash, "torch.multiprocessing.spawn.", "multiprocessing.process."):
        lines = fails(crash), (libraries.call(crash, "spawn", "start_processes", "Process"), "the ranks start here")
        return rule.finding(f"spawn does not set {unset[1]}", *lines, advice=_spawn_advice(unset[1]))
    if crash.process.is_srun_task:
        return rule.finding(f"srun does not set {unset[1]}", fails(crash), advice=_SRUN_ADVICE)
    message = f"{unset[1]} is not set, because no launcher started this process"
    return rule.finding(message, fails(crash), advice=f"{_START}, or skip the distributed setup when it is not set")
