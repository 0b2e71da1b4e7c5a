"""torch.compile, as a wrapper and as a decorator."""

import torch
from common import DEVICE, GPU, batch, mlp, show, train


@torch.compile(backend="inductor" if GPU else "eager")
def norm(x):
    return x / x.norm()


model = torch.compile(mlp().to(DEVICE), backend="inductor" if GPU else "eager")
train(model)
assert next(iter(model.state_dict())).startswith("_orig_mod.")
show(norm(batch()[0]))
