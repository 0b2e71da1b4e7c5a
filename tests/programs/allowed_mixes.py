"""The mixes of devices that CUDA accepts."""

import torch
from common import SECOND, show
from torch.nn import functional as F

x = torch.randn(4, 3).to(SECOND)
x[torch.tensor([0, 2])] = 1.0
x[1] = torch.arange(3.0)
x[x > 1.5] = torch.tensor(0.5)
total = torch.tensor(0.0) + x.sum() * torch.tensor(2.0)
host = torch.zeros(4)
host[1] = total
host[2:] = x[:2, 0]
lengths = torch.tensor([4]), torch.tensor([2])
ctc = F.ctc_loss(x.log_softmax(1)[:, None], torch.tensor([[1, 2]]), *lengths)
show(host, torch.where(x > 0, x, torch.tensor(0.0)), torch.tensor([x[0, 0], total]), x[: x.argmax(1)[0] + 1], ctc)
