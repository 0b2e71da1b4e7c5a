"""Makes .venv in the checkout, with samedevice installed from it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
TORCH = "torch==2.13.0"


def run(*command):
    path = os.pathsep.join([str(BIN), os.environ.get("PATH", "")])
    return subprocess.run([BIN / command[0], *command[1:]], cwd=ROOT, env={**os.environ, "PATH": path}).returncode


def set_up(extras=""):
    """Does nothing if these extras are installed already and pyproject.toml has not changed since."""
    stamp = BIN.parent / f"installed{extras}"
    if stamp.exists() and stamp.stat().st_mtime > (ROOT / "pyproject.toml").stat().st_mtime:
        return
    print("Setting up .venv ...", file=sys.stderr, flush=True)
    venv.create(BIN.parent, with_pip=True, symlinks=os.name != "nt")
    if run("python", "-m", "pip", "install", "--quiet", TORCH, "numpy", "--editable", f".{extras}"):
        sys.exit("The installation failed.")
    stamp.touch()
