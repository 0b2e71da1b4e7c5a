"""xformers: its memory-efficient attention is replaced, also where xformers is not installed."""

from types import ModuleType
from typing import Any

from samedevice.events.terms import Unsupported
from samedevice.job.hooks import around
from samedevice.job.imports import after_import
from samedevice.job.library import Library, Substitute
from samedevice.job.patching import supply

_ENTRIES = ("_memory_efficient_attention", "_memory_efficient_attention_forward")


def _attend(original: Any, inp: Any, op: Any = None) -> Any:
    from samedevice.job.libraries.xformers import attention

    inp.validate_inputs()
    return attention.memory_efficient_attention(inp.query, inp.key, inp.value, inp.attn_bias, inp.p, inp.scale)


def _replace_attention(fmha: Any) -> None:
    for name in _ENTRIES:
        if hasattr(fmha, name):  # since 0.0.35, the attention is in another package
            around(fmha, name)(_attend)


def _watch() -> None:
    after_import("xformers.ops.fmha", _replace_attention)
    # This extension is never called, and fails to load where torch has not brought the same CUDA.
    after_import("xformers.flash_attn_3", lambda package: supply(package, _C=ModuleType("_C")))


def _build(package: Any) -> None:
    import torch

    from samedevice.job.libraries.xformers import attention

    package.ops = ModuleType("ops")
    package.ops.fmha, package.ops.unbind = ModuleType("fmha"), torch.unbind
    package.ops.fmha.attn_bias = ModuleType("attn_bias")
    for module in (package.ops, package.ops.fmha):
        module.memory_efficient_attention = attention.memory_efficient_attention
    for module in (package.ops, package.ops.fmha, package.ops.fmha.attn_bias):
        module.AttentionBias, module.LowerTriangularMask = attention.AttentionBias, attention.LowerTriangularMask


LIBRARY = Library(
    watch=_watch,
    substitute=Substitute("0.0.33", _build, only_if_required=True),
    runs=True,
    unsupported=Unsupported(
        "a part of xformers that has no substitute",
        "install it, or rehearse with torch.nn.functional.scaled_dot_product_attention",
    ),
)
