"""Reverse and forward mode, through torch.func and through autograd."""

import torch
from common import SECOND, mlp, show
from torch.autograd import forward_ad, functional
from torch.func import hessian, jacfwd, jacrev, jvp

model = mlp().to(SECOND)
x = torch.randn(6).to(SECOND)
results = [jacrev(model)(x), jacfwd(model)(x), hessian(lambda x: model(x).sum())(x), jvp(model, (x,), (x,))[1]]
results += [functional.jacobian(model, x), functional.jacobian(model, x, vectorize=True)]
with forward_ad.dual_level():
    results.append(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x * 2))).tangent)
assert [result.device for result in results] == [SECOND] * 7
show(*(result + x[0] for result in results))
