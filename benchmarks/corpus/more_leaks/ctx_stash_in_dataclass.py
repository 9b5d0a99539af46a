"""A normalising Function bundles what its backward needs in a dataclass on ctx. The bundle holds both outputs,
so node and outputs own each other."""

import dataclasses

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "ctx-state"
HOLDER = "stash"
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclasses.dataclass
class Stash:
    unit: torch.Tensor
    length: torch.Tensor


class UnitLength(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, leaky):
        length = x.norm(dim=1, keepdim=True)
        unit = x / length  # culprit
        ctx.stash = Stash(unit, length) if leaky else Stash(unit.detach(), length.detach())  # culprit
        return unit, length

    @staticmethod
    def backward(ctx, d_unit, d_length):
        unit, length = ctx.stash.unit, ctx.stash.length
        return (d_unit - unit * (d_unit * unit).sum(1, keepdim=True)) / length + d_length * unit, None


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.first, self.second = nn.Linear(32, 512), nn.Linear(512, 32)

    def training_step(self, x, batch_idx):
        hidden, length = UnitLength.apply(self.first(x), self.leaky)  # culprit
        return F.mse_loss(self.second(hidden), x) + 1e-3 * length.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    return Model(leaky), {"train_dataloaders": DataLoader(torch.randn(3200, 32), batch_size=64)}, dict(QUIET)
