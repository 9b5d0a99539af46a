"""Four curves of plain floats get a point on every step and are never trimmed: real growth, but only about 130
bytes a step."""

import collections

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 1200

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 32)
        self.curves = collections.defaultdict(list)

    def training_step(self, x, batch_idx):
        out = self.net(x)
        loss = F.mse_loss(out, x)
        for name, value in {"loss": loss, "mean": out.mean(), "std": out.std(), "max": out.max()}.items():
            self.curves[name].append(value.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(), {"train_dataloaders": DataLoader(torch.randn(1600, 32), batch_size=16)}, dict(QUIET)
