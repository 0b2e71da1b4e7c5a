"""Forward and backward hooks that mix gradients with other tensors."""

import torch
from common import SECOND, mlp, show, train

model = mlp().to(SECOND)
scale = torch.full((8,), 0.5, device=SECOND)
seen = []
model[0].register_forward_hook(lambda module, inputs, output: output * scale)
model[1].register_full_backward_hook(lambda module, into, out: (into[0] * scale,))
model[2].register_full_backward_pre_hook(lambda module, out: seen.append(out[0]))
train(model, device=SECOND)
assert all(gradient.device == SECOND for gradient in seen)
show(torch.stack(seen).sum() * scale)
