"""Describes an exception as far as that is possible without torch."""

from __future__ import annotations

import re
import sys

from samedevice.events.crash import Crash
from samedevice.events.terms import Unsupported
from samedevice.job import library
from samedevice.job.errors import causes_of, notes_on
from samedevice.job.frames import LIBRARY, OURS, USER, Trace, author, function_name, site_of

_NEVER_THE_PROGRAM = frozenset({"torch", *sys.stdlib_module_names})
_PROGRAMMING_ERRORS = (AttributeError, NameError, KeyError, AssertionError)  # C++ ops do not raise these


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def _libraries_at_fault(trace: Trace) -> frozenset[str]:
    """A library that calls back into the program, or only wraps a call of torch, is not where the program failed."""
    packages: set[str] = set()
    for frame, _ in trace:
        package = function_name(frame).partition(".")[0]
        if author(frame) is USER or package == "torch":
            packages.clear()
        elif author(frame) is LIBRARY:
            packages.add(package)
    return frozenset(packages)


def _unsupported_library(crash: Crash) -> Unsupported | None:
    """Name the library that needs a physical GPU, if the program failed inside one or could not import it."""
    packages = [function.partition(".")[0] for function in crash.functions]
    suspects = packages[-1:]
    if is_missing := crash.type in ("ImportError", "ModuleNotFoundError", "PackageNotFoundError"):
        suspects += [*packages, *re.findall(r"\w+", crash.message.lower().replace("-", "_"))]
    for suspect in suspects:
        for name, known in library.every().items():
            is_named = suspect == name or suspect.startswith(known.spellings)
            if known.unsupported and is_named and (is_missing or not known.runs):
                return known.unsupported
    return None


def outline(errors: list[BaseException], trace: Trace) -> Crash:
    """The first error is the uncaught one, and the others are those that it relays from other threads."""
    error = errors[0]
    stack = [site_of(frame, line) for frame, line in trace if author(frame) is USER]
    # A program that is installed as a package has no frames that count as the user's.
    installed = [
        site_of(frame, line)
        for frame, line in trace
        if author(frame) is LIBRARY and function_name(frame).partition(".")[0] not in _NEVER_THE_PROGRAM
    ]
    crash = Crash(
        type=type(error).__name__,
        message=_text(error),
        location=next(reversed(stack or installed), None),
        stack=stack,
        functions=[function_name(frame) for frame, _ in trace if author(frame) is not OURS],
        libraries=_libraries_at_fault(trace),
        messages="\n".join(f"{type(cause).__name__}: {_text(cause)}" for cause in causes_of(error)),
        internal=bool(trace) and author(trace[-1][0]) is OURS and isinstance(error, _PROGRAMMING_ERRORS),
    )
    notes = [notes_on(cause) for relayed in errors for cause in causes_of(relayed)]
    crash.unsupported = next((note.unsupported for note in notes if note.unsupported), None)
    if crash.unsupported is None and not any(note.refusal for note in notes):
        crash.unsupported = _unsupported_library(crash)
    return crash
