"""A program that tries the wrong thing first, and recovers."""

import torch
from common import DEVICE, mlp, show

model, x = mlp().to(DEVICE), torch.randn(4, 6)
try:
    output = model(x)
except RuntimeError:
    output = model(x.to(DEVICE))
try:
    array = output.detach().numpy()
except TypeError:
    array = output.detach().cpu().numpy()
show(array)
