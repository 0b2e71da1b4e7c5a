"""The catalogue of rules. Each is a page whose first line gives its name and severity. No torch."""

from __future__ import annotations

import difflib
import functools
import re
from pathlib import Path
from typing import NamedTuple

_PAGES = Path(__file__).with_name("pages")


class Rule(NamedTuple):
    name: str
    severity: str
    summary: str
    page: str


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(sorted(page.stem for page in _PAGES.glob("*.md")))


@functools.cache
def get(name: str) -> Rule:
    page = (_PAGES / f"{name}.md").read_text("utf-8")
    heading, summary = page.split("\n\n")[:2]
    return Rule(name, re.findall(r"\((error|warning|note)\)", heading)[0], " ".join(summary.split()), page)


def unknown(name: str) -> str:
    """One sentence for a name that is not a rule's."""
    close = difflib.get_close_matches(name, names(), n=1)
    return f"there is no rule '{name}'; " + (
        f"did you mean '{close[0]}'?" if close else "`samedevice explain` lists them."
    )
