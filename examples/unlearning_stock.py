"""The unlearning example as first written. It works on a CPU."""

import torch
import unlearning_task as task
from accelerate import Accelerator

accelerator = Accelerator()
scores = []
for batch in task.batches:
    model, optimizer = accelerator.prepare(*task.fresh_model())  # fault: every model is kept for ever
    with accelerator.split_between_processes(batch) as texts:
        tokens, mask = accelerator.prepare(task.encode(texts))  # fault: they stay on the CPU
    for _ in range(task.options.epochs):
        accelerator.backward(-task.losses(model(tokens, attention_mask=mask).logits, tokens, mask).mean())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = model.eval()(tokens, attention_mask=mask).logits
    logits = accelerator.gather_for_metrics(logits)[: len(texts)]  # fault: rank 0's logits for this rank's texts
    scores.append(torch.stack([task.losses(logits, tokens, mask), task.min_k_plus_plus(logits, tokens, mask)], 1))

accelerator.print(task.summary(scores))
accelerator.end_training()
