"""One framework and strategy on every rank. The ranks must end with the same loss."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
TOKENS = torch.randint(40, (18, 8))


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    )


def accelerate(strategy):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin if strategy == "fsdp" else None)
    model = tiny_model()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(TOKENS, 4))
    for tokens in loader:
        accelerator.backward(loss := model(tokens, labels=tokens).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    return accelerator.reduce(loss, "mean").item()


def trainer(strategy):
    from transformers import Trainer, TrainingArguments

    options = {"fsdp": True, "fsdp_config": {"version": 1}} if strategy == "fsdp" else {"fp16": True}
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, eval_strategy="epoch", report_to="none", **options
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    runner = Trainer(tiny_model(), arguments, train_dataset=rows, eval_dataset=rows)
    runner.train()
    runner.save_model()
    return runner.evaluate()["eval_loss"]


def lightning(strategy):
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40))

        def training_step(self, tokens):
            return nn.functional.cross_entropy(self.net(tokens).mT, tokens)

        def validation_step(self, tokens):
            self.log("loss", self.training_step(tokens), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    runner = L.Trainer(devices=2, strategy=strategy, max_epochs=2, enable_progress_bar=False)
    runner.fit(Model(), DataLoader(TOKENS, 4), DataLoader(TOKENS, 4))
    return runner.callback_metrics["loss"].item()


def fabric(strategy):
    from lightning import Fabric

    runner = Fabric(devices=2, strategy=strategy, precision="16-mixed")
    runner.launch()
    model = runner.setup_module(nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40)))
    optimizer = runner.setup_optimizers(torch.optim.Adam(model.parameters()))
    for tokens in runner.setup_dataloaders(DataLoader(TOKENS, 4)):
        runner.backward(loss := nn.functional.cross_entropy(model(tokens).mT, tokens))
        optimizer.step()
    runner.save("fabric.ckpt", {"model": model})
    runner.load("fabric.ckpt", {"model": model})
    return runner.all_reduce(loss.detach()).item()


results = [None, None]
result = globals()[sys.argv[1]](sys.argv[2])
dist.all_gather_object(results, result)
assert results[0] == results[1] > 0
