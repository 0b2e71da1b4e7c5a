"""Few-shot classification of entailment pairs with a masked language model, scored before and after training."""

import cloze_task as task

from samedevice import DataParallel

model = DataParallel(task.model)
task.score(model, "before training")

model = DataParallel(model)  # still one layer
task.train(model)
task.score(model, "after training")
