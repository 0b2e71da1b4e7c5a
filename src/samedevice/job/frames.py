"""Tells the frames of the user's program from those of libraries and of samedevice."""

from __future__ import annotations

import os
import sys
import threading
from enum import Enum, auto
from types import FrameType

from samedevice.events.sites import Arrival, Caller, Origin, Site
from samedevice.job.state import job

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DROP_INS = os.path.join(_OURS, "dropins", "")  # they are part of the program, like any library
_STANDARD_LIBRARY = os.path.dirname(threading.__file__) + os.sep
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})

Trace = list[tuple[FrameType, int]]  # the frames of a traceback with their lines, the outermost first


class Author(Enum):
    USER = auto()
    LIBRARY = auto()
    OURS = auto()


USER, LIBRARY, OURS = Author


class Frameworks(set[str]):
    """The imported packages whose code is never the user's, even in an editable install."""


class _Authors(dict[str, Author]):
    """Caches the author of each source file, by file name."""


class _ThreadStart(threading.local):
    site: Site | None = None


thread_start = _ThreadStart()  # the work of a thread that runs only library code belongs to the line that started it


def author(frame: FrameType) -> Author:
    file, known = frame.f_code.co_filename, job.lasting[_Authors]
    if file not in known:
        known[file] = author_of_file(file, str(frame.f_globals.get("__name__")))
    return known[file]


def is_ours(file: str) -> bool:
    return file.startswith(_OURS) and not file.startswith(_DROP_INS)


def author_of_file(file: str, module: str) -> Author:
    if is_ours(file):
        return OURS
    package = module.partition(".")[0]
    generated = file.startswith("<") and (module != "__main__" or "--multiprocessing-fork" in sys.orig_argv)
    installed = file.startswith((_STANDARD_LIBRARY, _DROP_INS)) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))
    launcher = os.path.dirname(file) == os.path.dirname(sys.executable) or file.endswith(".exe\\__main__.py")
    framework = package == "torch" or package in job.lasting[Frameworks]
    return LIBRARY if generated or installed or launcher or framework else USER


def site_of(frame: FrameType, line: int | None = None) -> Site:
    return Site(frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name)


def function_name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def caller() -> Caller:
    """Find the user's innermost line on this thread's stack, and the library function that it called."""
    frame: FrameType | None = sys._getframe(1)
    known, called = job.lasting[_Authors], None
    while frame is not None:
        # Reading f_code raises an audit event, which is slow, so a module that is known is told by its globals.
        whose = known.get(frame.f_globals.get("__file__", ""), USER)
        if whose is USER:
            whose = author(frame)
        if whose is USER:
            break
        if whose is LIBRARY:
            called = frame
        frame = frame.f_back
    return Caller(site_of(frame) if frame else thread_start.site, function_name(called) if called else "")


def origin_here(action: Arrival, bare: bool = False) -> Origin:
    return Origin(action, *caller(), bare)


def user_site() -> Site | None:
    return caller().site


def calling_frame() -> FrameType | None:
    """Return the frame that called the patched function which is now running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and author(frame) is OURS:
        frame = frame.f_back
    return frame


def user_stack(frame: FrameType | None) -> list[Site]:
    """List the user's lines that lead to a frame, the outermost first."""
    stack = []
    while frame is not None:
        if author(frame) is USER:
            stack.append(site_of(frame))
        frame = frame.f_back
    return stack[::-1]
