"""Set up, then rehearse a broken example. It exits with status 1, since there is a finding."""

import sys

from environment import run, set_up

set_up()
sys.exit(run("samedevice", "run", "--gpus", "2", "examples/wrapped_twice.py"))
