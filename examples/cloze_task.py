"""Entailment as a cloze question: "HYPOTHESIS ? [MASK] , PREMISE", to be filled with yes or no."""

import common
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

options = common.options(
    "cloze", "google-bert/bert-base-uncased", ["premise", "hypothesis", "entailed"], learning_rate=5e-4
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
ANSWERS = torch.tensor([tokenizer.encode(word, add_special_tokens=False)[0] for word in (" no", " yes")])


def encode(rows):
    questions = [f"{row['hypothesis']} ? {tokenizer.mask_token} , {row['premise']}" for row in rows]
    batch = tokenizer(questions, padding=True, truncation=True, max_length=256, return_tensors="pt")
    answers = ANSWERS[[int(row["entailed"]) for row in rows]]
    batch["labels"] = torch.where(batch.input_ids == tokenizer.mask_token_id, answers[:, None], -100)
    return batch.to(common.device)


training, evaluation = (
    [*map(encode, common.batches(rows, options.batch_size))] for rows in common.halves(options.rows)
)
model = AutoModelForMaskedLM.from_pretrained(options.model).to(common.device)


def train(model):
    optimizer = torch.optim.SGD(model.train(not options.no_dropout).parameters(), lr=options.learning_rate)
    for batch in training * options.epochs:
        model(**batch).loss.mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def score(model, when):
    model.eval()
    logits = torch.cat([model(**batch).logits[batch["labels"] >= 0].cpu() for batch in evaluation])[:, ANSWERS]
    truth = torch.cat([batch["labels"][batch["labels"] >= 0].cpu() for batch in evaluation]).eq(ANSWERS[1]).long()
    accuracy, loss = logits.argmax(1).eq(truth).float().mean(), torch.nn.functional.cross_entropy(logits, truth)
    print(f"{when}: accuracy={accuracy:.5f} loss={loss:.5f}")
