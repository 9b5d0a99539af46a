"""A callback draws a figure at the end of each epoch and never closes it, so pyplot's registry keeps the figure
and its canvas. The fix reuses one figure."""

import lightning as L
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "python-objects"
HOLDER = "figs"
STEPS = 360

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class PlotWeights(L.Callback):
    def __init__(self, leaky):
        self.leaky = leaky

    def on_train_epoch_end(self, trainer, pl_module):
        figure = plt.figure(None if self.leaky else "weights", figsize=(5, 4), clear=True)  # culprit
        figure.figimage(pl_module.net.weight.detach().numpy())  # culprit
        figure.canvas.draw()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 64)

    def training_step(self, x, batch_idx):
        return F.mse_loss(self.net(x), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    plt.switch_backend("Agg")
    loader = DataLoader(torch.randn(15 * 16, 64), batch_size=16)
    return Model(), {"train_dataloaders": loader}, dict(QUIET, callbacks=[PlotWeights(leaky)])
