"""DataParallel with keyword, dict and CPU arguments, buffers and an odd batch."""

import torch
from common import DEVICE, batch, mlp, show
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("offset", torch.arange(3.0))

    def forward(self, x, extras, scale=1.0):
        logits = self.body(x) * scale + self.offset + torch.ones(3).to(x.device)
        return {"logits": logits, "losses": F.cross_entropy(logits, extras["y"], reduction="none"), "none": None}


model = nn.DataParallel(Net()).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
for rows in (8, 5):
    x, y = batch(rows, "cpu")
    loss = model(x, {"y": y}, scale=0.5)["losses"].mean()
    loss.backward()
    optimizer.step()
    show(loss, model.module.body[0].weight)
