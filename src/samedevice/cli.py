"""The samedevice command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from samedevice import __version__, rules
from samedevice.cards import CARDS
from samedevice.run import command, launch, settings
from samedevice.run.command import UsageError

_EXIT_CODES = {"clean": 0, "findings": 1, "inconclusive": 3}


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def samedevice() -> None:
    """Rehearse a PyTorch job on virtual GPUs: fail where real GPUs would, and name the line to change."""


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", type=int, metavar="N", help="How many GPUs, from 1 to 64.  [default: 2]")
@click.option("--card", metavar="MODEL", help=f"Their model: {', '.join(CARDS)}.  [default: a100]")
@click.option("--spawn", is_flag=True, help="Start child processes as Windows and macOS do.")
@click.option("--timeout", type=float, metavar="S", help="End the job after this many seconds.")
@click.option("--ignore", multiple=True, metavar="RULE", help="Leave out a rule's findings. May be repeated.")
@click.option(
    "--json", "json_file", type=click.Path(path_type=Path), metavar="FILE", help="Also write the report here."
)
@click.argument("words", nargs=-1, metavar="[--] COMMAND...")
def run(words: tuple[str, ...], json_file: Path | None, spawn: bool, **flags: Any) -> int:
    """Run COMMAND, unchanged, on virtual GPUs.

    COMMAND is a Python script or any command line. The report goes to stderr.
    Exit status: 0 clean, 1 findings, 2 wrong usage, 3 inconclusive.
    """
    if not words:
        raise UsageError("Name the job to run, as in `samedevice run train.py`.")
    if json_file and (json_file.is_dir() or not json_file.absolute().parent.is_dir()):
        raise UsageError(f"--json needs a file in a folder that exists, not '{json_file}'.")
    chosen = settings.load(Path.cwd(), spawn=spawn or None, **flags)
    with launch.rehearsal(command.resolve(words), chosen) as job:
        # Imported while the job starts, so that they add nothing to its time.
        from samedevice.diagnose import diagnose
        from samedevice.report import json_view, terminal

    report = diagnose(job, chosen.ignore)
    terminal.show(report)
    if json_file:
        try:
            json_file.write_text(json_view.render(report), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write '{json_file}': {error.strerror}.") from error
    return _EXIT_CODES[report.verdict]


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
