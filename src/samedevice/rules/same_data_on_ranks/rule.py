"""Ranks that share a model train on the same samples."""

import ast
import math
from collections.abc import Iterator

from samedevice.detection import loaders, origins, syntax
from samedevice.detection.jobs import across_ranks, overlap
from samedevice.detection.replicas import (
    DRAWS_OF_SAMPLES,
    ENOUGH,
    data_parallel_pairs,
    inputs_differ,
    same_inputs,
    share_model,
)
from samedevice.detection.rule import Rule
from samedevice.events.evidence import Members, NoiseUsed, Pass, RowsFed, TrainingInputs
from samedevice.events.job import Job
from samedevice.events.records import Event
from samedevice.events.sites import Site
from samedevice.report.model import Finding
from samedevice.source.flow import classes
from samedevice.source.flow.events import Called, SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact, WrapperStyle
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Tensor,
    is_a,
    parts,
)
from samedevice.source.flow.vocabulary import inside

rule = Rule(__name__, advice="give the loader a DistributedSampler")

_RECORDED = 1024  # A pass has the checksums of about this many samples.
_SEEDS = "manual_seed|seed_everything|set_seed"
_DIVIDE_STREAM = (
    "make the dataset yield every n-th sample, starting at its rank; if it draws its samples at random, "
    "add the rank to the seed instead"
)
_UNDIVIDED = "this loader is not divided among the ranks"


@rule.on_job
def _job(job: Job) -> Iterator[Finding]:
    passes = across_ranks((epoch for epoch in job.all(Pass) if epoch.trained), lambda epoch: (epoch.made, epoch.number))
    judged = set()
    for first, *others in across_ranks(job.all(TrainingInputs), lambda model: (model.called, model.stage, model.group)):
        twin = next((other for other in others if share_model(job, first, other) and same_inputs(first, other)), None)
        if twin and not _gets_only_noise(job, first, twin):
            judged.add(first.loader)
            epoch = next((epochs[0] for epochs in passes if epochs[0].made == first.loader), None)
            yield _same_batches(first, twin, epoch if first.loader else None)
    for first_pass, *other_passes in passes:
        if first_pass.made not in judged and len(first_pass.prints) >= ENOUGH:
            sharing = (other for other in other_passes if other.rank in first_pass.group)
            if finding := next(filter(None, (_same_samples(job, first_pass, other) for other in sharing)), None):
                judged.add(first_pass.made)
                yield finding


def _gets_only_noise(job: Job, first: TrainingInputs, other: TrainingInputs) -> bool:
    """Whether the model is a generator beside one that gets each rank's own data. Then the noise is the fault."""
    draws = (noise for noise in job.all(NoiseUsed) if noise.pid == first.pid and noise.called == first.called)
    is_noise = any(noise.for_each_element and not (noise.is_routine or noise.converted) for noise in draws)
    return is_noise and any(inputs_differ(*both) for both in data_parallel_pairs(job).get((first.pid, other.pid), ()))


def _same_batches(first: TrainingInputs, other: TrainingInputs, epoch: Pass | None) -> Finding:
    pairs = list(zip(first.batches, other.batches, strict=False))
    # Ranks may divide the labels or the outputs instead. Then their losses differ, and not just through dropout.
    losses = ((mine.loss, theirs.loss) for mine, theirs in pairs if mine.loss is not None and theirs.loss is not None)
    certain = first.random or all(math.isclose(*both, rel_tol=1e-4) for both in losses)
    if epoch and certain:
        samples = f"all {epoch.whole:,} samples" if epoch.covers_dataset else "the same batches"
        return _undivided(epoch, other, samples, certain)
    return rule.finding(
        f"the ranks give the model the same batch in each of its first {len(pairs)} calls",
        (first.called, "gets the same input on each rank"),
        advice="divide the data by rank, or add the rank to the seed that draws it",
        of=[first, other],
        certain=certain,
    )


def _undivided(epoch: Pass, other: Event, samples: str, certain: bool) -> Finding:
    return rule.finding(
        f"ranks {epoch.rank} and {other.rank} both train on {samples}, so more GPUs only repeat the work",
        (epoch.made, _UNDIVIDED),
        (epoch.looped, "read here"),
        (
            None if epoch.whole else syntax.last_call(filter(None, [epoch.made]), _SEEDS),
            "random samples follow this seed",
        ),
        advice=rule.advice if epoch.whole else _DIVIDE_STREAM,
        of=[epoch, other],
        certain=certain,
    )


def _same_samples(job: Job, first: Pass, other: Pass) -> Finding | None:
    """The model's inputs differ at each step, yet over an epoch the ranks may train on the same samples."""
    if not all(epoch.ended and epoch.fed_rows >= epoch.samples for epoch in (first, other)):
        return None  # The program picks from what the loader yields.
    if len(first.prints) <= min(first.samples, _RECORDED) / 2:
        return None  # Samples with few possible values would collide anyway.
    common, seeded_apart = len(first.prints & other.prints), first.seed != other.seed
    if first.share is not None and first.share == other.share and common:
        return _same_share(first, other, first.sampler_made, "give each rank's DistributedSampler that rank's number")
    mine, theirs = _members(job, first), _members(job, other)
    if mine and theirs and mine.keys == theirs.keys:
        if first.sharded and mine.order != theirs.order and common > first.repeats:
            return _other_orders(first, other, common)
        if not first.sharded and _is_one_share(job, first, mine):
            return _same_share(first, other, mine.subset_made, "choose each rank's share by its own rank")
    if first.sampler_made and other.sampler_made and first.shuffles and seeded_apart and common > first.repeats:
        return rule.finding(
            f"ranks {first.rank} and {other.rank} shuffle with different seeds before they divide the data, "
            f"so both train on {common:,} of the first {len(first.prints):,} samples, and some samples are left out",
            (first.sampler_made, "gets another seed on each rank"),
            advice="give the DistributedSampler the same seed on every rank",
            of=[first, other],
        )
    if first.dataset is not None and (first.dataset, first.whole) == (other.dataset, other.whole):
        samples = f"all {first.whole:,} samples"
    elif overlap(first, other) >= 0.9:
        samples = f"{common:,} of the first {len(first.prints):,} samples"
    else:
        return None
    # A seed for each rank, or another view of the same batch for each, is a way to divide the work too.
    is_varied_on_purpose = seeded_apart or first.first_batch == other.first_batch
    return _undivided(first, other, samples, certain=common > 0 and not is_varied_on_purpose)


def _members(job: Job, epoch: Pass) -> Members | None:
    key = epoch.pid, epoch.made, epoch.loader
    return next((members for members in job.all(Members) if (members.pid, members.loader, members.number) == key), None)


def _is_one_share(job: Job, epoch: Pass, members: Members) -> bool:
    """Whether the samples are one rank's share of a larger set. On two ranks, the other half may be held out."""
    ranks = len(epoch.group)
    loads_the_rest = any(
        other.taken_from == members.taken_from and not other.keys <= members.keys for other in job.all(Members)
    )
    evaluates_the_rest = any(not fed.trains and not fed.loader for fed in job.all(RowsFed))
    is_share = abs(epoch.samples * ranks - members.taken_from) < ranks
    return is_share and (ranks > 2 or not (loads_the_rest or evaluates_the_rest))


def _other_orders(first: Pass, other: Pass, common: int) -> Finding:
    return rule.finding(
        f"ranks {first.rank} and {other.rank} hold the dataset in different orders before they divide it, "
        f"so both train on {common:,} of the first {len(first.prints):,} samples, and some samples are left out",
        (origins.first_call(origins.behind([first.made]), DRAWS_OF_SAMPLES), "gives another order on each rank"),
        (first.made, "divides the samples by their positions"),
        advice="sort the samples, or shuffle them with the same seed on every rank",
        of=[first, other],
    )


def _same_share(first: Pass, other: Pass, chosen: Site | None, advice: str) -> Finding:
    return rule.finding(
        f"ranks {first.rank} and {other.rank} train on the same share of the data, {first.samples:,} samples, "
        "and no rank trains on the rest",
        (chosen, "gives every rank the same share"),
        (first.made, "loads that share"),
        advice=advice,
        of=[first, other],
    )


@rule.on_source(Called("__call__"))
def _model_called(walk: Walk, call: SourceCall) -> None:
    if not is_a(call.receiver, InstanceKind.WRAPPER) or call.receiver[Fact.WRAPPER_STYLE] is not WrapperStyle.DDP:
        return
    if walk.context.no_grad or walk.context.uncertain or walk.facts.get(ProcessFact.RANK_WAS_USED):
        return
    if not walk.facts.get(ProcessFact.GROUP_ON_SOME_PATH):
        return
    tensors = (leaf for argument in call.args for leaf in parts(argument) if type(leaf) is Tensor)
    loader = next((tensor.loader for tensor in tensors if tensor.loader), None)
    if loader is None or loader[Fact.IS_PREPARED] or loader[Fact.CONSTRUCTOR_CALL].is_open:
        return
    dataset, shuffles = loaders.option(loader, 0, "dataset"), loaders.option(loader, 2, "shuffle", False)
    if any(loaders.option(loader, *option) != Const(None) for option in ((3, "sampler"), (4, "batch_sampler"))):
        return
    # Without one seed for all, the ranks shuffle differently, and each makes up random data of its own.
    is_fixed = shuffles == Const(False) and is_a(dataset, InstanceKind.DATASET) and dataset.path
    is_indexed = is_a(dataset, InstanceKind.OBJECT) and classes.method_of(dataset.cls, "__getitem__", dataset)
    is_known = is_indexed or is_a(dataset, InstanceKind.DATASET) or type(dataset) is Tensor
    if is_fixed or (is_known and walk.uses("manual_seed")):
        rule.report(walk, "every rank trains on the whole dataset", (loader.at, _UNDIVIDED), (call.at, "trains here"))


def _is_only_told_the_epoch(scope: ast.AST, name: str) -> bool:
    """Returns whether the code calls the variable's set_epoch(), and otherwise only compares it with None."""
    nodes = inside([scope])
    told = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "set_epoch"}
    compared = {node.left for node in nodes if isinstance(node, ast.Compare)}
    tested = {node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)}
    reads = {node for node in nodes if isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Load}
    return bool(reads & told) and reads <= told | compared | tested


@rule.on_source(Called("DataLoader"))
def _loader_made(walk: Walk, call: SourceCall) -> None:
    if not (dataset := call.written(0, "dataset")) or call.is_open or not walk.uses("DistributedDataParallel"):
        return
    if len(call.args) > 3 or call.kwargs.keys() & {"sampler", "batch_sampler"}:
        return
    scope = walk.frames[-1].node if walk.frames else walk.project.tree(walk.scope.source)
    for name, sampler in walk.scope.names.items():
        if is_a(sampler, InstanceKind.SAMPLER) and sampler.at.source is call.at.source:
            divided = call._replace(at=sampler.at).written(0, "dataset")
            if divided and divided.text == dataset.text and _is_only_told_the_epoch(scope, name):
                lines = (call.at, _UNDIVIDED), (sampler.at, "is never given to a loader")
                rule.report(walk, "every rank trains on the whole dataset", *lines, advice=f"pass sampler={name}")
