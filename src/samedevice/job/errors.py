"""What samedevice knows about an exception. The facts travel with the exception itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from samedevice.job.state import job

if TYPE_CHECKING:
    from torch import Tensor

    from samedevice.events.crash import Crash
    from samedevice.events.refusals import Refusal
    from samedevice.events.terms import Unsupported
    from samedevice.job.observers.wrappers import WrapperCall

E = TypeVar("E", bound=BaseException)

_ATTRIBUTE = "_samedevice_notes"


class NotEmulatedError(RuntimeError):
    """The program needs something that virtual GPUs cannot do."""


class Notes:
    refusal: Refusal | None = None
    unsupported: Unsupported | None = None
    crash: Crash | None = None  # it is kept here because the exception may outlive the GpuSession that has the evidence
    is_recorded = False

    refused: tuple[tuple[str, Tensor], ...] = ()  # the tensors of the refusal, with the op's names for them
    function: Callable[..., Any] | None = None  # the outermost torch function that it passed through
    arguments: tuple[Any, ...] | None = None  # that function's arguments
    wrapper_calls: tuple[WrapperCall, ...] = ()  # the DataParallel calls that it passed through, the outermost first
    from_thread: BaseException | None = None  # the replica's exception that PyTorch raised again as this one
    from_worker: Crash | None = None  # the crash of the DataLoader worker whose exception PyTorch raised again

    @functools.cached_property
    def identity(self) -> object:
        """It tells the exception from others, and keeps none of its tensors alive."""
        return object()

    def __getstate__(self) -> dict[str, Any]:
        """An exception may be sent to another process, where its tensors and frames must not follow it."""
        return {name: getattr(self, name) for name in ("refusal", "unsupported", "crash", "is_recorded")}


class Raising:
    """Once the observers are installed, they hear of each error here, since the program may catch it."""

    announce: Callable[[BaseException], None] | None = None


def _announced(error: E) -> E:
    if announce := job.lasting[Raising].announce:
        announce(error)
    return error


def notes_on(error: BaseException) -> Notes:
    notes: Notes = vars(error).setdefault(_ATTRIBUTE, Notes())
    return notes


def refused(refusal: Refusal, error: E, *tensors: tuple[str, Tensor]) -> E:
    """Mark an exception as one that only CUDA or NCCL raises."""
    notes = notes_on(error)
    notes.refusal, notes.refused = refusal, tensors
    return _announced(error)


def not_emulated(unsupported: Unsupported) -> NotEmulatedError:
    error = NotEmulatedError(unsupported.feature)
    notes_on(error).unsupported = unsupported
    return _announced(error)


def stop_at(unsupported: Unsupported) -> Callable[..., NoReturn]:
    """Make a replacement for a function that needs a physical GPU."""

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        job.unchecked(f"what needs {unsupported.feature}")  # the program may catch the error and take another path
        raise not_emulated(unsupported)

    return stop


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception, and then each exception that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
