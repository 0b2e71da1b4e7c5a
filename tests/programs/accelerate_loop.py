"""Single-process Accelerate with accumulation, clipping and saved state."""

import torch
from accelerate import Accelerator
from common import batch, mlp, show
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=2)
model = mlp()
loader = DataLoader(TensorDataset(*batch(16, "cpu")), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
for x, y in loader:
    with accelerator.accumulate(model):
        loss = F.cross_entropy(model(x), y)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    show(accelerator.gather_for_metrics(loss))
accelerator.save_state("state")
accelerator.load_state("state")
