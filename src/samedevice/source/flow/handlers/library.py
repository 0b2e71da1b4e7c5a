"""Handles calls of a library's functions and classes. Those of torch and the built-ins are passed on."""

from __future__ import annotations

import re
import sys
from typing import Any

from samedevice.source.flow import modules
from samedevice.source.flow.events import KEYWORD_ONLY, SourceCall, WalkEvent
from samedevice.source.flow.facts import Fact, InstanceKind, ProcessFact, WrapperStyle
from samedevice.source.flow.handlers import batches, builtins, layers, pytorch, ranks, texts, wrappers
from samedevice.source.flow.interpreter import Walk
from samedevice.source.flow.values import (
    Const,
    Instance,
    Items,
    NumpyArray,
    PythonNumber,
    Rank,
    Repeated,
    Tensor,
    constant,
    element,
    is_a,
)

_MODEL_CLASS = re.compile(
    r"transformers\.(?:.*\.)?\w+(?:Model|For[A-Z]\w+)(\.from_pretrained|\.from_config)?"
    r"|diffusers\.(?:.*\.)?(\w+Model|Autoencoder\w+)(\.from_pretrained)?"
)
_KNOWN = ("torch", "accelerate", "transformers", "lightning", "pytorch_lightning", "torchmetrics", "samedevice")
_VISION_MODEL = re.compile(
    r"timm\.(models\.)?create_model|torchvision\.models\.((?!detection)\w+\.)?([a-z]\w*\d\w*|alexnet|googlenet|@)"
)
# What these are given is only read.
_HARMLESS = frozenset({*sys.stdlib_module_names, "numpy", "wandb", "matplotlib", "sklearn", "loguru"}) - {
    "functools",
    "threading",
    "multiprocessing",
    "concurrent",
    "importlib",
    "runpy",
    "types",
    "argparse",
    "collections",
    "itertools",
}
_DEFERS_TO_A_TENSOR = frozenset({"mean", "sum", "max", "min", "std", "var", "prod"})  # NumPy calls its own method.
_CONVERTS = _DEFERS_TO_A_TENSOR | frozenset(
    re.findall(
        r"\w+",
        "abs append argmax argmin argsort array asarray average clip concatenate cumsum dot exp expand_dims hstack "
        "isfinite isinf isnan log log10 median percentile power save savetxt sqrt stack unique "
        "unravel_index vstack where",
    )
)
_ADAPTS = re.compile(r"peft\.(get_peft_model|prepare_model_for_\w+_training)")
_TOKENIZER = re.compile(r"transformers\.\w*Tokenizer(Fast)?(\.from_pretrained)?")


def _accelerator(walk: Walk, call: SourceCall) -> Instance:
    walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    plugin: Any = call.kwargs.get("fsdp_plugin")
    facts: dict[str, Any] = {
        Fact.IS_DROP_IN: call.path.startswith("samedevice"),
        Fact.MAY_STAY_ON_CPU: call.kwargs.get("cpu") == Const(True)
        or "device_placement" in call.kwargs
        or bool(call.args),
        Fact.HAS_PLUGIN: any(name.endswith("_plugin") for name in call.kwargs),
        Fact.OFFLOADS: is_a(plugin, InstanceKind.PLUGIN) and plugin[Fact.OFFLOADS] and call.at,
    }
    if not facts[Fact.MAY_STAY_ON_CPU] and "kwargs_handlers" not in call.kwargs and not walk.uses("init_process_group"):
        walk.write(walk.facts, ProcessFact.NCCL_GROUP_AT, walk.statement)
    return Instance(InstanceKind.ACCELERATOR, call.at, attributes=facts)


def _convert(walk: Walk, call: SourceCall) -> None:
    for position, value in enumerate(call.args[:2]):
        written = call.written(position)
        if written and not (call.name in _DEFERS_TO_A_TENSOR and type(value) is Tensor):
            walk.tell(WalkEvent.READ_BY_NUMPY, written, value)


def call(walk: Walk, call: SourceCall) -> Any:
    path, name = call.path, call.name
    package = path.partition(".")[0]
    walk.library_calls += package in _KNOWN
    if path in ("os.path.join", "pathlib.Path"):
        modules.escape(walk, *call.args)
        return texts.joined_path(walk, call)
    if path.startswith("torchvision.datasets.") and name[0].isupper():
        return Instance(InstanceKind.DATASET, call.at, path)
    if package == "torch":
        return pytorch.call(walk, call)
    if package == "builtins" or package == "tqdm":
        return builtins.call(walk, call)
    if path in ("os.environ.get", "os.getenv"):
        return ranks.of_environment(call.argument(0, "key"), call.argument(1, "default"))
    if package in ("accelerate", "samedevice") and name == "Accelerator":
        return _accelerator(walk, call)
    if package == "apex" and name == "DistributedDataParallel":
        return wrappers.wrap(walk, WrapperStyle.DDP, call.argument(0, "module"), call._replace(args=[], kwargs={}))
    if path == "samedevice.DataParallel":
        return wrappers.wrap(walk, WrapperStyle.DROP_IN, call.argument(0, "module"), call)
    if path == "samedevice.DataLoader":
        return batches.loader(walk, call)
    if path == "samedevice.unwrap":
        return modules.unwrap(call.argument(0, "model"))
    if name == "FullyShardedDataParallelPlugin":
        return Instance(
            InstanceKind.PLUGIN, call.at, attributes={Fact.OFFLOADS: call.kwargs.get("cpu_offload") == Const(True)}
        )
    if name == "Trainer" and "lightning" in package:
        walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
        return Instance(
            InstanceKind.TRAINER,
            call.at,
            attributes={
                Fact.USES_GPU: constant(call.argument(KEYWORD_ONLY, "accelerator", Const("auto")))
                in ("auto", "gpu", "cuda")
            },
        )
    if _TOKENIZER.fullmatch(path):
        return Instance(InstanceKind.TOKENIZER, call.at)
    if (
        _MODEL_CLASS.fullmatch(path)
        or _VISION_MODEL.fullmatch(path)
        or (package == "torchmetrics" and name[0].isupper())
    ):
        return layers.whole_model(walk, call)
    first: Any = next(iter(call.args), None)
    if path == "copy.deepcopy" and (modules.is_module(first) or type(first) is Tensor):
        return modules.copied(walk, first) if modules.is_module(first) else first
    if package == "peft" and _ADAPTS.fullmatch(path) and is_a(model := call.argument(0, "model"), InstanceKind.MODULE):
        return model  # The adapters lie where the model does, and its attributes are passed on.
    if path in ("collections.OrderedDict", "munch.Munch"):
        return builtins.dictionary(walk, call)
    if package == "einops" and type(first) is Tensor:
        return Tensor(first.device, int(name != "reduce"), first.origin, presumed=first.presumed)
    if path in ("itertools.cycle", "itertools.islice") and is_a(first, InstanceKind.LOADER):
        return Repeated(element(first))
    if path in ("apex.amp.initialize", "apex.parallel.convert_syncbn_model"):
        return Items(tuple(call.args[:2])) if name == "initialize" and len(call.args) > 1 else first
    if (package == "numpy" and name in _CONVERTS) or path.startswith(
        ("sklearn.metrics.", "matplotlib.pyplot.", "scipy.stats.")
    ):
        _convert(walk, call)
    if package in _HARMLESS:
        modules.escape(walk, *(value for value in call.args if type(value) is Rank))
        return NumpyArray() if package == "numpy" else PythonNumber(call.at) if package == "math" else None
    walk.collection_changes += 1
    if package != "torchvision":
        walk.write(walk.facts, ProcessFact.MAY_HAVE_GROUP, True)
    return modules.escape(walk, *call.args, *call.kwargs.values())
