"""A parameter gets gradients, and no optimizer updates it."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from samedevice.detection.jobs import stepped_in_vain
from samedevice.detection.rule import Rule
from samedevice.events.evidence import ShardsMissed, SteppedInVain, Untrained, WhyUntrained
from samedevice.events.job import Job
from samedevice.report import summary
from samedevice.report.model import Finding
from samedevice.source import edits
from samedevice.source.flow.events import WalkEvent
from samedevice.source.flow.facts import InstanceKind
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import Instance, on_gpu
from samedevice.source.parsing import At

rule = Rule(
    __name__,
    depends_on_path=True,
    advice="give the device to the tensor inside: nn.Parameter(torch.ones(..., device=device))",
)

_ADVICE = {
    WhyUntrained.MOVED: rule.advice,
    WhyUntrained.UNREGISTERED: "register it (nn.ModuleList, nn.ParameterList), or add it to the optimizer",
    WhyUntrained.LOOSE: "if it is meant to be trained, add it to the optimizer",
    WhyUntrained.REPLACED: "build the optimizer after the last change to the model's layers",
    WhyUntrained.OMITTED: "add it to the optimizer, or freeze it with requires_grad_(False)",
}
_COPIES = "moving it makes a copy that is not a parameter"


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    for reason, advice in _ADVICE.items():
        untrained = [event for event in job.all(Untrained) if event.reason is reason and not event.withdrawn]
        if not untrained:
            continue
        first = untrained[0]
        in_process = [parameter for parameter in untrained if parameter.pid == first.pid]
        others = f" and {len(in_process) - 1} more" if len(in_process) > 1 else ""
        size = summary.count(sum(parameter.numel for parameter in in_process), "element")
        yield rule.finding(
            f"{first.name}{others} ({size}) got gradients, and no optimizer has it: it never changed",
            (first.made, _COPIES if reason is WhyUntrained.MOVED else "gets its device here"),
            (first.optimizer, "this optimizer does not have it"),
            advice=advice,
            of=untrained,
            certain=reason not in (WhyUntrained.OMITTED, WhyUntrained.LOOSE),
        )


@rule.on_job
def _shards_missed(job: Job) -> Iterator[Finding]:
    missed = job.all(ShardsMissed)
    if missed and missed[0].gathered:
        yield rule.finding(
            f"the optimizer holds {summary.count(missed[0].count, 'parameter')} in the form that a forward gathered, "
            "so the shards get the gradients and are never trained",
            (missed[0].optimizer, "built here, while the parameters are still gathered"),
            (missed[0].sharded, "FSDP shards them here"),
            advice="build the optimizer before the first forward, or call reshard() on the model first",
            of=missed,
        )
    elif events := [event for event in stepped_in_vain(job) if event.sharded]:
        yield _built_too_early(
            "parameters that FSDP has replaced, so they get no gradient and nothing is trained", events
        )
    elif missed:
        replaced = summary.count(missed[0].count, "parameter")
        yield _built_too_early(f"{replaced} that FSDP has replaced, so that part of the model is never trained", missed)


def _built_too_early(held: str, events: Sequence[SteppedInVain | ShardsMissed]) -> Finding:
    return rule.finding(
        f"the optimizer holds {held}",
        (events[0].optimizer, "built here, from the original parameters"),
        (events[0].sharded, "FSDP replaces them here"),
        advice="build the optimizer after sharding the model, from the sharded model's parameters()",
        of=events,
    )


@rule.on_source(WalkEvent.ATTRIBUTE_SET)
def _attribute_set(walk: Walk, target: At, owner: Instance, value: Any) -> None:
    move: Any = getattr(walk.statement and walk.statement.node, "value", None)
    if (
        owner.kind is not InstanceKind.MODULE
        or not on_gpu(value)
        or not value.origin
        or value.origin.at.node is not move
    ):
        return
    made = getattr(move.func, "value", None)
    if not isinstance(made, ast.Call) or len(made.args) != 1 or made.keywords:
        return
    if (constructor := target.at(made.func).text).endswith("Parameter"):
        moving, edit = target.at(move).text.removeprefix(target.at(made).text), None
        if moving.startswith("."):
            data = edits.call_method(target.at(made.args[0]), moving.strip().removeprefix("."))
            edit = edits.unsafe(edits.replace(target.at(move), f"{constructor}({data.text})"))
        message = "moving a parameter to a GPU returns a plain copy, which no optimizer updates"
        rule.report(walk, message, (target.at(move), _COPIES), edit=edit)
