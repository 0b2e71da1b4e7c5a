"""Only some of the ranks reach a collective."""

import ast
import re

from samedevice.detection import divergence, libraries, syntax
from samedevice.detection.crashes import fails
from samedevice.detection.hangs import Hang, describe_ranks
from samedevice.detection.libraries import LibraryError
from samedevice.detection.logs import COLLECTIVE_TIMED_OUT, Clue, LoggedError, Symptom
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.report.model import Finding
from samedevice.source import edits
from samedevice.source.flow.events import KEYWORD_ONLY, Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, WrapperStyle
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    is_a,
)
from samedevice.source.parsing import At

_REACH = "make every rank reach this call"

rule = Rule(
    __name__,
    advice=f"{_REACH}; for work on one rank, use the unwrapped model and no collective",
    names_only_the_symptom=True,
)
rule.in_log(
    Symptom(
        "Connection (closed|reset) by peer", Clue.GENERAL, lambda error: error.passes_through("torch/distributed/")
    ),
    cause="another rank ended while this one was in a collective: it failed, or had less to do",
    advice="look for that rank's own error; without one, give all ranks as many steps, and end with a barrier",
)


def _saves(error: LoggedError) -> bool:
    """Saving is the last thing that the log speaks of, or a rank waits inside it."""
    before = error.log.partition("Watchdog caught")[0].strip().splitlines()[-3:]
    return error.passes_through(r":\w*(state_dict|save_\w+)$") or bool(re.search(r"(?i)\bsaving\b", " ".join(before)))


def _waits_for_absent(error: LoggedError) -> bool:
    """All the ranks that report a timeout are in the same collective, so the log shows no mismatch."""
    waits = set(re.findall(r"SeqNum=\d+, OpType=\w+(?:, NumelIn=\d+)?", error.log))
    return not _saves(error) and len(waits) <= 1 and "mismatch between collectives" not in error.text


rule.in_log(COLLECTIVE_TIMED_OUT, position=3, when=lambda error: not (_saves(error) or _waits_for_absent(error)))
rule.in_log(
    COLLECTIVE_TIMED_OUT,
    when=_saves,
    likely=_saves,
    cause="only some ranks save, and saving is a collective under FSDP, Accelerate and Lightning",
    advice="call state_dict(), save_state() or save_checkpoint() in every rank, and write the file on rank 0 only",
)
rule.in_log(
    COLLECTIVE_TIMED_OUT,
    when=_waits_for_absent,
    likely=_waits_for_absent,
    cause="one rank did not arrive: it skips this collective, has fewer batches, or works alone beyond the timeout",
    advice=(
        "let every rank make the same collectives and steps; if one prepares data or evaluates meanwhile, share that "
        "work, or raise timeout= in init_process_group (ddp_timeout for Trainer)"
    ),
)


@rule.on_hang
def _hang(hang: Hang) -> Finding | None:
    if not hang.finished:
        return None
    message = f"{describe_ranks(sorted(hang.finished))} finished without joining this {hang.waiting[0].collective.name}"
    return rule.hang_finding(hang, message, *divergence.causes(hang), advice=hang.advice_for_library)


class _Made(dict[str, list[tuple[ast.AST, At | None]]]):
    """The calls of each collective, with the branch of some ranks in which each stands."""


@rule.on_source(Called("all_reduce", "all_gather", "broadcast", "barrier", "all_gather_object"))
@rule.on_source(Called("gather", "gather_for_metrics", "wait_for_everyone"))
def _collective(walk: Walk, call: SourceCall) -> None:
    is_collective = call.path.startswith("torch.distributed.") or is_a(call.receiver, InstanceKind.ACCELERATOR)
    branch = walk.context.some_ranks
    if not is_collective or "group" in call.kwargs or len(call.args) > 2:
        return
    made = walk.notes(_Made).setdefault(call.name, [])
    made.append((call.at.node, branch))
    if branch is None:
        return

    def is_unmatched() -> bool:
        """The other ranks may make such a call in a branch of their own, or in one that the walk has not seen."""
        if any(other not in (None, branch) for _, other in made):
            return False
        walked = {node for node, _ in made}
        calls = walk.project.calls(walk.start, call.name)
        return not any(is_conditional and node not in walked for node, is_conditional in calls.items())

    lines = (call.at, "waits for the others"), (branch, divergence.DIVERGE)
    rule.report(walk, f"only some ranks reach this {call.name}", *lines, provided=is_unmatched)


@rule.on_source(Called("log", "log_dict"))
def _logged(walk: Walk, call: SourceCall) -> None:
    branch = walk.context.some_ranks
    syncs = call.written(KEYWORD_ONLY, "sync_dist") and call.kwargs["sync_dist"] == Const(True)
    if branch and syncs and not getattr(branch.node, "orelse", True) and "rank_zero_only" not in call.kwargs:
        keyword = next(keyword for keyword in call.at.node.keywords if keyword.arg == "sync_dist")
        rule.report(
            walk,
            "only some ranks log this, with sync_dist=True",
            (call.at, "waits for the others"),
            (branch, divergence.DIVERGE),
            advice=f"{_REACH}, or pass rank_zero_only=True",
            edit=edits.unsafe(edits.replace(call.at.at(keyword), "rank_zero_only=True")),
        )


_ERRORS = (
    LibraryError(
        "lightning",
        "Skipping the `training_step` by returning None in distributed training",
        "training_step returns None, and a rank that skips backward would leave the others waiting in its all_reduce",
        "in place of None, return a loss of zero that uses the parameters: sum(p.sum() for p in self.parameters()) * 0",
    ),
)
libraries.in_logs(rule, _ERRORS)


@rule.on_crash
def _skipped_step(crash: Crash) -> Finding | None:
    if not (error := libraries.raised(crash, _ERRORS)):
        return None
    step = libraries.written(crash, lambda node: isinstance(node, ast.FunctionDef) and node.name == "training_step")
    empty = [site for site in syntax.returns(step) if re.search(r"return( None)?\s*(#.*)?$", syntax.text(site))]
    lines = [*((site, "returns None") for site in empty), (None if empty else step, "can return None")]
    return rule.finding(error.message, fails(crash), *lines, advice=error.advice)


@rule.on_source(Called("state_dict"))
def _weights_gathered(walk: Walk, call: SourceCall) -> None:
    is_sharded = is_a(call.receiver, InstanceKind.WRAPPER) and call.receiver[Fact.WRAPPER_STYLE] is WrapperStyle.FSDP
    branch = walk.context.some_ranks
    if (
        is_sharded
        and branch
        and not getattr(branch.node, "orelse", True)
        and not walk.uses("summon_full_params", "NO_SHARD", "LOCAL_STATE_DICT")
    ):
        lines = (call.at, "waits for the others"), (branch, divergence.DIVERGE)
        rule.report(walk, "only some ranks call state_dict(), which gathers FSDP's shards from all", *lines)
