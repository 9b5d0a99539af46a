"""Undetached losses go through self.log to TensorBoard and CSV loggers, and the best three checkpoints are kept
on disk. Buffers fill and flush, and files open and close."""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 400

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def training_step(self, x, batch_idx):
        loss = F.mse_loss(self.net(x), x)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, x, batch_idx):
        self.log("val_loss", F.mse_loss(self.net(x), x))

    def on_train_epoch_end(self):
        self.loggers[0].experiment.add_histogram("weight", self.net[0].weight, self.global_step)

    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters())
        return [opt], [torch.optim.lr_scheduler.StepLR(opt, 3)]


def build(leaky: bool):
    torch.manual_seed(0)
    model = Model()
    model.scratch = tempfile.TemporaryDirectory()  # removed when the model goes
    folder = model.scratch.name
    train, val = (DataLoader(torch.randn(batches * 16, 64), batch_size=16) for batches in (40, 5))
    loggers = [TensorBoardLogger(folder), CSVLogger(folder)]
    callbacks = [ModelCheckpoint(folder, monitor="val_loss", save_top_k=3, save_last=True), LearningRateMonitor()]
    options = dict(QUIET, logger=loggers, enable_checkpointing=True, callbacks=callbacks, log_every_n_steps=2)
    return model, {"train_dataloaders": train, "val_dataloaders": val}, options
