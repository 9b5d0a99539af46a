"""An EMA copy of the network appears at step 200 and an SWA copy at step 350: two late stairs, each taken
once."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 500

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class LateAverages(L.Callback):
    def __init__(self):
        self.averages = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.global_step == 200:
            self.averages.append(AveragedModel(pl_module.net, multi_avg_fn=get_ema_multi_avg_fn(0.99)))
        if trainer.global_step == 350:
            self.averages.append(AveragedModel(pl_module.net))
        for average in self.averages:
            average.update_parameters(pl_module.net)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 768), nn.ReLU(), nn.Linear(768, 256))

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(400, 256), batch_size=8)
    return Model(), {"train_dataloaders": loader}, dict(QUIET, callbacks=[LateAverages()])
