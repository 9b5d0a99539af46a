"""Every 30 steps a copy of the weights goes into a heap that keeps the best five. Memory climbs in five stairs
and stays there."""

import copy
import heapq
import itertools

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 700


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
    opt = torch.optim.SGD(net.parameters(), lr=0.05)
    held_out, best = torch.randn(64, 256), []
    for step in itertools.count(1):
        x = torch.randn(8, 256)
        loss = F.mse_loss(net(x), x)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 30 == 0:
            with torch.no_grad():
                score = -F.mse_loss(net(held_out), held_out).item()
            heapq.heappush(best, (score, step, copy.deepcopy(net.state_dict())))
            if len(best) > 5:
                heapq.heappop(best)
        yield
