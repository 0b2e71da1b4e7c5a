"""Both kinds of gradient checkpointing, which must replay the GPU's dropout."""

import torch
from common import SECOND, batch, mlp, show
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

model = mlp().to(SECOND)
x = batch(device=SECOND)[0].requires_grad_()
for reentrant in (True, False):
    checkpoint_sequential(model, 2, x, use_reentrant=reentrant).sum().backward()
    show(x.grad, model[0].weight.grad)
    ones = torch.ones(100, device=SECOND, requires_grad=True)
    dropped = checkpoint(F.dropout, ones, use_reentrant=reentrant)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)
