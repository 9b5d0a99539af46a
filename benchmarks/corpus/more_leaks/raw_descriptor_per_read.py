"""A dataset opens its shard with os.open for every batch and never closes it. The descriptor is a plain
integer, so nothing closes it later and no object holds it."""

import os
import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

STYLE = "lightning"
CAUSE = "handles"
HOLDER = None
STEPS = 400

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Shard(Dataset):
    def __init__(self, leaky):
        self.leaky = leaky
        self.file = tempfile.NamedTemporaryFile()
        self.file.write(torch.randn(50, 16, 32).numpy().tobytes())
        self.file.flush()

    def __len__(self):
        return 50

    def __getitem__(self, i):
        descriptor = os.open(self.file.name, os.O_RDONLY)  # culprit
        block = bytearray(os.pread(descriptor, 2048, 2048 * i))
        if not self.leaky:
            os.close(descriptor)
        return torch.frombuffer(block, dtype=torch.float32).view(16, 32)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 32)

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(), {"train_dataloaders": DataLoader(Shard(leaky), batch_size=None, shuffle=True)}, dict(QUIET)
