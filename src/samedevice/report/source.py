"""The text of the user's files, read as Python reads it."""

from __future__ import annotations

import functools
import os
import tokenize


@functools.cache
def text_of(file: str) -> str:
    try:
        with tokenize.open(file) as source:
            return source.read()
    except (OSError, SyntaxError, UnicodeDecodeError):
        return ""


def line_of(file: str, line: int) -> str:
    return "".join(text_of(file).split("\n")[line - 1 : line]).strip()


def short_path(file: str) -> str:
    """Relative, if it lies in the working folder."""
    return file.removeprefix(os.path.join(os.getcwd(), ""))
