"""Data from NumPy, which a move must copy."""

import numpy as np
import torch
from common import DEVICE, GPU, show

array = np.arange(6, dtype="float32")
moved = [torch.from_numpy(array).to(DEVICE), torch.as_tensor(array, device=DEVICE), torch.tensor(array).to(DEVICE)]
if GPU:
    for tensor in moved:
        tensor.zero_().add_(torch.arange(6, device=DEVICE) + 1).sub_(1)
    moved[1] += 1
    assert array[0] == 0
    moved[1] -= 1
show(*(tensor.cpu().numpy() * np.float32(2) for tensor in moved), moved[0][array > 2], moved[0][np.array([0, 2])])
