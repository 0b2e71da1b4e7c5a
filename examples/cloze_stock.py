"""The cloze example as first written. It works on a CPU and on one GPU."""

import cloze_task as task
from torch.nn import DataParallel

model = DataParallel(task.model)
task.score(model, "before training")

model = DataParallel(model)  # fault: each stage wraps the model that it is given
task.train(model)
task.score(model, "after training")
