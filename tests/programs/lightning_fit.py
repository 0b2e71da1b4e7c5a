"""Lightning with metrics and checkpoints, in float32 and in mixed precision."""

import lightning as L
import torch
from common import GPU, batch, mlp, show
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = mlp(), MulticlassAccuracy(3)

    def training_step(self, rows):
        return F.cross_entropy(self.net(rows[0]), rows[1])

    def validation_step(self, rows):
        self.accuracy(self.net(rows[0]), rows[1])
        self.log_dict({"accuracy": self.accuracy, "loss": self.training_step(rows)})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = DataLoader(TensorDataset(*batch(16, "cpu")), batch_size=4)
trainer = L.Trainer(devices=1, max_epochs=2, enable_progress_bar=False)
trainer.fit(Classifier(), loader, loader)
show(*trainer.validate(ckpt_path="best", dataloaders=loader, verbose=False)[0].values())
L.Trainer(devices=1, max_epochs=1, precision="16-mixed" if GPU else 32).fit(Classifier(), loader, loader)
