"""All that differs between Windows and the other systems."""

from __future__ import annotations

import shlex
import signal
import subprocess
import sys
from pathlib import Path

WINDOWS = sys.platform == "win32"
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)  # the interface's name, where gloo takes one
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def write_launcher(folder: Path, name: str, command: list[str]) -> None:
    """Make `name` a program in the folder, which runs the command with its own arguments added."""
    if WINDOWS:
        (folder / f"{name}.bat").write_text(f"@{subprocess.list2cmdline(command)} %*\n", encoding="utf-8")
    else:
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', encoding="utf-8")
        (folder / name).chmod(0o755)


def describe_exit(code: int) -> str:
    if code < 0 and not WINDOWS:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"
