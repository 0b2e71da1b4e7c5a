"""Walks the classes that no script has run, as the libraries that they derive from would run them on GPUs."""

from __future__ import annotations

import ast
import re

from samedevice.source.flow import classes, modules
from samedevice.source.flow.events import SourceCall
from samedevice.source.flow.facts import Fact, InstanceKind, WrapperStyle
from samedevice.source.flow.handlers import calls, lightning, wrappers
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import GPU, Class, Function, Instance, Ref
from samedevice.source.parsing import At

MAY_HAVE_ONE = re.compile(r"def (forward|training_step|compute_loss)\b")
_MAKE_TENSORS = frozenset(
    f"torch.{name}" for name in ("zeros", "ones", "arange", "linspace", "rand", "randn", "full", "eye", "tensor")
)
# Under these, the model that Trainer passes on has all of its own attributes.
_KEEP_ATTRIBUTES = ("deepspeed", "deepspeed=", "fsdp", "fsdp=", "device_map=", "HfArgumentParser", "TrlParser")


def _words(walk: Walk, cls: Class, node: ast.AST) -> frozenset[str]:
    return walk.project.words(cls.scope.source, [node])


def _other_methods(walk: Walk, cls: Class) -> list[ast.FunctionDef]:
    unreached = (node for name, node in cls.methods.items() if name[0] != "_" and node not in walk.project.walked)
    return [node for node in unreached if _words(walk, cls, node) & _MAKE_TENSORS]


def _on_a_gpu(walk: Walk, cls: Class, anything: SourceCall) -> Instance | None:
    model: Instance = calls.instantiate(walk, cls, anything)
    if not (modules.is_module(model) and modules.has_weights(model)):
        return None
    for part in modules.with_submodules(model):
        walk.note(part, {Fact.TRAINING: None})
        for name in modules.plain_attributes(part):
            if walk.uses(f"their {name}"):  # Code elsewhere may move it.
                walk.write(part.attributes, name, None)
    modules.move(walk, model, GPU)
    return model


def _walk_model(walk: Walk, cls: Class, anything: SourceCall) -> None:
    project, has_steps = walk.project, "training_step" in cls.methods
    is_placed = cls.node in project.placed_classes or cls.methods.get("training_step") in project.walked
    if cls.node in project.cpu_classes or (is_placed and not _other_methods(walk, cls)):
        return
    if (model := _on_a_gpu(walk, cls, anything)) is None:
        return
    if not is_placed and has_steps:
        lightning.run(walk, model, anything)
    elif not is_placed:
        with walk.within(in_lone_model=True):
            walk.invoke(model, anything)
    for method in _other_methods(walk, cls):
        mark = len(walk.trail)
        sets_weights = any(
            word.endswith(("data", "data=", "weight=", "copy_", "Parameter")) for word in _words(walk, cls, method)
        )
        with walk.within(in_lone_model=True, may_precede_move=sets_weights):
            walk.invoke(Function(method, cls.scope, cls, model), anything)
        walk.undo(mark)


def _walk_trainer(walk: Walk, cls: Class, anything: SourceCall) -> None:
    """On several GPUs, the Trainer of transformers passes compute_loss() a model in DDP or DataParallel."""
    trainer = Instance(InstanceKind.OBJECT, anything.at, cls=cls)
    may_keep_attributes = not walk.uses("TrainingArguments") or walk.uses(*_KEEP_ATTRIBUTES)
    for style in (WrapperStyle.DDP, WrapperStyle.DATA_PARALLEL):
        model = wrappers.wrap(walk, style, None, anything._replace(is_open=False))
        walk.note(model, {Fact.REPLICATES: False})  # Trainer averages the replicas' losses.
        with walk.within(doubtful=may_keep_attributes or style is WrapperStyle.DATA_PARALLEL):
            walk.invoke(Function(cls.methods["compute_loss"], cls.scope, cls, trainer), anything._replace(args=[model]))


def walk_through(walk: Walk, cls: Class) -> None:
    at = At(cls.scope.source, cls.node)
    anything = SourceCall.with_anything(at)
    bases = [base.path for base in classes.ancestry(cls) if type(base) is Ref]
    with walk.bounded(at), walk.within(uncertain=True):
        if cls.methods.keys() & {"forward", "training_step"} and not any(base.endswith("Trainer") for base in bases):
            _walk_model(walk, cls, anything)
        elif "compute_loss" in cls.methods and any(re.fullmatch(r"transformers\..*Trainer", base) for base in bases):
            _walk_trainer(walk, cls, anything)
        walk.finish()
    walk.undo(0)
