"""An auxiliary loss switches on at step 300. Its moving baseline lives in a closure and is updated with the
undetached value, so a run that began clean starts to leak."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "graph-chain"
HOLDER = "baseline"
STEPS = 700

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_normaliser(leaky):
    baseline = torch.ones(())

    def normalise(value):
        nonlocal baseline
        baseline = 0.95 * baseline + 0.05 * (value if leaky else value.detach())  # culprit
        return value / baseline.detach()

    return normalise


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
        self.decoder = nn.Linear(16, 32)
        self.normalise = make_normaliser(leaky)

    def training_step(self, x, batch_idx):
        code = self.encoder(x)
        loss = F.mse_loss(self.decoder(code), x)
        if self.global_step >= 300:
            loss = loss + 0.01 * self.normalise(code.abs().mean())  # culprit
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(1600, 32), batch_size=16)}, dict(QUIET)
