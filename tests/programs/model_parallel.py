"""Stages on two GPUs and on the CPU, with one optimizer and gradient clipping."""

import torch
from common import DEVICE, SECOND, show, train
from torch import nn


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.host, self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 8).to(DEVICE), nn.Linear(8, 3).to(SECOND)

    def forward(self, x):
        return self.second(self.first(self.host(x.cpu()).to(DEVICE)).to(SECOND))


model = Stages()
train(model, torch.optim.AdamW(model.parameters()))
assert all(weight.grad.device == weight.device for weight in model.parameters())
show(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
