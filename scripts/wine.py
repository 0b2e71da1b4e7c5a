"""Set up Windows builds of Python and torch under Wine, and run there the tests that need no process group.

It needs Linux on x86-64 with Wine (Debian's wine and wine64), GNU ld and micromamba.
Everything goes into .venv-wine. Arguments that are not listed here go to pytest, in place of the usual selection.
"""

import argparse
import os
import shutil
import subprocess
import sys

from environment import ROOT

HOME = ROOT / ".venv-wine"
BASE, VENV = HOME / "python", HOME / "venv"
PYTHON = "python=3.12"
PACKAGES = [
    *("torch==2.9.1", "transformers==4.57.*", "accelerate", "lightning", "peft"),
    "numpy<2",  # later ones call complex functions that Wine 8 lacks
    *("pytest", "pytest-xdist", "jsonschema", "hatchling", "editables"),
]
# Wine brings its own C runtime, and the other two would crash it.
NOT_FOR_WINE = ["ucrtbase.dll", "api-ms-win-*.dll", "DLLs/_wmi.pyd"]
# Wine 8 has neither CopyFile2, without which shutil copies by itself, nor the call behind os.getppid.
STAND_INS = """
import _winapi; vars(_winapi).pop("CopyFile2", None)
import ctypes, os; os.getppid = lambda query=ctypes.windll.ntdll.NtQueryInformationProcess, \
facts=(ctypes.c_size_t * 6)(), own=ctypes.c_void_p(-1): (query(own, 0, facts, 48, None), facts[5])[1]
"""
# Libraries in Rust, such as safetensors, need this one function, which Wine 8 has under another name.
RANDOM_BYTES = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
VARIABLES = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": (
        "winedbg.exe,winemenubuilder.exe,mscoree,mshtml=d;"  # none of these may open a window
        "winedevice.exe=d;"  # asking it for a file's volume doubles the time of an import
        "msvcp140,vcruntime140,vcruntime140_1=n"  # with Wine's own, an exception in backward crashes torch
    ),
    "KMP_AFFINITY": "disabled",
}
FILE_TESTS = [f"tests/test_files{kind}.py" for kind in ("", "_home", "_others", "_random", "_writers")]


def cases(test, *folders, outcome=""):
    """The ids of a test for the cases that run in one process."""
    files = (file for folder in folders for file in sorted((ROOT / "tests" / "cases" / folder).glob("*/case.toml")))
    wanted = ('launch = "python"', f'outcome = "{outcome}')
    chosen = (file for file in files if all(text in file.read_text("utf-8") for text in wanted))
    return [f"tests/test_cases.py::{test}[{file.parent.name}]" for file in chosen]


IN_BASE = [*FILE_TESTS, "tests/test_check.py", "-m", "not exhaustive and not warm"]
IN_BOTH = [
    *cases("test_case_is_reproduced_explained_and_cured", "single", "founding"),
    *cases("test_fix_cures_a_founding_crash", "founding", outcome="crash"),
    "tests/test_other_systems.py",
]
IN_VENV = [*IN_BOTH, "tests/test_files.py"]


def wine(*command):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    # Under Wine, Python does not start if its output goes to a file.
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], cwd=ROOT, env=variables | VARIABLES, bufsize=0, **streams) as process:
        process.stdin.close()
        while text := process.stdout.read(2**16):
            os.write(sys.stdout.fileno(), text)
    return process.returncode


def require(status, step):
    if status:
        sys.exit(f"{step} failed with status {status}.")


def install(python, *packages):
    require(wine(python, "-m", "pip", "install", "--quiet", "--no-warn-script-location", *packages), "pip")


def add_stand_ins(environment):
    (environment / "Lib" / "site-packages" / "00-wine.pth").write_text(STAND_INS)


def install_python():
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", BASE, "--platform", "win-64"]
    variables = {**os.environ, "CONDA_OVERRIDE_WIN": "10"}
    require(subprocess.run([*create, "--channel", "conda-forge", PYTHON], env=variables).returncode, "micromamba")
    shutil.rmtree(BASE / "lib")  # pip, in Linux's layout, which Wine would confuse with Lib
    for pattern in NOT_FOR_WINE:
        for file in BASE.glob(pattern):
            file.unlink()
    add_stand_ins(BASE)
    (definition := HOME / "bcryptprimitives.def").write_text(RANDOM_BYTES)
    link = ["ld", "-m", "i386pep", "--shared", "--entry", "0", "-o", BASE / "bcryptprimitives.dll", definition]
    require(subprocess.run(link).returncode, "ld")
    require(wine("winecfg", "-v", "win10"), "winecfg")
    require(wine(BASE / "python.exe", "-m", "ensurepip"), "ensurepip")


def set_up():
    stamp, record = HOME / "installed", " ".join([PYTHON, *PACKAGES, (ROOT / "pyproject.toml").read_text("utf-8")])
    if stamp.exists() and stamp.read_text("utf-8") == record:
        return
    print(f"Setting up {HOME.name} ...", file=sys.stderr, flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    install_python()
    install(BASE / "python.exe", "--no-compile", *PACKAGES)
    require(wine(BASE / "python.exe", "-m", "venv", "--system-site-packages", "--without-pip", VENV), "venv")
    add_stand_ins(VENV)
    for python in (BASE / "python.exe", VENV / "Scripts" / "python.exe"):
        install(python, "--no-build-isolation", "--editable", ".")
    stamp.write_text(record, "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--venv", action="store_true", help="run the given tests in the virtual environment")
    options, for_pytest = parser.parse_known_args()
    if missing := [program for program in ("wine", "micromamba", "ld") if not shutil.which(program)]:
        parser.error(f"{' and '.join(missing)} must be on the PATH")
    set_up()
    base, venv = BASE / "python.exe", VENV / "Scripts" / "python.exe"
    usual = [(base, IN_BASE), (base, IN_BOTH), (venv, IN_VENV)]
    runs = [(venv if options.venv else base, for_pytest)] if for_pytest else usual
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-n", str(min(os.cpu_count() or 1, 4))]
    return max(wine(python, *pytest, "--dist", "worksteal", *selection) for python, selection in runs)


if __name__ == "__main__":
    sys.exit(main())
