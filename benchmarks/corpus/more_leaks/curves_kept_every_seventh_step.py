"""Every seventh step, the loss and an entropy diagnostic go undetached into a defaultdict of lists."""

import collections

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STYLE = "lightning"
CAUSE = "graph-retained"
HOLDER = "curves"
STEPS = 560

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 200))
        self.curves = collections.defaultdict(list)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net(x)
        loss = F.cross_entropy(logits, y)
        if self.global_step % 7 == 0:
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()  # culprit
            for name, value in (("loss", loss), ("entropy", entropy)):
                self.curves[name].append(value if self.leaky else value.item())  # culprit
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(5120, 32), torch.randint(200, (5120,)))
    return Model(leaky), {"train_dataloaders": DataLoader(data, batch_size=64)}, dict(QUIET)
