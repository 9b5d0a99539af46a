"""Validation turns gradients on to get forces from an energy, and keeps each error undetached. Graphs pile up
only while validating."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "graph-retained"
HOLDER = "force_errors"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.energy = nn.Sequential(nn.Linear(24, 128), nn.SiLU(), nn.Linear(128, 1))
        self.force_errors = []

    def force_error(self, positions):
        positions = positions.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.energy(positions).sum(), positions, create_graph=True)  # culprit
        return F.mse_loss(-slope, positions.detach().sin())  # culprit

    def training_step(self, positions, batch_idx):
        return self.force_error(positions)

    def validation_step(self, positions, batch_idx):
        with torch.enable_grad():
            error = self.force_error(positions)  # culprit
        self.force_errors.append(error if self.leaky else error.item())  # culprit

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    train, val = (DataLoader(torch.randn(batches * 32, 24), batch_size=32) for batches in (30, 10))
    return Model(leaky), {"train_dataloaders": train, "val_dataloaders": val}, dict(QUIET, inference_mode=False)
