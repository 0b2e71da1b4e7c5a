"""set_default_device and the device context manager."""

import torch
from common import DEVICE, SECOND, mlp, show

weights, x = mlp().state_dict(), torch.randn(4, 6)
torch.set_default_device(SECOND)
model = mlp()
model.load_state_dict(weights)
assert torch.get_default_device() == torch.tensor([1]).device == SECOND
with torch.device(DEVICE):
    assert torch.arange(3).device == DEVICE
show(model(x.to(SECOND)) + torch.ones(3))
torch.set_default_device(None)
assert torch.ones(1).is_cpu
