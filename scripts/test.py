"""Set up, then run the linters and the tests.

`--fast` leaves out the slow tests and `--all` adds the exhaustive ones. Other arguments go to pytest.
"""

import sys

from environment import TORCH, Environment

venv = Environment()
venv.set_up(TORCH, extras="[dev,exhaustive]" if "--all" in sys.argv else "[dev]")
TIERS = {"--fast": "not slow and not exhaustive", "--all": ""}
tier = next((TIERS[given] for given in sys.argv[1:] if given in TIERS), "not exhaustive")
selection = ["-m", tier, *(given for given in sys.argv[1:] if given not in TIERS)]
CHECKS = [
    ["python", "-m", "compileall", "-q", "src"],  # or, with PYTHONDONTWRITEBYTECODE, every process of every job does it
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports"],
    ["pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal", *selection],
]
sys.exit(any(venv.run(*check).returncode for check in CHECKS))
