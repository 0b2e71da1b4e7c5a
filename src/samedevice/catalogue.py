"""The names, severities and pages of the rules. Reading them imports no detector, so the command starts quickly."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

_RULES = Path(__file__).with_name("rules")


class Page(NamedTuple):
    """A rule's page.md. Its heading gives the severity, and its first paragraph is the summary."""

    name: str
    severity: str
    summary: str
    text: str


def folder(name: str) -> Path:
    return _RULES / name.replace("-", "_")


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(sorted(page.parent.name.replace("_", "-") for page in _RULES.glob("*/page.md")))


@functools.cache
def get(name: str) -> Page:
    text = (folder(name) / "page.md").read_text("utf-8")
    heading, summary = text.split("\n\n")[:2]
    return Page(name, re.findall(r"\((error|warning|note)\)", heading)[0], " ".join(summary.split()), text)


def unknown(name: str) -> str:
    """The message for a name that no rule has."""
    import difflib

    close = difflib.get_close_matches(name, names(), n=1)
    hint = f"did you mean '{close[0]}'?" if close else "`samedevice explain` lists them."
    return f"there is no rule '{name}'; {hint}"
