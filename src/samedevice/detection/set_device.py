"""The advice, the check and the edit for a rank that never calls torch.cuda.set_device."""

from __future__ import annotations

import ast

from samedevice.source import edits
from samedevice.source.flow import devices
from samedevice.source.flow.facts import ProcessFact
from samedevice.source.flow.interpreter import Walk
from samedevice.source.parsing import At

ADVICE = 'call torch.cuda.set_device(local_rank) at the start: until then .cuda() and "cuda" mean cuda:0 in every rank'
NOTE = "choose this rank's GPU here"
_CALL = "torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())"


def is_missing(walk: Walk) -> bool:
    return bool(walk.facts.get(ProcessFact.NCCL_GROUP_AT)) and not walk.uses(
        *devices.CHOOSE_A_GPU, "CUDA_VISIBLE_DEVICES"
    )


def edit(walk: Walk) -> edits.Fix | None:
    """The edit is unsafe, since it assumes that the GPU's index follows from the global rank."""
    start: At | None = walk.facts.get(ProcessFact.NCCL_GROUP_AT)
    if start is None or not isinstance(start.node, ast.Expr):
        return None
    if not any(line.strip() == "import torch" for line in start.source.lines):
        return None
    return edits.unsafe(edits.insert_after(start, _CALL))
