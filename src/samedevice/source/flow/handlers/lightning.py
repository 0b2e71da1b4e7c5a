"""Calls the hooks of a LightningModule as Lightning's Trainer does on a GPU."""

from __future__ import annotations

from samedevice.source.flow import classes, modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Fact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import GPU, Instance, Rank, Tensor

_STAGES = {"training_step": "train", "validation_step": "validation", "test_step": "test", "predict_step": "predict"}
# With one of these, the module decides itself where its layers or its batches go.
_PLACING_HOOKS = ("configure_model", "transfer_batch_to_device")


def _call_hook(walk: Walk, module: Instance, name: str, call: SourceCall) -> None:
    if hook := classes.method_of(module.cls, name, module):
        batch = [Tensor(GPU, 1, holds_tensors=True)] if name in _STAGES else []
        walk.invoke(hook, call._replace(args=batch, kwargs={}, is_open=True))


def run(walk: Walk, module: Instance, call: SourceCall) -> None:
    if any(classes.method_of(module.cls, name, module) for name in _PLACING_HOOKS):
        return modules.escape(walk, module)
    for name in ("global_rank", "local_rank"):
        walk.write(module.attributes, name, Rank())
    _call_hook(walk, module, "setup", call)
    modules.move(walk, module, GPU)
    walk.write(module.attributes, "_device", GPU)
    _call_hook(walk, module, "on_fit_start", call)
    for step, stage in _STAGES.items():
        for layer in modules.with_submodules(module):
            walk.note(layer, {Fact.TRAINING: stage == "train", Fact.MODE_SET_AT: call.at})
        with walk.within(no_grad=stage != "train"):
            for name in (f"on_{stage}_start", f"on_{stage}_epoch_start", f"on_{stage}_batch_start", step):
                _call_hook(walk, module, name, call)
    return None
