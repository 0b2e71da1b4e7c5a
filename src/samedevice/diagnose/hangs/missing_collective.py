"""A rank has finished while the others wait for it."""

from samedevice.diagnose.hangs import parting
from samedevice.diagnose.hangs.scene import Scene, ranks_in_words
from samedevice.report.model import Finding


def explain(scene: Scene) -> Finding | None:
    if not scene.gone:
        return None
    message = f"{ranks_in_words(sorted(scene.gone))} finished without joining this {scene.waiting[0].collective.name}"
    fix = "make every rank reach this call; for work on one rank, use the unwrapped model and no collective"
    return scene.finding("missing-collective", message, fix, *parting.branch(scene))
