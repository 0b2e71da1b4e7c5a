import os

import comet_ml  # noqa: F401 (it asks to be imported before torch, and its import hook must not hide torch from us)
import lightning
import parts
import swanlab
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch import loggers
from parts import SERVER, refused

os.environ.update(WANDB_MODE="online", WANDB_LOG_MODEL="end", HF_MLFLOW_LOG_ARTIFACTS="1", SWANLAB_MODE="cloud")
os.environ.update(COMET_AUTO_LOG_DISABLE="0", MLFLOW_EXPERIMENT_NAME="real")
TRACKERS = ["wandb", "mlflow", "comet_ml", "clearml", "swanlab"]


def small_model():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def part_accelerate():
    accelerator = Accelerator(log_with=TRACKERS)
    accelerator.init_trackers("p", {"lr": 1}, {"wandb": {"mode": "online"}, "swanlab": {"mode": "cloud"}})
    assert len(accelerator.trackers) == len(TRACKERS)
    accelerator.log({"loss": 0.5}, step=1)
    accelerator.end_training()


def part_transformers():
    swanlab.init(project="p", mode="cloud")  # Transformers 5.27 cannot start a run of SwanLab 0.10 itself
    arguments = transformers.TrainingArguments("out", report_to=TRACKERS, max_steps=2, logging_steps=1, save_steps=2)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
    assert transformers.Trainer(small_model(), arguments, train_dataset=rows).train().global_step == 2


def part_push_to_hub():
    with refused():
        small_model().push_to_hub("me/model")
    with refused():
        transformers.Trainer(small_model(), transformers.TrainingArguments("out", push_to_hub=True))


def part_no_bot_is_asked_to_convert_a_model():
    from transformers import safetensors_conversion

    assert safetensors_conversion.spawn_conversion("made-up", False, "me/model") is None


class Module(lightning.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def part_lightning():
    trackers = [
        loggers.WandbLogger(project="p", log_model=True, mode="online"),
        loggers.MLFlowLogger("real", tracking_uri=SERVER, log_model=True),
        loggers.CometLogger(project="p", online=True),
    ]
    trainer = lightning.Trainer(logger=trackers, devices=1, max_steps=2, log_every_n_steps=1)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    assert (trainer.global_step, trainer.strategy.root_device.type) == (2, "cuda")


parts.run(globals())
