"""Attention maps go into a list declared on the class. Resetting it through self only makes an instance
attribute, so the shared list is never emptied."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "tensor-hoard"
HOLDER = "maps"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Attention(nn.Module):
    maps = []

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        weights = (q @ k.mT / 4).softmax(-1)  # culprit
        Attention.maps.append(weights.detach())  # culprit
        return x + weights @ v

    def forget(self, leaky):
        if leaky:
            self.maps = []  # culprit
        else:
            Attention.maps.clear()


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.blocks = nn.Sequential(Attention(), Attention())

    def training_step(self, x, batch_idx):
        for block in self.blocks:
            block.forget(self.leaky)
        return F.mse_loss(self.blocks(x), x.flip(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(400, 32, 16), batch_size=8)}, dict(QUIET)
