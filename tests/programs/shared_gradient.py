"""One gradient buffer that the engine hands to tensors on different devices."""

import torch
from common import DEVICE, SECOND, show

parts = [torch.randn(3).to(device).requires_grad_() for device in (DEVICE, SECOND, "cpu")]
(torch.cat([part.to(DEVICE) for part in parts]) * torch.arange(9.0, device=DEVICE)).sum().backward()
show(*(part - part.grad for part in parts))
