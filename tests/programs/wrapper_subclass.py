"""A subclass without data of its own, which takes the device of the tensor inside it."""

import torch
from common import SECOND, show
from torch.utils._pytree import tree_map_only


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        boxed.inner = inner
        return boxed

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda boxed: boxed.inner, args), **kwargs or {})


boxed = Boxed(torch.randn(3).to(SECOND))
weight = torch.ones(3, device=SECOND, requires_grad=True)
(boxed * weight).sum().backward()
assert boxed.device == weight.grad.device == SECOND
show(weight.grad)
