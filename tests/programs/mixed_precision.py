"""Autocast with a gradient scaler and a fused optimizer, also under DataParallel."""

import torch
from common import DEVICE, GPU, batch, mlp, show
from torch import nn
from torch.nn import functional as F

for model in (mlp(), nn.DataParallel(mlp())):
    model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    scaler = torch.amp.GradScaler(enabled=GPU)
    x, y = batch()
    losses = []
    for _ in range(12):
        with torch.autocast("cuda", enabled=GPU):
            logits = model(x)
            losses.append(F.cross_entropy(logits, y))
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert (logits.dtype, losses[0].dtype) == (torch.float16 if GPU else torch.float32, torch.float32)
    show(losses[-1] < losses[0])
