"""A 150 MiB store is allocated once with torch.empty and written row by row. RSS rises for the whole run as its
pages are first touched, but nothing new is allocated."""

import itertools

import torch
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 500


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(4096, 4)
    opt = torch.optim.SGD(net.parameters(), lr=1e-5)
    store = torch.empty(600, 16, 4096)
    for step in itertools.count():
        store[step % len(store)] = torch.rand(16, 4096)
        filled = min(step + 1, len(store))
        loss = net(store[int(torch.randint(filled, ()))]).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
