"""torch.func: functional_call, grad and vmap together."""

from common import DEVICE, batch, mlp, show
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

model = mlp().to(DEVICE)
weights = dict(model.named_parameters())


def loss(weights, x, y):
    return F.cross_entropy(functional_call(model, weights, (x[None],)), y[None])


gradients = vmap(grad(loss), in_dims=(None, 0, 0))(weights, *batch())
for name, gradient in gradients.items():
    assert gradient.device == DEVICE
    show(weights[name] - gradient.mean(0))
