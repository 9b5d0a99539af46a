"""Gradients are accumulated over four batches, and each scaled loss is also added, undetached, to a module-
level total for the progress line."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "graph-chain"
HOLDER = "total_loss"
STEPS = 400

total_loss = 0.0


def micro_step(model, x, y, leaky):
    global total_loss
    loss = F.cross_entropy(model(x), y) / 4
    loss.backward()
    total_loss += loss if leaky else loss.item()  # culprit


def build(leaky: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    opt = torch.optim.AdamW(model.parameters())
    for step in itertools.count(1):
        micro_step(model, torch.randn(16, 32), torch.randint(10, (16,)), leaky)
        if step % 4 == 0:
            opt.step()
            opt.zero_grad()
        yield
