"""Weight norm, spectral norm, pruning and lazy layers."""

from common import SECOND, batch, train
from torch import nn
from torch.nn.utils import parametrizations, prune

model = nn.Sequential(
    parametrizations.weight_norm(nn.Linear(6, 8)), parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 3)
).to(SECOND)
prune.l1_unstructured(model[2], "weight", 0.5)
train(model, device=SECOND)
lazy = nn.LazyLinear(2).to(SECOND)
assert lazy(batch(device=SECOND)[0]).device == lazy.weight.device == SECOND
