"""flash-attn 2: its compiled kernels are replaced, and so is its Python interface where it is not installed."""

import sys
from typing import Any

from samedevice import versions
from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.imports import after_import
from samedevice.job.library import Library, Substitute
from samedevice.job.patching import supply
from samedevice.job.state import job

_COMPILED = "flash_attn_2_cuda"


def _watch() -> None:
    from samedevice.job.libraries.flash_attn import kernels

    if sys.modules.setdefault(_COMPILED, kernels) is kernels:
        job.on_close(lambda: sys.modules.pop(_COMPILED, None))

    def refuse_old_release(package: Any) -> None:
        """Its kernels take other arguments."""
        if versions.release(getattr(package, "__version__", "2.7")) < (2, 7):
            stop = stop_at(Unsupported("flash-attn before 2.7", "upgrade it, or uninstall it for the rehearsal"))
            supply(kernels, fwd=stop, varlen_fwd=stop, fwd_kvcache=stop)

    after_import("flash_attn", refuse_old_release)


def _build(package: Any) -> None:
    from samedevice.job.libraries.flash_attn import interface, padding

    vars(package).update({name: value for name, value in vars(interface).items() if name.startswith("flash_attn_")})
    package.flash_attn_interface, package.bert_padding = interface, padding


LIBRARY = Library(
    watch=_watch,
    substitute=Substitute("2.8.3", _build, only_if_required=True),
    runs=True,
    unsupported=Unsupported(
        "a part of flash-attn that has no substitute", 'install it, or rehearse with attn_implementation="sdpa"'
    ),
    spellings=("flashattention",),
)
