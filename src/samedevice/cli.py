"""The samedevice command."""

from __future__ import annotations

import gc
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from samedevice import __version__, catalogue, completion
from samedevice.cards import CARDS
from samedevice.supervisor import command, rehearse, settings
from samedevice.supervisor.command import UsageError
from samedevice.supervisor.files import protection

if TYPE_CHECKING:
    from samedevice.report.model import Report

_EXIT_CODES = {"clean": 0, "findings": 1, "inconclusive": 3}
_FILE = click.Path(path_type=Path)
_FORK = click.option("--fork", is_flag=True, help="The job is for Linux, where child processes are forked.")
_IGNORE = click.option(
    "--ignore",
    multiple=True,
    metavar="RULE",
    shell_complete=completion.rule,
    help="Leave out a rule's findings. May be repeated.",
)
_JSON = click.option("--json", "json_file", type=_FILE, metavar="FILE", help="Also write the report as JSON.")


def _check_writable(**files: Path | None) -> None:
    from samedevice.report import destination

    named = {option: file for option, file in files.items() if file}
    places = [os.path.realpath(file) for file in named.values() if not destination.is_stream(file)]
    if len(set(places)) < len(places):
        raise UsageError("--json and --html need different files.")
    for option, file in named.items():
        if objection := destination.objection(file):
            raise UsageError(f"--{option} {objection}.")


def _write(option: str, file: Path, text: str) -> None:
    from samedevice.report import destination

    _check_writable(**{option: file})  # again, since the file may have appeared while the job ran
    try:
        destination.write(file, text)
    except OSError as error:
        raise UsageError(f"Cannot write '{file}': {error.strerror}.") from error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def samedevice() -> None:
    """Rehearse a PyTorch job on virtual GPUs: fail where real GPUs would, and name the line to change."""


def _job_options(function: Callable[..., int]) -> Callable[..., int]:
    """Options shared by every command that runs a job."""
    for option in reversed(
        [
            click.option(
                "--card",
                metavar="MODEL",
                shell_complete=completion.card,
                help=f"The GPU model: {', '.join(CARDS)}.  [default: a100]",
            ),
            click.option("--spawn", is_flag=True, help="Start child processes as Windows and macOS do."),
            _FORK,
            click.option(
                "--quick", is_flag=True, help="Shorten loaders and loops, to reach every phase of a long job."
            ),
            click.option("--timeout", type=float, metavar="S", help="End the job after this many seconds."),
            click.option(
                "--host-memory",
                metavar="SIZE",
                help="End the job if it takes more of this machine's memory.  [default: what is free]",
            ),
            click.option("--debug", is_flag=True, help="Print what was patched and sent, for a bug report."),
            _IGNORE,
            _JSON,
            click.argument("words", nargs=-1, metavar="[--] COMMAND...", shell_complete=completion.file),
        ]
    ):
        function = option(function)
    return function


def _run_options(function: Callable[..., int]) -> Callable[..., int]:
    """Options shared by `run`, `fix` and `fit`."""
    options: list[Callable[[Any], Any]] = [
        click.option(
            "--gpus", type=int, metavar="N", help="How many GPUs, from 1 to 64.  [default: as the job asks, or 2]"
        ),
        _job_options,
        click.option("--html", "html_file", type=_FILE, metavar="FILE", help="Also write the report as one web page."),
        click.option(
            "--memory", metavar="SIZE", help="Give each GPU this much, such as 16GiB, and count it as CUDA would."
        ),
        click.option(
            "--shapes-only/--no-shapes-only",
            default=None,
            help="Run at full size: large tensors take no memory or time, and values are made up.",
        ),
        click.option("--twice", is_flag=True, help="Run again on the first run's files, to rehearse resuming."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def _deliver(report: Report, json_file: Path | None, html_file: Path | None = None) -> int:
    from samedevice.report import html_view, json_view, terminal

    terminal.show(report)
    for option, file, view in (("json", json_file, json_view), ("html", html_file, html_view)):
        if file:
            _write(option, file, view.render(report))
    return _EXIT_CODES[(report.fit or report).verdict]


@samedevice.command(context_settings={"allow_interspersed_args": False})
@_run_options
@click.option("--keep-files", is_flag=True, help="Do not undo what the job writes, renames or deletes.")
@click.option("--rerun", is_flag=True, help="Run a failed job again to find the cause, however long it took.")
@click.option("--no-rerun", is_flag=True, help="Do not run a failed job again to find the cause.")
def run(words: tuple[str, ...], json_file: Path | None, html_file: Path | None, **flags: Any) -> int:
    """Run COMMAND, unchanged, on virtual GPUs.

    COMMAND is a Python script, a notebook or any command line. The report goes to stderr.
    Exit status: 0 clean, 1 findings, 2 wrong usage, 3 inconclusive.
    """
    if not words:
        raise UsageError("Name the job to run, as in `samedevice run train.py`.")
    _check_writable(json=json_file, html=html_file)
    chosen = settings.load(Path.cwd(), **flags)
    report = rehearse.run(command.resolve(words), chosen)
    if report.verdict == "findings":
        from samedevice.source import reporting

        reporting.add_diffs(report, words)
    return _deliver(report, json_file, html_file)


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--apply", is_flag=True, help="Write the edits to the files, in place of a patch.")
@_run_options
@click.option("--keep-files", is_flag=True, hidden=True)
@click.option("--no-rerun", is_flag=True, help="Do not look for the cause of a failure that no edit cures.")
def fix(words: tuple[str, ...], apply: bool, json_file: Path | None, html_file: Path | None, **flags: Any) -> int:
    """Rehearse COMMAND and try edits, until it is clean or no edit helps.

    The patch goes to stdout, and the report to stderr. No file is changed without --apply.
    Exit status: 0 clean with the patch, 1 findings remain, 2 wrong usage, 3 inconclusive.
    """
    from samedevice.supervisor.fixing import fix as fixing

    if not words:
        raise UsageError("Name the job to fix, as in `samedevice fix train.py`.")
    if flags["keep_files"]:
        raise UsageError("--keep-files does not go with fix, whose rehearsals must all start from the same files.")
    if not apply and {str(json_file), str(html_file)} & {"/dev/stdout", "/dev/fd/1"}:
        raise UsageError("The patch takes the standard output, so write the report to a file, or pass --apply.")
    _check_writable(json=json_file, html=html_file)
    report, patch = fixing.fix(command.resolve(words), settings.load(Path.cwd(), **flags), apply)
    try:
        return _deliver(report, json_file, html_file)
    finally:
        sys.stdout.buffer.write(patch)


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--min", "least", type=int, default=1, metavar="N", help="The least n to try.  [default: 1]")
@click.option("--max", "most", type=int, default=2**40, metavar="N", help="The largest n to try.")
@_run_options
@click.option("--keep-files", is_flag=True, hidden=True)
@click.option("--rerun/--no-rerun", hidden=True, expose_value=False)
def fit(
    words: tuple[str, ...], least: int, most: int, json_file: Path | None, html_file: Path | None, **flags: Any
) -> int:
    """Find the largest {n} in COMMAND that fits in the GPUs' memory, such as a batch size or a sequence length.

    The job runs under --shapes-only, with its output hidden. Add --quick unless it is short.
    Exit status: 0 some n fits, 1 none does, 2 wrong usage, 3 could not tell.
    """
    from samedevice.supervisor.fitting import fit as fitting

    if flags["keep_files"]:
        raise UsageError("--keep-files does not go with fit, whose rehearsals must all start from the same files.")
    _check_writable(json=json_file, html=html_file)
    return _deliver(fitting.fit(words, settings.load(Path.cwd(), **flags), least, most), json_file, html_file)


@samedevice.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", default="1,2", metavar="N,M", help="The counts, the baseline first.  [default: 1,2]")
@_job_options
def compare(words: tuple[str, ...], gpus: str, json_file: Path | None, **flags: Any) -> int:
    """Run COMMAND at each number of GPUs, and show what differs.

    {gpus} in COMMAND stands for the count. Dropout is switched off, and the baseline runs twice.
    """
    from samedevice.supervisor import compare as runs

    if not words:
        raise UsageError("Name the job to compare, as in `samedevice compare --gpus 1,2 train.py`.")
    _check_writable(json=json_file)
    chosen = settings.load(Path.cwd(), shapes_only=False, **flags)  # made-up values cannot be compared
    return _deliver(runs.compare(words, runs.parse_counts(gpus), chosen), json_file)


@samedevice.command()
def restore() -> int:
    """Put back the files of rehearsals that were cut off. Every run does this too."""
    from samedevice.report import summary

    try:
        files = protection.restore_earlier()
    except OSError as error:
        raise UsageError(f"Cannot use {error.filename}: {error.strerror}.") from error
    lines = [*(f"put back {path}" for path in files.restored), *files.problems]
    click.echo("\n".join(lines) or "Nothing is left to put back.")
    if files.kept:
        click.echo(summary.kept_files(files), err=True)
    return int(bool(files.problems))


def _paths_and_arguments(words: tuple[str, ...]) -> tuple[list[Path], tuple[str, ...] | None]:
    """The words are a command line if they start with a program, or if a flag follows the script."""
    missing = [word for word in words if not Path(word).exists()]
    if not missing:
        return list(map(Path, words)) or [Path()], None
    at = next((index for index, word in enumerate(words) if word.endswith(".py") and word not in missing), None)
    if at is None or not (shutil.which(words[0]) if at else missing[0].startswith("-")):
        raise UsageError(f"Path '{missing[0]}' does not exist.")
    return [Path(words[at])], words[at + 1 :]


@samedevice.command()
@click.option("--fix", is_flag=True, help="Apply the safe fixes.")
@click.option("--unsafe-fixes", "unsafe", is_flag=True, help="With --fix or --diff, the other fixes too.")
@click.option("--diff", "dry", is_flag=True, help="Show the fixes as a patch, and change nothing.")
@click.option("--format", "style", type=click.Choice(["text", "json", "sarif", "github"]), default="text")
@_FORK
@_IGNORE
@_JSON
@click.argument("words", nargs=-1, type=click.Path(), metavar="PATH... | -- COMMAND...")
def check(
    words: tuple[str, ...], fix: bool, unsafe: bool, dry: bool, style: str, json_file: Path | None, **flags: Any
) -> int:
    """Find faults in Python files and notebooks, without running them.

    With no PATH, the working folder is checked. Given the job's COMMAND, its script is checked with its flags.
    """
    from samedevice.report import annotations, json_view, terminal
    from samedevice.source import reporting

    if unsafe and not (fix or dry):
        raise UsageError("--unsafe-fixes needs --fix or --diff.")
    if dry and style != "text":
        raise UsageError("--diff takes the standard output, so use --json FILE in place of --format.")
    _check_writable(json=json_file)
    paths, arguments = _paths_and_arguments(words)
    chosen = settings.load(Path.cwd(), **flags)
    report, diff = reporting.check(paths, chosen.ignore, fix, unsafe, dry, arguments, chosen.fork)
    if style == "text":
        sys.stdout.buffer.write(diff)
        terminal.show(report, to_stdout=not dry)
    else:
        render = {"json": json_view.render, "sarif": annotations.sarif, "github": annotations.github}[style]
        click.echo(render(report).encode(errors="backslashreplace"), nl=False)  # UTF-8, whatever the code page
    if json_file:
        _write("json", json_file, json_view.render(report))
    return _EXIT_CODES[report.verdict]


def _explain_log(name: str) -> int:
    from samedevice.logs.explanation import explain
    from samedevice.report import terminal

    try:
        with click.open_file(name, "rb") as stream:
            explanation = explain(stream)
    except OSError as error:
        raise UsageError(f"Cannot read '{name}': {error.strerror}.") from error
    terminal.show_lines(explanation.lines)
    return _EXIT_CODES["findings" if explanation.is_known else "inconclusive"]


@samedevice.command()
@click.argument("subject", required=False, metavar="[RULE | LOG | -]", shell_complete=completion.rule_or_file)
def explain(subject: str | None) -> int:
    """Show a RULE's page, or the likely causes of the error in a LOG from real GPUs.

    Without an argument, list the rules.
    """
    if subject is None:
        width = max(map(len, catalogue.names()))
        click.echo("\n".join(f"{name:<{width}}  {catalogue.get(name).summary}" for name in catalogue.names()))
    elif subject not in catalogue.names():
        if subject == "-" or Path(subject).exists() or re.search(r"[./\\]", subject):
            return _explain_log(subject)
        raise UsageError(catalogue.unknown(subject))
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(catalogue.get(subject).text))
    else:
        click.echo(catalogue.get(subject).text, nl=False)
    return 0


@samedevice.command("completion")
@click.argument("shell", type=click.Choice(completion.SHELLS))
def print_completion(shell: str) -> int:
    """Print the script that makes a shell complete this command.

    For bash or zsh, put eval "$(samedevice completion bash)" in the shell's start-up file.
    """
    click.echo(completion.script(samedevice, shell))
    return 0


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
    finally:
        gc.freeze()  # otherwise the interpreter would spend its exit on garbage collection
