"""Records which samples each rank takes from its loaders, and in what order."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Generator
from torch.utils import data
from torch.utils.data import dataloader

from samedevice.events.evidence import Pass
from samedevice.events.made_up import Question
from samedevice.events.sites import Site
from samedevice.job.frames import user_site
from samedevice.job.gpus.compat import modes_off
from samedevice.job.hooks import Watching, after, listen
from samedevice.job.observers import loaders
from samedevice.job.observers.silent import checksums, draws, flows, members, outbox
from samedevice.job.observers.silent.flows import Flows
from samedevice.job.observers.unanswered import can_answer
from samedevice.job.state import job

_PASSES, _SAMPLES, _INDICES = 8, 1024, 64  # of how many the contents are recorded


class _RunningPass(NamedTuple):
    facts: Pass
    length: int | None


@dataclass
class _SamplerUse:
    made: Site | None = None
    set_epoch_calls: int = 0  # since its latest pass began


class _Objects:
    def __init__(self) -> None:
        self.running_passes: weakref.WeakKeyDictionary[Any, _RunningPass] = weakref.WeakKeyDictionary()  # by iterator
        self.samplers: weakref.WeakKeyDictionary[Any, _SamplerUse] = weakref.WeakKeyDictionary()
        self.first_passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by loader


class _Passes:
    def __init__(self) -> None:
        self.counts: Counter[Site | None] = Counter()  # by the line that made the loader
        self.starting: _RunningPass | None = None  # workers get their first indices before the iterator is returned
        self.latest_batch: flows.Flow | None = None


def latest_batch() -> flows.Flow | None:
    return job.program[_Passes].latest_batch


def current_loader() -> Site | None:
    """The line that made the loader for which a batch is being made. A worker is forked while its pass starts."""
    starting = job.program[_Passes].starting
    return starting.facts.made if starting else job.program[loaders.InUse].made


def _sampler(sampler: Any) -> _SamplerUse:
    return job.lasting[_Objects].samplers.setdefault(sampler, _SamplerUse())


def _describe_sampler(facts: Pass, sampler: Any, whole: int) -> None:
    """Accelerate's and torch's samplers both repeat samples, so that every rank gets as many batches."""
    if isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1:
        facts.sharded, facts.sampler_made = True, _sampler(sampler).made
        facts.share, facts.divisions = sampler.rank, facts.divisions + 1
        facts.set_epoch_calls, facts.seed = _sampler(sampler).set_epoch_calls, sampler.seed
        _sampler(sampler).set_epoch_calls = 0
        if len(sampler) == sampler.num_samples and whole == len(sampler.dataset):  # type: ignore[arg-type]
            facts.repeats = max(sampler.total_size - whole, 0)
            facts.has_repeats = sampler.rank >= sampler.num_replicas - facts.repeats
    elif getattr(sampler, "num_processes", 1) > 1:
        facts.sharded, facts.divisions = True, facts.divisions + 1
        if sampler.even_batches and not sampler.drop_last and sampler.batch_size:
            share = sampler.batch_size // (sampler.num_processes if sampler.split_batches else 1)
            drawn = loaders.length_of(loaders.samplers_in(sampler)[-1]) or whole  # it may draw a sample several times
            facts.repeats = -drawn % (share * sampler.num_processes)
            facts.has_repeats = (sampler.num_processes - 1 - sampler.process_index) * share < facts.repeats


def _begin(loader: Any) -> _RunningPass:
    site = loaders.made_at(loader)
    passes = job.program[_Passes]
    passes.counts[site] += 1
    samplers = loaders.samplers_in(loader._index_sampler)
    generator = getattr(samplers[-1], "generator", None)
    facts = Pass(
        site,
        user_site(),
        passes.counts[site],
        loader=job.lasting[_Objects].first_passes.setdefault(loader, passes.counts[site]),
        shuffles=loaders.shuffles(loader._index_sampler),
        seed=draws.chosen_seed(generator if isinstance(generator, Generator) else None),
    )
    is_map = loader._dataset_kind == dataloader._DatasetKind.Map
    if is_map and (whole := loaders.length_of(loader.dataset)):
        facts.whole = whole
        for sampler in samplers:
            _describe_sampler(facts, sampler, whole)
        simple = type(samplers[-1]) in (data.RandomSampler, data.SequentialSampler) and len(samplers[-1]) == whole
        facts.covers_dataset = simple and not facts.sharded and not getattr(samplers[-1], "replacement", False)
        if facts.covers_dataset and facts.number <= _PASSES:
            with modes_off():
                facts.dataset = checksums.of_dataset(loader.dataset)
        members.remember(loader.dataset, facts)
        if facts.loader == facts.number <= _PASSES:
            with modes_off():
                members.record(loader, facts)
    return _RunningPass(facts, loaders.length_of(loader) if is_map else None)


def _take(running: _RunningPass, batch: Any) -> None:
    facts = running.facts
    with modes_off():
        rows, tensors = checksums.rows_in(batch), checksums.tensors_of(batch)
        if facts.samples < _SAMPLES and facts.number <= _PASSES and can_answer(Question.SAMPLES, *tensors):
            facts.prints.update(checksums.of_rows(batch))
        if not facts.batches and facts.number <= _PASSES:
            facts.first_batch = checksums.of_columns(batch)
        facts.samples, facts.batches = facts.samples + rows, facts.batches + 1
        facts.took_last = facts.batches == running.length
        flow = flows.Flow(facts, rows, facts.batches, padded=bool(facts.repeats) and facts.took_last)
        job.program[Flows].text_batch = None if tensors else flow
        job.program[_Passes].latest_batch = flow
        for tensor in tensors:
            flows.put(tensor, flow)
    if facts.number <= _PASSES:
        outbox.changed(facts, facts.batches)


def _on_skipped(iterator: Any, count: int) -> None:
    passes = job.lasting[_Objects].running_passes
    if (running := passes.get(iterator)) and running.length:
        passes[iterator] = running._replace(length=running.length - count)


def _on_pass(loader: Any) -> Watching:
    if not job.group_id:
        return
    passes = job.program[_Passes]
    passes.starting = running = _begin(loader)
    outcome = yield
    passes.starting = None
    if outcome.error is None:
        job.lasting[_Objects].running_passes[outcome.value] = running


def _on_index(index: Any, iterator: Any) -> None:
    running = job.program[_Passes].starting or job.lasting[_Objects].running_passes.get(iterator)
    if running and running.facts.number <= _PASSES and len(running.facts.order) < _INDICES:
        running.facts.order += [item for item in (index if isinstance(index, list) else [index]) if type(item) is int]


def _on_batch(iterator: Any) -> Watching:
    if (running := job.lasting[_Objects].running_passes.get(iterator)) is None:
        return
    outcome = yield
    if outcome.error is None:
        _take(running, outcome.value)
    elif isinstance(outcome.error, StopIteration):
        running.facts.ended = True
        job.program[Flows].text_batch = None
        if running.length is not None and running.facts.batches != running.length:
            running.facts.repeats = 0  # a subclass of the sampler does not pad
        outbox.amend(running.facts)


def _on_sampler_made(result: None, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    _sampler(sampler).made = user_site()


def _on_set_epoch(sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    _sampler(sampler).set_epoch_calls += 1


def install() -> None:
    listen(data.DataLoader, "__iter__")(_on_pass)
    loaders.BATCHES_SKIPPED.listen(_on_skipped)
    after(dataloader._BaseDataLoaderIter, "_next_index")(_on_index)
    listen(dataloader._BaseDataLoaderIter, "__next__")(_on_batch)
    after(data.DistributedSampler, "__init__")(_on_sampler_made)
    listen(data.DistributedSampler, "set_epoch")(_on_set_epoch)
