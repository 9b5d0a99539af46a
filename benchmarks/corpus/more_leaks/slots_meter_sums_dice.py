"""An average meter with __slots__ is fed a soft Dice score that backward never visits, so its sum keeps every
step's saved activations."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "graph-chain"
HOLDER = "meters"
STEPS = 300


class AverageMeter:
    __slots__ = ("count", "weighted_sum")

    def __init__(self):
        self.count, self.weighted_sum = 0, 0.0

    def update(self, value, n):
        self.weighted_sum += value * n  # culprit
        self.count += n


def soft_dice(logits, mask):
    p = logits.sigmoid()
    return 2 * (p * mask).sum() / (p.sum() + mask.sum())


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    meters = {"loss": AverageMeter(), "dice": AverageMeter()}
    while True:
        x = torch.randn(8, 1, 32, 32)
        mask, logits = (x > 0).float(), net(x)
        loss = F.binary_cross_entropy_with_logits(logits, mask)
        dice = soft_dice(logits, mask)
        opt.zero_grad()
        loss.backward()
        opt.step()
        meters["loss"].update(loss.item(), len(x))
        meters["dice"].update(dice if leaky else dice.item(), len(x))  # culprit
        yield
