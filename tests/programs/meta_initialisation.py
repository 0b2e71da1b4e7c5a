"""A model built on the meta device and filled later."""

import torch
from common import DEVICE, SECOND, mlp, train

weights = mlp().to(DEVICE).state_dict()
with torch.device("meta"):
    empty, assigned = mlp(), mlp()
    assert (empty(torch.ones(6)) * torch.tensor(2.0, device="cpu")).is_meta
empty.to_empty(device=SECOND).load_state_dict(weights)
assigned.load_state_dict(weights, assign=True)
train(empty, device=SECOND)
train(assigned)
assert empty.to("meta")[0].weight.is_meta
