"""List-state torchmetrics gather every prediction of an epoch, in training and in validation. They are logged
as objects, so Lightning resets them when the epoch ends."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAUROC

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 500

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 64)
        self.train_auroc, self.val_auroc = BinaryAUROC(), BinaryAUROC()

    def training_step(self, x, batch_idx):
        logits = self.net(x)
        self.train_auroc.update(logits.detach().sigmoid(), (x > 0).long())
        self.log("train_auroc", self.train_auroc, on_step=False, on_epoch=True)
        return F.binary_cross_entropy_with_logits(logits, (x > 0).float())

    def validation_step(self, x, batch_idx):
        self.val_auroc.update(self.net(x).sigmoid(), (x > 0).long())
        self.log("val_auroc", self.val_auroc)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    train, val = (DataLoader(torch.randn(batches * 32, 64), batch_size=32) for batches in (100, 20))
    return Model(), {"train_dataloaders": train, "val_dataloaders": val}, dict(QUIET)
