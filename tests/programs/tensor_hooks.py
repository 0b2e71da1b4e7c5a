"""Tensor, node and post-accumulate hooks, and retained gradients."""

import torch
from common import SECOND, batch, show

weight = torch.randn(6, 3).to(SECOND).requires_grad_()
mask = torch.ones(6, 3, device=SECOND).tril()
kept = []
weight.register_hook(lambda gradient: gradient * mask + torch.zeros(3, device=gradient.device))
weight.register_post_accumulate_grad_hook(lambda tensor: kept.append(tensor.grad.norm()))
hidden = batch(device=SECOND)[0] @ weight
hidden.retain_grad()
hidden.grad_fn.register_prehook(lambda gradients: kept.append((gradients[0] * mask[-1]).sum()))
hidden.square().sum().backward()
assert hidden.grad.device == weight.grad.device == SECOND
show(weight.grad, torch.stack(kept))
