"""A Python custom op with its own backward."""

import torch
from common import SECOND, show


@torch.library.custom_op("programs::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3 + torch.zeros(x.shape, device=x.device)


@torch.library.custom_op("programs::ones", mutates_args=())
def ones_like(x: torch.Tensor, device: torch.device, scale: float) -> torch.Tensor:
    return torch.full(x.shape, scale, device=device)


cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
x = torch.randn(3).to(SECOND).requires_grad_()
(cube(x) * x).sum().backward()
show(x.grad + x, torch.ops.programs.ones(x.detach(), SECOND, 2.0) + x)
