"""A small vision model: channels-last, pooling, upsampling and sampling."""

import torch
from common import SECOND, show
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(
    nn.Conv2d(3, 4, 3),
    nn.BatchNorm2d(4),
    nn.MaxPool2d(2),
    nn.ConvTranspose2d(4, 4, 2),
    nn.InstanceNorm2d(4, affine=True),
    nn.Upsample(scale_factor=2, mode="bilinear"),
)
model.to(SECOND, memory_format=torch.channels_last)
features = model(torch.randn(2, 3, 8, 8).to(SECOND))
grid = F.affine_grid(torch.eye(2, 3, device=SECOND).expand(2, 2, 3), [2, 4, 4, 4], align_corners=False)
loss = F.grid_sample(F.pad(features, (1, 1, 1, 1), "reflect"), grid, align_corners=False).square().mean()
loss.backward()
show(loss, model[0].weight.grad, model[1].running_mean)
