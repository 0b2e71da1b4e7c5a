"""An optimizer with a closure and a line search."""

import torch
from common import DEVICE, batch, mlp, show
from torch.nn import functional as F

model = mlp().to(DEVICE)
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
x, y = batch()


def closure():
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    return loss


show(optimizer.step(closure), closure())
