"""Set up .venv, and run the linters and the tests. Arguments that are not listed here go to pytest."""

import argparse
import os
import sys

from environment import TORCH, Environment

LINTERS = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports"]]
# The second line is what DeepSpeed needs.
KERNEL_LIBRARIES = [
    *("bitsandbytes>=0.51,<0.52", "deepspeed>=0.20,<0.21", "liger-kernel>=0.8,<0.9", "triton>=3.8,<3.10"),
    *("einops", "hjson", "msgpack", "ninja", "py-cpuinfo"),
]
ATTENTION_LIBRARIES = ["einops", "flash-attn>=2.8,<2.9", "xformers==0.0.33.post2"]

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
tier = parser.add_mutually_exclusive_group()
tier.add_argument("--lint", action="store_true", help="run no tests")
tier.add_argument("--fast", action="store_true", help="leave out the slow tests")
tier.add_argument("--all", action="store_true", help="add the exhaustive tests, and give no job a warm start")
options, for_pytest = parser.parse_known_args()

venv = Environment()
venv.set_up(TORCH, extras="[dev,exhaustive]" if options.all else "[dev]")
if sys.platform == "linux" and not options.lint:
    venv.add_apart("kernels", *KERNEL_LIBRARIES)
    if options.all:
        python_only = dict.fromkeys(("FLASH_ATTENTION_FORCE_BUILD", "FLASH_ATTENTION_SKIP_CUDA_BUILD"), "TRUE")
        venv.add_apart("attention", *ATTENTION_LIBRARIES, **python_only)
selection = ["--cold"] if options.all else ["-m", "not slow and not exhaustive" if options.fast else "not exhaustive"]
tests = [
    # With PYTHONDONTWRITEBYTECODE set, every process of every job would otherwise compile these again.
    ["python", "-m", "compileall", "-q", "src", "tests/helpers"],
    # Many tests wait, as for a hang, so one worker more than there are cores keeps those busy.
    ["pytest", "-q", "-n", str(min((os.cpu_count() or 1) + 1, 4)), "--dist", "worksteal", *selection, *for_pytest],
]
sys.exit(any(venv.run(*command).returncode for command in (LINTERS if options.lint else LINTERS + tests)))
