"""The report for a person. Everything goes through Text, so that the user's code is never read as markup."""

from __future__ import annotations

from collections import Counter

from rich.console import Console
from rich.text import Text

from samedevice.report.model import PHASES, Finding, Place, Report
from samedevice.report.source import line_of

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MAX_CODE = 100


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(
        *(_printable(part) if isinstance(part, str) else (_printable(part[0]), part[1]) for part in parts)
    )


def _places(places: list[Place], width: int) -> list[Text]:
    """Notes stand beside the code if there is room, and else beneath it."""
    labels = [f"{place.file}:{place.line}" for place in places]
    code = [line_of(place.file, place.line) for place in places]
    code = [text if len(text) <= _MAX_CODE else text[: _MAX_CODE - 3] + "..." for text in code]
    left, middle = (max(map(len, column), default=0) for column in (labels, code))
    beside = all(left + middle + len(place.note) + 7 <= width for place in places)
    lines = []
    for label, text, place in zip(labels, code, places, strict=True):
        start = ("  ", (label.ljust(left), "cyan"), "  ")
        if beside:
            lines.append(_line(*start, text.ljust(middle), "   ", (place.note, "yellow")))
        else:
            lines += [_line(*start, text), _line(" " * min(left + 6, 24), (place.note, "yellow"))]
    return lines


def _finding(finding: Finding, width: int) -> list[Text]:
    ranks = f" (rank{'s' * (len(finding.ranks) > 1)} {', '.join(map(str, finding.ranks))})" if finding.ranks else ""
    return [
        _line(
            (f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity]), (f": {finding.message}", "bold"), ranks
        ),
        *_places([place for place in (finding.location, *finding.causes) if place], width),
        _line(("  fix: ", "green"), finding.fix),
        _line((f"  more: samedevice explain {finding.rule}", "dim")),
        Text(),
    ]


def _coverage(report: Report) -> Text:
    covered = [f"{sum(gpu.used for gpu in report.gpus)} of {_count(len(report.gpus), 'GPU')}"]
    covered += [_count(report.processes, "process")] if report.processes else []
    covered += [_count(report.optimizer_steps, "optimizer step")] if report.optimizer_steps else []
    missed = [] if report.optimizer_steps else ["an optimizer step"]
    missed += [phase for phase in PHASES if phase not in report.phases]
    return _line(
        "covered: ", ", ".join(covered + report.phases), f"; not reached: {', '.join(missed)}" if missed else ""
    )


def _verdict(report: Report) -> Text:
    severities = Counter(finding.severity for finding in report.findings)
    counts = [_count(severities[severity], severity) for severity in _COLOURS if severities[severity]]
    words = ", ".join(counts if report.verdict == "findings" else [report.verdict, *counts])
    style = {"clean": "bold green", "findings": "bold red", "inconclusive": "bold yellow"}[report.verdict]
    return _line((words, style), f" in {report.seconds:.1f} s")


def show(report: Report) -> None:
    console = Console(stderr=True)
    if not report.emulated:
        lines = [_line(f"samedevice: {doubt}") for doubt in report.doubts]
    else:
        lines = [Text()]
        for finding in report.findings:
            lines += _finding(finding, console.width)
        heading = "unsupported: " if report.outcome == "unsupported" else "inconclusive: "
        lines += [_line((heading, "bold yellow"), doubt) for doubt in report.doubts]
        lines += [_line(("unchecked: ", "yellow"), what) for what in report.unchecked]
        lines += [_coverage(report), _verdict(report)]
    for line in lines:
        console.print(line, soft_wrap=True)
