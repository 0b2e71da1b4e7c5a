"""A subclass with its own __torch_function__, which must see the GPUs."""

import torch
from common import SECOND, mlp, show


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.sum:
            return args[0].mean() * torch.ones(2, device=args[0].device)
        return super().__torch_function__(func, types, args, kwargs)


model = mlp().to(SECOND)
output = model(torch.randn(4, 6).as_subclass(Tagged).to(SECOND))
assert type(output) is Tagged and output.device == output.sum().device == SECOND
output.mean().backward()
show(output.sum(), model[0].bias.grad + model[0].bias)
