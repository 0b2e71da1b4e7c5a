"""Jagged nested tensors."""

import torch
from common import SECOND, show
from torch import nn

rows = [torch.randn(length, 6).to(SECOND) for length in (2, 5)]
nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
output = nn.Linear(6, 3).to(SECOND)(nested)
assert output.device == SECOND
show(*(part + rows[0][0, :3] for part in output.unbind()))
