"""Set up, then run the linters and the tests. `--fast` leaves out the slow tests; other arguments go to pytest."""

import sys

from environment import run, set_up

set_up("[dev]")
selection = [word for given in sys.argv[1:] for word in (["-m", "not slow"] if given == "--fast" else [given])]
CHECKS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports"],
    ["pytest", "-q", "-n", "auto", "--maxprocesses", "4", *selection],
]
sys.exit(any(run(*check) for check in CHECKS))
