"""Saved-tensor hooks that park activations on the CPU."""

import torch
from common import GPU, SECOND, mlp, train

model = mlp().to(SECOND)
with torch.autograd.graph.save_on_cpu(pin_memory=GPU):
    train(model, device=SECOND)
with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.device, x.cpu()), lambda saved: saved[1].to(saved[0])):
    train(model, device=SECOND)
