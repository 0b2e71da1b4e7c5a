"""vmap over closures, indices and factories."""

import torch
from common import SECOND, batch, show

table = torch.randn(5, 6).to(SECOND)


def score(row, index):
    return (row * table[index] + torch.ones(6, device=row.device)).sum()


x, y = batch(device=SECOND)
scores = torch.vmap(score)(x, y)
assert scores.device == SECOND
show(scores)
