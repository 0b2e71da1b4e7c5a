"""A GPU tensor that a spawned process changes in place."""

import torch
import torch.multiprocessing as mp
from common import SECOND, show


def add_one(_, tensor):
    assert tensor.device == SECOND
    tensor += torch.ones(3, device=SECOND)


if __name__ == "__main__":
    shared = torch.zeros(3, device=SECOND).share_memory_()
    mp.spawn(add_one, (shared,))
    show(shared)
