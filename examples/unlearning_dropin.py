"""Makes a fresh model forget each batch of texts by gradient ascent, and scores how well it knows them afterwards."""

import torch
import unlearning_task as task

from samedevice import Accelerator

accelerator = Accelerator()
scores = []
for batch in task.batches:
    model, optimizer = accelerator.prepare(*task.fresh_model())
    with accelerator.split_between_processes(batch) as texts:
        # A rank without a text of its own must still take every step, with no weight.
        own = len(texts) if accelerator.process_index < len(batch) else 0
        tokens, mask = accelerator.prepare(task.encode(texts or batch[:1]))
    for _ in range(task.options.epochs):
        losses = task.losses(model(tokens, attention_mask=mask).logits, tokens, mask)
        accelerator.backward(-losses[:own].sum() * accelerator.num_processes / len(batch))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits = model.eval()(tokens, attention_mask=mask).logits
    both = torch.stack([task.losses(logits, tokens, mask), task.min_k_plus_plus(logits, tokens, mask)], 1)
    scores.append(accelerator.gather_for_metrics(both[:own]))

accelerator.print(task.summary(scores))
accelerator.end_training()
