"""A framework has to rebuild a loader, or cut up its batches, to give each rank a share."""

from samedevice.detection import libraries, syntax
from samedevice.detection.crashes import fails
from samedevice.detection.libraries import LibraryError, facts
from samedevice.detection.rule import Rule
from samedevice.events.crash import Crash
from samedevice.events.terms import Step
from samedevice.report.model import Finding

_OWN_BATCHES = (
    "set dispatch_batches=False, in Accelerator's DataLoaderConfiguration or in TrainingArguments' accelerator_config"
)
_OWN_SAMPLER = "set use_distributed_sampler=False, and let the sampler give each rank its own share"

rule = Rule(__name__, advice=f"let each rank read its own batches: {_OWN_BATCHES}")

_SENT = "rank 0 reads the batches and sends each rank a slice"
_SPLIT = LibraryError(
    "accelerate",
    "needs to be a round multiple of the number of processes",
    "split_batches cuts each batch among the ranks, and the batch size is not a multiple of their number",
    "choose a batch size that the number of ranks divides, or turn split_batches off",
)
_ERRORS = (
    _SPLIT,
    LibraryError(
        "accelerate",
        "You can't use batches of different size with `dispatch_batches=True`",
        f"{_SENT}, which needs batches of one shape",
        f"pad all batches to one length, or {_OWN_BATCHES}",
    ),
    LibraryError(
        "accelerate",
        "Can only concatenate tensors but got",
        f"{_SENT}, which needs batches that hold only tensors",
        f"leave everything but tensors out of the batch, or {_OWN_BATCHES}",
    ),
    LibraryError(
        "lightning",
        "can't inject a (distributed) sampler into your batch sampler",
        "Lightning cannot rebuild this batch sampler around a DistributedSampler",
        _OWN_SAMPLER,
    ),
    LibraryError(
        "lightning",
        "Trying to inject a modified sampler into the batch sampler",
        "Lightning cannot rebuild this batch sampler, because it takes no `sampler` argument",
        _OWN_SAMPLER,
    ),
    LibraryError(
        "lightning",
        "Trying to inject custom `Sampler` into the",
        "Lightning cannot rebuild this subclass of DataLoader, because it does not keep its arguments as attributes",
        f"keep each argument of __init__ in an attribute of the same name, or {_OWN_SAMPLER}",
    ),
    LibraryError(
        "lightning",
        "You seem to have configured a sampler in your DataLoader which does not provide",
        "Lightning cannot divide a sampler that has no finite length",
        f"give the sampler a __len__, or {_OWN_SAMPLER}",
    ),
)
libraries.in_logs(rule, _ERRORS)


@rule.on_crash
def _crash(crash: Crash) -> Finding | None:
    error = libraries.raised(crash, _ERRORS)
    if not error or (error.package == "accelerate" and not libraries.went_through(crash, "accelerate.data_loader.")):
        return None
    known = facts(crash)
    if error.package == "lightning":
        chosen = known.steps.get(Step.LIGHTNING)
    else:
        chosen = libraries.setting(crash, "split_batches" if error is _SPLIT else "dispatch_batches")
        chosen = chosen or known.steps.get(Step.TRAINING_ARGUMENTS) or known.steps.get(Step.ACCELERATOR)
    # A loader that the framework has rebuilt counts as made by the line that prepared it.
    made = known.loader if "Loader" in syntax.text(known.loader) else libraries.call(crash, "DataLoader")
    lines = fails(crash), (made or known.loader, "the loader is made here"), (chosen, "the settings are chosen here")
    return rule.finding(error.message, *lines, advice=error.advice)
