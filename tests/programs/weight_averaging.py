"""deepcopy, pickle and an exponential moving average."""

import copy
import pickle

from common import SECOND, batch, mlp, show, train
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

model = mlp().to(SECOND)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
for _ in range(2):
    train(model, device=SECOND)
    average.update_parameters(model)
x, _ = batch(device=SECOND)
show(average(x), copy.deepcopy(model)(x), pickle.loads(pickle.dumps(model))(x))
