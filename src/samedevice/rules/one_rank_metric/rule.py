"""A result is reported from one rank's share of the samples."""

import ast
import math
from collections.abc import Iterator

from samedevice.detection import dataflow, origins, syntax
from samedevice.detection.jobs import overlap, ran_to_end
from samedevice.detection.rule import Rule
from samedevice.events import numbers
from samedevice.events.crash import Crash
from samedevice.events.evidence import LossDiluted, Pass, Reported, ShareWritten, Wrote
from samedevice.events.job import Job
from samedevice.events.made_up import Question, Unanswered
from samedevice.report.model import Finding

rule = Rule(
    __name__, advice="reduce the sums and counts over the ranks, or gather the predictions, before computing it"
)


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    evaluations: dict[object, list[Reported]] = {}
    for report in job.all(Reported):
        evaluations.setdefault((report.job, report.loader, report.number), []).append(report)
    for reports in evaluations.values():
        passes = _passes_behind(job, reports[0])
        yield from filter(None, (_check(job, report, reports, passes) for report in reports))


@rule.on_job
def _predictions(job: Job) -> Iterator[Finding]:
    for written in job.all(ShareWritten):
        passes = _passes_behind(job, written)
        own = next((epoch for epoch in passes if epoch.pid == written.pid), None)
        others = [epoch for epoch in passes if epoch is not own]
        any_other_file = any(
            write.pid == other.pid and (write.size or write.time > other.began)
            for other in others
            for write in job.all(Wrote)
        )
        if (
            own
            and own.sharded
            and not _takes_other_shares(job, own)
            and others
            and not any_other_file
            and ran_to_end(job, passes)
        ):
            yield rule.finding(
                f"{written.name} has a line for each of rank {written.rank}'s {own.samples:,} evaluated samples, "
                "and no rank writes the others",
                (written.site, "writes it"),
                (own.made, "gives each rank a share"),
                advice="gather the predictions from all ranks, and write the gathered list",
                of=[written],
            )


@rule.on_job
def _training_loss(job: Job) -> Iterator[Finding]:
    """Digits can agree by chance, so the source must also show the division, and one match alone is only a note."""
    matches = [match for match in job.all(LossDiluted) if _divides_by_dataset(match)]
    if alike := [match for match in matches if match.stack[-1] == matches[0].stack[-1]]:
        first = alike[0]
        yield rule.finding(
            f"{first.text} is the loss of rank {first.rank}'s {first.samples:,} training samples, divided by the size "
            f"of the whole dataset, {first.whole:,}",
            (first.stack[-1], "reports it"),
            (first.loader, "gives each rank a share"),
            advice="all_reduce the sum before dividing it, or divide by len(sampler)",
            of=alike,
            certain=len(alike) > 1,
        )


def _divides_by_dataset(match: LossDiluted) -> bool:
    """Whether a divisor behind the number is the length of a loader's `.dataset`, or of what this loader was given."""
    made = syntax.statement(match.loader)
    calls = [node for node in syntax.own_nodes(made) if isinstance(node, ast.Call)] if made else []
    datasets = {ast.unparse(call.args[0]) for call in calls if call.args and "Loader" in ast.unparse(call.func)}
    statements = origins.behind(match.stack)

    def is_size(node: ast.AST) -> bool:
        is_length = isinstance(node, ast.Call) and ast.unparse(node.func) == "len" and len(node.args) == 1
        measured = ast.unparse(node)[len("len(") : -1]
        return is_length and (measured in datasets or measured.endswith(".dataset"))

    assignments = [statement.node for statement in statements if isinstance(statement.node, ast.Assign)]
    names = {ast.unparse(node.targets[0]) for node in assignments if is_size(node.value)}
    nodes = (node for statement in statements for node in (statement.node, *statement.parts))
    quotients = [node for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Div)]
    divisors = [node.right if isinstance(node, ast.BinOp) else node.value for node in quotients]
    return any(is_size(divisor) or ast.unparse(divisor) in names for divisor in divisors)


def _passes_behind(job: Job, result: Reported | ShareWritten) -> list[Pass]:
    """Each rank's pass of the evaluation that gave this result."""
    key = result.job, result.loader, result.number
    return [epoch for epoch in job.all(Pass) if (epoch.job, epoch.made, epoch.number) == key]


def _takes_other_shares(job: Job, own: Pass) -> bool:
    """Whether this rank has also evaluated the share of another."""
    earlier = (epoch for epoch in job.all(Pass) if epoch.pid == own.pid and epoch.began < own.began)
    return any(
        not epoch.trained and epoch.whole == own.whole and epoch.share not in (None, own.share) for epoch in earlier
    )


def _is_local(report: Reported) -> bool:
    """Whether the number equals a result of this rank's, or the source computes it from this rank's outputs."""
    is_telling = bool(report.result) and numbers.found_in(report.text)[0].is_telling
    return is_telling or any(dataflow.reaches(read, report.stack) for read in report.reads) or _is_collected(report)


def _is_collected(report: Reported) -> bool:
    """Whether the source computes the number from an attribute in which the model has collected its outputs."""
    statements = origins.behind(report.stack[-1:], with_sizes=False) if report.collected else []
    read = {node.attr for statement in statements for node in statement.parts if isinstance(node, ast.Attribute)}
    calls_model = origins.first_call(statements, {"self", "forward", *report.layers}) is not None
    return calls_model and not read.isdisjoint(report.collected)


def _is_combined(report: Reported, result: str, passes: list[Pass]) -> bool:
    """Whether the number is what a result comes to over all ranks."""
    values = [(epoch.results[result], epoch.samples) for epoch in passes if result in epoch.results]
    total, samples = sum(value for value, _ in values), sum(count for _, count in values)
    weighted = sum(value * count for value, count in values) / (samples or 1)
    return len(values) > 1 and any(
        map(numbers.found_in(report.text)[0].reports, (total, total / len(values), weighted))
    )


def _next_pass_began(job: Job, epoch: Pass) -> float:
    later = (other.began for other in job.all(Pass) if other.pid == epoch.pid and other.began > epoch.began)
    return min(later, default=math.inf)


def _has_gone_on(job: Job, other: Pass, report: Reported) -> bool:
    """Whether another rank came far enough to have printed its own result."""
    if ran_to_end(job, [other]) or _next_pass_began(job, other) < math.inf:
        return True
    crashes = {crash.pid: crash.location for crash in job.all(Crash)}
    return other.pid in crashes and crashes[other.pid] == crashes.get(report.pid)


def _has_own_name(logged: Reported, reports: list[Reported]) -> bool:
    return all(other.rank == logged.rank for other in reports if other.logged_as == logged.logged_as)


def _differ(own: Pass, other: Pass) -> bool:
    return bool(own.prints and other.prints) and overlap(own, other) < 0.5


def _check(job: Job, report: Reported, reports: list[Reported], passes: list[Pass]) -> Finding | None:
    own = next((epoch for epoch in passes if epoch.rank == report.rank), None)
    others = [epoch for epoch in passes if epoch is not own]
    if own is None or own.trained or not _is_local(report) or _takes_other_shares(job, own):
        return None
    if not (own.sharded or (others and all(_differ(own, other) for other in others))):
        return None
    key, site = report.result, report.stack[-1]
    if report.logged_as and (report.rank or not _is_collected(report)):
        return None
    # Of a value that every rank logs under one name, the framework keeps only rank 0's.
    by_others = (
        other
        for other in reports
        if other.rank != report.rank and (not other.logged_as or _has_own_name(other, reports))
    )
    if any(other.stack[-1] == site or (other.result == key and _is_local(other)) for other in by_others):
        return None  # Each rank keeps a log of its own.
    # The other ranks may also have handed their results over in files.
    others_wrote = any(
        write.pid == other.pid and other.began < write.time < _next_pass_began(job, other)
        for other in others
        for write in job.all(Wrote)
    )
    if (report.communicated and not key) or (
        (report.communicated or others_wrote) and _is_combined(report, key, passes)
    ):
        return None
    if not key and any(_is_combined(report, result, passes) for result in own.results):
        return None  # The other ranks' results came by a way of the program's own, such as a store.
    # A rank's own result may stand beside the combined one.
    later = [other for other in reports if other.communicated or others_wrote]
    later = [other for other in later if _is_collected(other)] if _is_collected(report) else later
    certain = not any(_is_combined(other, key, passes) for other in later) if key else not later
    # Only its value could show that the number has not been combined in a way of the program's own.
    certain &= bool(key) or not any(event.question is Question.METRICS for event in job.all(Unanswered))
    total = own.whole if own.sharded and own.whole and not job.quick else sum(epoch.samples for epoch in passes)
    return rule.finding(
        f"{report.text} comes from rank {report.rank}'s {own.samples:,} of {total:,} evaluated samples",
        (site, "reports it"),
        (own.made, "gives each rank a share"),
        of=[report],
        certain=certain
        and (all(_has_gone_on(job, other, report) for other in others) if others else ran_to_end(job, [own])),
    )
