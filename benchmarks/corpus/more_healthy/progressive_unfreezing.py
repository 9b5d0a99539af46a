"""One more of six blocks is unfrozen each epoch. Gradients, Adam state, param groups and the graph all grow
across epoch ends, until every block trains."""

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


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(192, 192), nn.Tanh()) for _ in range(6))
        self.backbone = nn.Sequential(*blocks).requires_grad_(False)
        self.head = nn.Linear(192, 4)

    def on_train_epoch_start(self):
        if 1 <= self.current_epoch <= len(self.backbone):
            block = self.backbone[-self.current_epoch].requires_grad_()
            self.trainer.optimizers[0].add_param_group({"params": list(block.parameters()), "lr": 1e-4})

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.head(self.backbone(x)), x[:, :4])

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters())


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(), {"train_dataloaders": DataLoader(torch.randn(40 * 8, 192), batch_size=8)}, dict(QUIET)
