"""A number of ranks in the program must agree with the launcher's."""

from samedevice.detection import libraries
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding

rule = Rule(
    __name__,
    advice="take the number from torch.distributed.get_world_size(), or start as many ranks as it says",
    depends_on_gpu_count=True,
)

_LIGHTNING = (
    LibraryError(
        "lightning",
        "in Lightning, but the product",
        "Lightning's devices times num_nodes is not the number of ranks that the launcher started",
        "set devices to the launcher's --nproc-per-node, and num_nodes to its --nnodes",
    ),
    LibraryError(
        "lightning",
        "in Lightning, but the number of ... configured in SLURM",
        "Lightning's devices and num_nodes do not agree with the SLURM job",
        "set devices to SLURM's --ntasks-per-node, and num_nodes to its --nodes",
    ),
    LibraryError(
        "lightning",
        "You requested gpu: ... But your machine only has",
        "Lightning's devices asks for a GPU that the process cannot see",
        'use devices="auto", or count the visible GPUs from 0; if the real machine has more, rehearse with --gpus',
    ),
)
_MESH = LibraryError(
    "torch", "Mesh should not be bigger than default world size", "the device mesh has more ranks than the job"
)
_SAMPLER = LibraryError(
    "torch",
    "rank should be in the interval",
    "the sampler's num_replicas does not include this rank",
    "leave out num_replicas and rank, so that the sampler takes them from the process group",
)
_PARALLELISM = LibraryError(
    "accelerate",
    "does not match num_processes",
    "the sizes in ParallelismConfig do not multiply to the number of ranks",
    "choose sizes whose product is the launcher's number of processes",
)
_ERRORS = (*_LIGHTNING, _MESH, _SAMPLER, _PARALLELISM)
libraries.in_logs(rule, _ERRORS)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not (error := libraries.raised(crash, _ERRORS)):
        return None
    known, chosen = facts(crash), None
    if error in _LIGHTNING:
        chosen = libraries.setting(crash, "devices") or known.steps.get(Step.LIGHTNING)
    elif error is _PARALLELISM:
        chosen = libraries.call(crash, "ParallelismConfig")
    started = f"the job has {known.launched} ranks" if known.launched and known.launched > 1 else ""
    return rule.finding(error.message, fails(crash, started), (chosen, "chosen here"), advice=error.advice)
