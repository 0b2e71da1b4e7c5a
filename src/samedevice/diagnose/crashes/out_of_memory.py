"""The job needs more memory than the card has."""

import re

from samedevice.diagnose.phrases import finding
from samedevice.events.records import Crash
from samedevice.report.model import Finding


def explain(crash: Crash) -> Finding | None:
    if crash.refusal != "memory":
        return None
    asked = re.findall(r"allocate (.+?)\. GPU (\d+) has a total capacity of (.+?) of", crash.messages)
    size, gpu, capacity = asked[-1]
    message = f"GPU {gpu}, with {capacity}, has no room for another {size}"
    return finding(
        "out-of-memory",
        crash,
        message,
        "use a smaller batch or model, or rehearse with the --card that the real machine has",
    )
