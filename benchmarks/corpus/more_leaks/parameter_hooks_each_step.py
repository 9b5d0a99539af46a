"""Gradient clamping hooks are registered on the parameters in training_step instead of once. Clamping twice
changes nothing, so only memory and step time show it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "hook-pileup"
HOLDER = "_backward_hooks"
STEPS = 250

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.net = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(5)))

    def clamp_gradients(self, limit):
        for parameter in self.parameters():
            parameter.register_hook(lambda grad: grad.clamp(-limit, limit))  # culprit

    def training_step(self, x, batch_idx):
        if self.leaky or self.global_step == 0:
            self.clamp_gradients(0.5)  # culprit
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(800, 16), batch_size=16)}, dict(QUIET)
