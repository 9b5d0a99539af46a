"""A plain loop gathers predictions for an epoch of 150 steps and starts new lists for the next. It never tells
the guard where epochs end, and the run stops late in an epoch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 740


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(32, 512)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(4800, 32), torch.randint(512, (4800,))), batch_size=32)
    accuracies = []
    while True:
        predictions, targets = [], []
        for x, y in loader:
            logits = net(x)
            loss = F.cross_entropy(logits, y)
            opt.zero_grad()
            loss.backward()
            opt.step()
            predictions.append(logits.detach().numpy())
            targets.append(y.numpy())
            yield
        accuracies.append(float((np.concatenate(predictions).argmax(1) == np.concatenate(targets)).mean()))
