"""A persistent worker caches a small dataset as it reads it. The worker grows through the first epoch and is
flat for the other three."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 480

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Spectrograms(Dataset):
    def __init__(self):
        self.computed = {}

    def __len__(self):
        return 960

    def __getitem__(self, i):
        if i not in self.computed:
            self.computed[i] = torch.rand(64, 128, generator=torch.Generator().manual_seed(i))
        return self.computed[i]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(128, 4)

    def training_step(self, x, batch_idx):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(
        Spectrograms(),
        batch_size=8,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return Model(), {"train_dataloaders": loader}, dict(QUIET)
