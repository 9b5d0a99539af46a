"""A head is trained on the detached output of a streaming LSTM. The (h, c) tuple is carried on undetached, and
since backward never enters the LSTM, no error gives it away."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "graph-chain"
HOLDER = "carry"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.lstm, self.head = nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 16)
        self.carry = None

    def training_step(self, x, batch_idx):
        features, self.carry = self.lstm(x, self.carry)  # culprit
        if not self.leaky:
            self.carry = tuple(part.detach() for part in self.carry)
        return F.mse_loss(self.head(features.detach()), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(400, 6, 16), batch_size=8)}, dict(QUIET)
