"""A contrastive memory bank is extended with torch.cat and trimmed along the wrong axis, so one buffer gets
longer for ever while the number of tensors stays the same."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "tensor-hoard"
HOLDER = "negatives"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.encoder = nn.Linear(32, 128)
        self.register_buffer("negatives", torch.randn(256, 128))

    def training_step(self, x, batch_idx):
        query = F.normalize(self.encoder(x))
        key = F.normalize(self.encoder(x + 0.1 * torch.randn_like(x))).detach()
        loss = (query @ self.negatives.T).logsumexp(1).mean() - (query * key).sum(1).mean()
        bank = torch.cat([key, self.negatives])  # culprit
        self.negatives = bank[:, :256] if self.leaky else bank[:256]  # culprit
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(800, 32), batch_size=16)}, dict(QUIET)
