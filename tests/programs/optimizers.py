"""Every stock optimizer in its default, plain and fused forms, with a tensor learning rate."""

import torch
from common import SECOND, mlp, train
from torch import optim

for kind in (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.RMSprop,
    optim.NAdam,
    optim.RAdam,
    optim.Adamax,
    optim.ASGD,
    optim.Adadelta,
    optim.Rprop,
    optim.Adafactor,
):
    for options in ({}, {"foreach": False}):
        model = mlp().to(SECOND)
        train(model, kind(model.parameters(), lr=0.01, **options), device=SECOND)
for kind in (optim.SGD, optim.Adam, optim.AdamW):
    model = mlp().to(SECOND)
    train(model, kind(model.parameters(), lr=torch.tensor(0.01), fused=True), device=SECOND)
