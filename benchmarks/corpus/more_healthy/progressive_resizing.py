"""The data is rebuilt at a larger image size for each of five epochs, and keeps the last size from then on."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 480

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Images(L.LightningDataModule):
    def train_dataloader(self):
        side = 16 + 8 * min(self.trainer.current_epoch, 4)
        return DataLoader(torch.randn(40 * 4, 3, side, side), batch_size=4)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(), {"datamodule": Images()}, dict(QUIET, reload_dataloaders_every_n_epochs=1)
