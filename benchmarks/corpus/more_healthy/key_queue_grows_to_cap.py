"""A queue of contrastive keys starts empty and is extended with torch.cat, trimmed to 2,048 rows. One tensor
grows for 128 steps, past the first epoch's end, and then holds its size."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 600

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(32, 128)
        self.register_buffer("key_queue", torch.empty(0, 128))

    def training_step(self, x, batch_idx):
        query = F.normalize(self.encoder(x))
        key = F.normalize(self.encoder(x + 0.1 * torch.randn_like(x))).detach()
        self.key_queue = torch.cat([key, self.key_queue])[:2048]
        return F.cross_entropy(query @ self.key_queue.T / 0.2, torch.arange(len(x)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(), {"train_dataloaders": DataLoader(torch.randn(1600, 32), batch_size=16)}, dict(QUIET)
