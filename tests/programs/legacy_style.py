"""Code from 2018: tensor types, Variable, new() and .data."""

import numpy as np
import torch
from common import GPU, mlp, show
from torch.autograd import Variable
from torch.nn import functional as F

Tensor = torch.cuda.FloatTensor if GPU else torch.FloatTensor
Long = torch.cuda.LongTensor if GPU else torch.LongTensor
model = mlp().type(Tensor)
x = Variable(Tensor(np.arange(12, dtype="float32").reshape(2, 6)))
loss = F.cross_entropy(model(x + x.data.new(2, 6).fill_(0.5)), Variable(Long([0, 2])))
loss.backward()
for weight in model.parameters():
    weight.data.sub_(0.1 * weight.grad.data)
assert isinstance(x, Tensor) and isinstance(x.cpu(), torch.FloatTensor)
show(model(torch.Tensor(1, 6).zero_().type_as(x)).data.cpu().numpy())
