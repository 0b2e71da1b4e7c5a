"""Moving a model leaves the state of its optimizer behind."""

from samedevice.detection.crashes import fails, origin_site, stray_and_other
from samedevice.detection.logs import CPU_MEETS_GPU, LoggedError
from samedevice.detection.rule import Rule, Tier
from samedevice.events.crash import Crash, HeldAs
from samedevice.report.model import Finding
from samedevice.source.flow import modules
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Instance,
    is_a,
)
from samedevice.source.parsing import At

rule = Rule(
    __name__,
    advice="move the model before the first step and before optimizer.load_state_dict(), which follows the parameters",
    tier=Tier.INFERRED,
    before=["plain-attribute"],
)
rule.in_log(
    "If capturable=False, state_steps should not be",
    cause="loading has put the optimizer's step counters on a GPU, and they belong on the CPU",
    advice='load the checkpoint with map_location="cpu"',
)


def _in_step(error: LoggedError) -> bool:
    """A closure runs the model inside step() too, so only the innermost frames count."""
    return error.passes_through(r"torch/optim/|optimi[sz]\w*\.py:step", last=2)


rule.in_log(CPU_MEETS_GPU, position=0, when=_in_step, likely=_in_step)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    if not (pair := stray_and_other(crash)):
        return None
    state, other = pair if pair[0].holder is HeldAs.OPTIMIZER_STATE else pair[::-1]
    if state.holder is not HeldAs.OPTIMIZER_STATE:
        return None
    return rule.finding(
        f"the optimizer's state is on {state.device}, where the model was before it moved to {other.device}",
        fails(crash, f"state on {state.device}, parameters on {other.device}"),
        (origin_site(other), f"the model is moved to {other.device} here"),
        (state.assigned, f"the state is made on {state.device} here"),
    )


class _StateOnCpu(dict[Instance, At | None]):
    """Where each optimizer got its state, if its model was on the CPU then."""


@rule.on_source(Called("load_state_dict", "step"))
def _state_made(walk: Walk, call: SourceCall) -> None:
    if is_a(call.receiver, InstanceKind.OPTIMIZER) and call.receiver[Fact.HAS_STATE]:
        is_on_cpu = modules.is_all_on_cpu(call.receiver[Fact.MODEL])
        if is_on_cpu or call.name != "step":
            walk.notes(_StateOnCpu)[call.receiver] = call.at if is_on_cpu else None


@rule.on_source(Called("step"))
def _stepped(walk: Walk, call: SourceCall) -> None:
    if is_a(call.receiver, InstanceKind.OPTIMIZER) and (loaded := walk.notes(_StateOnCpu).get(call.receiver)):
        model = call.receiver[Fact.MODEL]
        if model[Fact.DEVICE] and model[Fact.DEVICE].gpu and not walk.uses("state"):
            message = "the optimizer's state was made while the model was on the CPU, and has stayed there"
            lines = (
                (call.at, "fails here"),
                (loaded, "gets its state here"),
                (model[Fact.MOVED_AT], "the model is moved here"),
            )
            rule.report(walk, message, *lines)
