"""Scripted and traced modules and functions, saved and loaded."""

import torch
from common import DEVICE, batch, mlp, show, train


@torch.jit.script
def shift(x):
    return x + torch.arange(x.size(1), device=x.device)


model = torch.jit.script(mlp().to(DEVICE))
train(model)
x, _ = batch()
traced = torch.jit.trace(mlp().to(DEVICE), x)
torch.jit.save(traced, "traced.pt")
loaded = torch.jit.load("traced.pt", map_location=DEVICE)
assert shift(x).device == loaded(x).device == DEVICE
show(shift(x) * x, loaded(x) + model(x))
