"""Two workers are forked anew for each epoch and cache the volumes they slice. Their memory climbs all epoch
and goes with them, as do their pipes."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 360

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Slices(Dataset):
    def __init__(self):
        self.volumes = {}

    def __len__(self):
        return 480

    def __getitem__(self, i):
        patient, depth = divmod(i, 4)
        if patient not in self.volumes:
            self.volumes[patient] = torch.rand(16, 4096, generator=torch.Generator().manual_seed(patient))
        return self.volumes[patient][depth]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4096, 4)

    def training_step(self, x, batch_idx):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(Slices(), batch_size=8, num_workers=2, multiprocessing_context="fork")
    return Model(), {"train_dataloaders": loader}, dict(QUIET)
