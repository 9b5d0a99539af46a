"""A callback averages the weights without no_grad. Each shadow tensor gains history on every step, in a graph
that no loss ever reaches."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "graph-chain"
HOLDER = "shadow"
STEPS = 400

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class WeightAverage(L.Callback):
    def __init__(self, leaky):
        self.leaky = leaky
        self.shadow = {}

    def on_train_start(self, trainer, pl_module):
        self.shadow = {name: p.detach().clone() for name, p in pl_module.named_parameters()}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        for name, parameter in pl_module.named_parameters():
            weight = parameter if self.leaky else parameter.detach()
            self.shadow[name] = 0.99 * self.shadow[name] + 0.01 * weight  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(800, 32), batch_size=16)
    return Model(), {"train_dataloaders": loader}, dict(QUIET, callbacks=[WeightAverage(leaky)])
