"""Double backward."""

import torch
from common import SECOND, batch, mlp, show

critic = mlp().to(SECOND)
x = batch(device=SECOND)[0].requires_grad_()
scores = critic(x)
(slope,) = torch.autograd.grad(scores, x, torch.ones(scores.shape, device=SECOND), create_graph=True)
((slope + x).norm(dim=1) - 1).square().mean().backward()
show(critic[0].weight.grad)
