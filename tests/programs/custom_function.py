"""An autograd.Function that saves tensors and makes new ones in backward."""

import torch
from common import DEVICE, SECOND, show


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.save_for_backward(x, strength)
        return x.view_as(x), x.to(DEVICE) * 2

    @staticmethod
    def backward(ctx, near, far):
        x, strength = ctx.saved_tensors
        assert (near.device, far.device) == (SECOND, DEVICE)
        return -near * strength * torch.ones(x.shape, device=near.device) + far.to(x.device), None


x = torch.randn(4).to(SECOND).requires_grad_()
near, far = Reverse.apply(x, torch.rand(4).to(SECOND))
(near.sum().to(DEVICE) + far.sum()).backward()
show(x.grad)
