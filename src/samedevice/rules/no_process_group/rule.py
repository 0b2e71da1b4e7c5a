"""Distributed code needs the default process group."""

from samedevice.detection import libraries
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.logs import LoggedError
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import ProcessFact
from samedevice.source.flow.interpreter import Walk

_JOIN = 'call torch.distributed.init_process_group("nccl") in every rank before this line'
_GUARD = "run this only if torch.distributed.is_initialized()"

rule = Rule(__name__, advice=f"{_JOIN}, and start the job with torchrun; in a job of one process, {_GUARD}")

_ERROR = LibraryError("torch", "Default process group has not been initialized")


def _in_sync_batch_norm(error: LoggedError) -> bool:
    return error.passes_through(r"nn/modules/batchnorm\.py")


rule.in_log(_ERROR.pattern, when=lambda error: not _in_sync_batch_norm(error))
rule.in_log(
    f"{_ERROR.pattern}|SyncBatchNorm is only supported within",
    when=lambda error: _in_sync_batch_norm(error) or "SyncBatchNorm is" in error.text,
    cause="SyncBatchNorm needs the ranks of a process group, which one GPU and DataParallel do not have",
    advice="use plain BatchNorm there, or start the job with torchrun and wrap the model in DistributedDataParallel",
)

_USERS = {
    "torch.utils.data.distributed.": "DistributedSampler",
    "torch.nn.parallel.distributed.": "DistributedDataParallel",
    "torch.distributed.fsdp.": "FSDP",
}
_WITH_LIGHTNING = (
    "move this into a hook that runs after the ranks have started, such as setup() or train_dataloader(), "
    "or with Fabric, below launch()"
)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not _ERROR.fits(crash):
        return None
    user = next((user for module, user in _USERS.items() if libraries.went_through(crash, module)), "this call")
    known, needs = facts(crash), f"{user} needs the default process group"
    if Step.GROUP_DESTROYED in known.steps:
        lines = fails(crash), (known.steps[Step.GROUP_DESTROYED], "destroyed here")
        advice = "destroy the group only after its last use"
        return rule.finding(f"{needs}, which has been destroyed", *lines, advice=advice)
    joins = libraries.call(crash, "init_process_group", "Accelerator")
    lines = fails(crash), (joins, "no group has been made here so far")
    if not joins and (Step.LIGHTNING in known.steps or libraries.call(crash, "Fabric", "L.Trainer", "pl.Trainer")):
        return rule.finding(f"{needs}, and Lightning has not made one", *lines, advice=_WITH_LIGHTNING)
    if known.launched is None:
        advice = f"start the job with torchrun, and {_JOIN}; to run it in one process, {_GUARD}"
        if joins:
            advice = f"{_GUARD}, or start the job with torchrun and see that the group is made first"
        return rule.finding(f"{needs}, and this process has not joined one", *lines, advice=advice)
    advice = "see that every rank makes the group before it gets to the failing line" if joins else _JOIN
    return rule.finding(f"{needs}, and this rank has not joined it yet", *lines, advice=advice)


@rule.on_source(Called("DistributedDataParallel", "DistributedSampler", "all_reduce", "barrier"))
def _group_needed(walk: Walk, call: SourceCall) -> None:
    has_own_numbers = call.name == "DistributedSampler" and (len(call.args) > 1 or call.kwargs.keys() & {"rank", "**"})
    is_sure = walk.is_script and not walk.context.uncertain and call.path.startswith("torch.")
    if is_sure and not has_own_numbers and not walk.facts.get(ProcessFact.MAY_HAVE_GROUP):
        rule.report(walk, f"{call.name} needs a process group, and none has been started", (call.at, "fails here"))
