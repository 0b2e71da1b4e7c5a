"""The samedevice command."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from samedevice import __version__, rules
from samedevice.cards import CARDS
from samedevice.files import home
from samedevice.report.model import Report
from samedevice.run import command, protection, session, settings
from samedevice.run.command import UsageError

_EXIT_CODES = {"clean": 0, "findings": 1, "inconclusive": 3}
_FILE = click.Path(path_type=Path)


def _check_writable(**files: Path | None) -> None:
    for option, file in files.items():
        if file and (file.is_dir() or not file.absolute().parent.is_dir()):
            raise UsageError(f"--{option} needs a file in a folder that exists, not '{file}'.")


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write '{file}': {error.strerror}.") from error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def samedevice() -> None:
    """Rehearse a PyTorch job on virtual GPUs: fail where real GPUs would, and name the line to change."""


def _job_options(function: Callable[..., int]) -> Callable[..., int]:
    """Those that run and compare share."""
    for option in reversed(
        [
            click.option("--card", metavar="MODEL", help=f"Their model: {', '.join(CARDS)}.  [default: a100]"),
            click.option("--spawn", is_flag=True, help="Start child processes as Windows and macOS do."),
            click.option(
                "--quick", is_flag=True, help="Shorten loaders and loops, to reach every phase of a long job."
            ),
            click.option("--timeout", type=float, metavar="S", help="End the job after this many seconds."),
            click.option(
                "--ignore", multiple=True, metavar="RULE", help="Leave out a rule's findings. May be repeated."
            ),
            click.option("--json", "json_file", type=_FILE, metavar="FILE", help="Also write the report as JSON."),
            click.argument("words", nargs=-1, metavar="[--] COMMAND..."),
        ]
    ):
        function = option(function)
    return function


def _deliver(report: Report, json_file: Path | None, html_file: Path | None = None) -> int:
    from samedevice.report import html_view, json_view, terminal

    terminal.show(report)
    for file, view in ((json_file, json_view), (html_file, html_view)):
        if file:
            _write(file, view.render(report))
    return _EXIT_CODES[report.verdict]


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", type=int, metavar="N", help="How many GPUs, from 1 to 64.  [default: 2]")
@_job_options
@click.option("--html", "html_file", type=_FILE, metavar="FILE", help="Also write the report as one web page.")
@click.option("--memory", metavar="SIZE", help="Give each GPU this much, such as 16GiB, and count it as CUDA would.")
@click.option("--keep-files", is_flag=True, help="Do not undo what the job writes, renames or deletes.")
@click.option("--twice", is_flag=True, help="Run again on the first run's files, to rehearse resuming.")
def run(words: tuple[str, ...], json_file: Path | None, html_file: Path | None, **flags: Any) -> int:
    """Run COMMAND, unchanged, on virtual GPUs.

    COMMAND is a Python script or any command line. The report goes to stderr.
    Exit status: 0 clean, 1 findings, 2 wrong usage, 3 inconclusive.
    """
    if not words:
        raise UsageError("Name the job to run, as in `samedevice run train.py`.")
    _check_writable(json=json_file, html=html_file)
    return _deliver(session.rehearse(command.resolve(words), settings.load(Path.cwd(), **flags)), json_file, html_file)


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", default="1,2", metavar="N,M", help="The counts, the baseline first.  [default: 1,2]")
@_job_options
def compare(words: tuple[str, ...], gpus: str, json_file: Path | None, **flags: Any) -> int:
    """Run COMMAND at each number of GPUs, and show what differs.

    {gpus} in COMMAND stands for the count. Dropout is switched off, and the baseline runs twice.
    """
    from samedevice.run import compare as runs

    if not words:
        raise UsageError("Name the job to compare, as in `samedevice compare --gpus 1,2 train.py`.")
    _check_writable(json=json_file)
    return _deliver(runs.compare(words, runs.parse_counts(gpus), settings.load(Path.cwd(), **flags)), json_file)


@samedevice.command()
def restore() -> int:
    """Put back the files of rehearsals that were cut off. Every run does this too."""
    files = protection.restore() if home.folder().is_dir() else None
    lines = [*(f"put back {path}" for path in files.restored), *files.problems] if files else []
    click.echo("\n".join(lines) or "Nothing is left to put back.")
    return int(bool(files and files.problems))


@samedevice.command()
@click.argument("rule", required=False)
def explain(rule: str | None) -> None:
    """Show a RULE's page, or list the rules."""
    if rule is None:
        width = max(map(len, rules.names()))
        click.echo("\n".join(f"{name:<{width}}  {rules.get(name).summary}" for name in rules.names()))
    elif rule not in rules.names():
        raise UsageError(rules.unknown(rule))
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(rules.get(rule).page))
    else:
        click.echo(rules.get(rule).page, nl=False)


def main() -> None:
    try:
        sys.exit(samedevice.main(prog_name="samedevice", standalone_mode=False))
    except (UsageError, click.ClickException) as error:
        text = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(text if text.startswith("Usage:") else f"samedevice: {text}", err=True)
        sys.exit(2)
    except click.Abort:
        sys.exit(_EXIT_CODES["inconclusive"])
    except Exception:  # Python's own status for this, 1, would read as a finding
        traceback.print_exc()
        click.echo("samedevice itself failed; this is our bug, so please report it.", err=True)
        sys.exit(_EXIT_CODES["inconclusive"])
