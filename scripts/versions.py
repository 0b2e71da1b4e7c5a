"""Run the probes and the cases on one release of torch, and print its row for docs/versions.md.

It installs into .venv-torchRELEASE, with uv if that is on the PATH. It exits with 1 if a case does not hold, if
fewer than 99% of the probes agree, or if a probe differs where the release's own CUDA code does not.
"""

import argparse
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from environment import ROOT, Environment

ORACLE, SCORER, CASES = ROOT / "scripts" / "oracle", ROOT / "scripts" / "score_cases.py", ROOT / "tests" / "cases"
PROBES = [ORACLE / "probes.py", ROOT / "tests" / "oracle" / "device-rules.jsonl"]
ABOUT = """
import platform, torch, transformers
print(torch.__version__.partition("+")[0], "CUDA" if torch.version.cuda else "CPU", platform.python_version(),
      transformers.__version__)
"""


def output(venv, *command):
    return venv.run(*command, capture_output=True, text=True)


def probe(venv, *launcher):
    """Returns the number of probes that agree, the total, and the result of every probe that differs."""
    done = output(venv, *launcher, *PROBES)
    if not (totals := re.search(r"^(\d+) of (\d+) agree", done.stdout, re.MULTILINE)):
        sys.exit(f"The probes did not finish:\n{done.stderr}")
    differences = re.findall(r"^([\w-]+)\n(?:    .*\n)+  expected .*\n  got +(.*)", done.stdout, re.MULTILINE)
    return int(totals[1]), int(totals[2]), dict(differences)


def unexplained(venv, differences, build):
    """The probes were recorded on 2.14. Returns those whose difference this release's CUDA code does not share."""
    can_ask = differences and build == "CUDA" and sys.platform == "linux" and shutil.which("cc")
    own = probe(venv, "python", ORACLE / "cuda-host", venv.bin / "python")[2] if can_ask else {}
    left = [name for name, result in differences.items() if own.get(name) != result]
    for name, result in differences.items():
        print(f"{name}: {result}\n    {'NOT EXPLAINED' if name in left else 'as in the CUDA code of this release'}")
    return left


def score(venv, pattern):
    def holds(case):
        done = output(venv, "python", SCORER, case.parent)
        print((done.stdout or done.stderr).partition("\n")[0], flush=True)
        return done.returncode == 0

    cases = [case for case in sorted(CASES.rglob("case.toml")) if pattern in case.parent.name]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        return sum(pool.map(holds, cases)), len(cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="a release of torch, such as 2.6 or 2.13.0")
    parser.add_argument("--python", default=sys.executable, help="a command or a path, such as python3.10")
    parser.add_argument("--transformers", default="5", metavar="RELEASE", help="default: 5")
    parser.add_argument("--cases", default="", metavar="TEXT", help="run only the cases with this in their name")
    parser.add_argument("--venv", metavar="FOLDER", help="use this environment as it is, and install nothing")
    options = parser.parse_args()
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", options.release):
        parser.error(f"'{options.release}' is not a release of torch: give one such as 2.6")
    if not (python := shutil.which(options.python)):
        parser.error(f"'{options.python}' was not found")

    venv = Environment(os.path.abspath(options.venv) if options.venv else f".venv-torch{options.release}")
    if not options.venv:
        pins = [f"torch=={options.release}.*", f"transformers=={options.transformers}.*"]
        venv.set_up(*pins, "accelerate", "lightning", "numpy", "peft", "trl", python=python, prefer_uv=True)
    if (about := output(venv, "python", "-c", ABOUT)).returncode:
        sys.exit(about.stderr)
    torch, build, *others = about.stdout.split()
    if not f"{torch}.".startswith(f"{options.release}."):
        parser.error(f"{venv.folder} has torch {torch}, not {options.release}")

    agreed, probes, differences = probe(venv, "samedevice", "run")
    left = unexplained(venv, differences, build)
    held, cases = score(venv, options.cases)
    row = [torch, build, *others, f"{agreed} of {probes} ({agreed / probes:.1%})", f"{held} of {cases}"]
    print(f"| {' | '.join(row)} |")
    return int(bool(left) or agreed < 0.99 * probes or held < cases)


if __name__ == "__main__":
    sys.exit(main())
