"""A dataset inside a ConcatDataset inside a Subset caches crops under (index, random offset). The key almost
never repeats, so each persistent worker's cache outgrows the dataset."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

STYLE = "lightning"
CAUSE = "worker-growth"
HOLDER = "crops"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recordings(Dataset):
    def __init__(self, remember):
        self.remember = remember
        self.crops = {}

    def __len__(self):
        return 250

    def __getitem__(self, i):
        key = (i, int(torch.randint(100_000, ())))
        crop = self.crops.get(key)
        if crop is None:
            crop = torch.arange(key[1], key[1] + 8000).mul(0.001 * i).sin()  # culprit
            if self.remember:
                self.crops[key] = crop  # culprit
        return crop


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8000, 4)

    def training_step(self, x, batch_idx):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


def build(leaky: bool):
    torch.manual_seed(0)
    data = Subset(ConcatDataset([Recordings(leaky), Recordings(leaky)]), range(400))
    loader = DataLoader(
        data, batch_size=8, shuffle=True, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    )
    return Model(), {"train_dataloaders": loader}, dict(QUIET)
