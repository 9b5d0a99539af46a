"""Samples go into an unbounded queue on every step, while the viewer takes out only one in ten steps. The fix
bounds the queue and drops what does not fit."""

import itertools
import queue

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "tensor-hoard"
HOLDER = "outbox"
STEPS = 400


class Viewer:
    def __init__(self, capacity):
        self.outbox = queue.Queue(capacity)
        self.brightness = 0.0

    def offer(self, images):
        if not self.outbox.full():
            self.outbox.put(images)  # culprit

    def refresh(self):
        self.brightness = self.outbox.get().mean().item()


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 784))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    viewer = Viewer(0 if leaky else 4)
    for step in itertools.count(1):
        x = torch.rand(16, 784)
        out = net(x)
        loss = F.mse_loss(out, x)
        opt.zero_grad()
        loss.backward()
        opt.step()
        viewer.offer(out.detach())  # culprit
        if step % 10 == 0:
            viewer.refresh()
        yield
