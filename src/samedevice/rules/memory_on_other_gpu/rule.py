"""A rank puts tensors on the GPU of another rank."""

from collections.abc import Iterator

from samedevice.detection import syntax
from samedevice.detection.jobs import across_ranks, ran_to_end
from samedevice.detection.logs import OUT_OF_MEMORY
from samedevice.detection.rule import Rule
from samedevice.events.evidence import GpuUse
from samedevice.events.job import Job
from samedevice.report import summary
from samedevice.report.model import Finding
from samedevice.source import edits
from samedevice.source.flow import modules
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import Const, StateDict, is_a, parts

rule = Rule(
    __name__, advice="pass map_location=device to torch.load, and call torch.cuda.set_device before any .cuda()"
)
rule.in_log(OUT_OF_MEMORY, position=2)

_OWN_MAP = 'map the model to the rank\'s own GPU, with device_map={"": local_rank}'


def _own_gpu(use: GpuUse) -> int:
    return use.own if use.own in use.allocated else max(use.allocated, key=use.allocated.__getitem__)


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    for uses in across_ranks(job.all(GpuUse), lambda use: use.node):
        owners = {_own_gpu(use): use.rank for use in uses}
        # Until a rank communicates, its own GPU is a guess.
        are_known = all(use.own is not None for use in uses) or ran_to_end(job, uses)
        for use in (use for use in uses if not use.data_parallel):
            for gpu in sorted(use.allocated.keys() & owners.keys() - {_own_gpu(use)}):
                message = (
                    f"rank {use.rank} puts {summary.size(use.peaks[gpu])} on GPU {gpu}, which is rank {owners[gpu]}'s, "
                    "and with it a CUDA context of some hundred MiB"
                )
                is_placed = {gpu, _own_gpu(use)} <= use.models_on  # A second model may be there on purpose.
                line = use.first_used.get(gpu), f"first uses GPU {gpu}"
                advice = _OWN_MAP if "device_map" in syntax.text(line[0]) else ""
                yield rule.finding(message, line, advice=advice, of=[use], certain=are_known and not is_placed)


@rule.on_source(Called("load"))
def _loaded(walk: Walk, call: SourceCall) -> None:
    path = call.argument(0, "f")
    on_every_rank = walk.facts.get(ProcessFact.PROCESS_GROUP_AT) and not walk.context.uncertain
    if call.path != "torch.load" or type(path) is not Const or not call.written(0, "f") or not on_every_rank:
        return
    saved = walk.facts.get((ProcessFact.SAVED_FILE, str(path.value)))
    models = [modules.unwrap(leaf.model) for leaf in parts(saved) if type(leaf) is StateDict]
    devices = [model[Fact.DEVICE] for model in models if is_a(model, InstanceKind.MODULE)]
    if any(device and device.gpu for device in devices) and call.argument(1, "map_location", Const(None)) == Const(
        None
    ):
        edit = edits.unsafe(edits.add_keyword(call.at, f"map_location={edits.quoted(call.at, 'cpu')}"))
        rule.report(walk, "every rank loads this onto the GPU that saved it", (call.at, "loads here"), edit=edit)
