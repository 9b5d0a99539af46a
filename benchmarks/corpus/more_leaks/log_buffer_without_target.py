"""Debug records go to a MemoryHandler that has no target. Without one, flushing does not empty the buffer, so
it outgrows its stated capacity with every record and its arguments."""

import logging
from logging.handlers import MemoryHandler

import torch
from torch import nn

STYLE = "loop"
CAUSE = "python-objects"
HOLDER = "buffer"
STEPS = 800


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(32, 1)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    log = logging.getLogger("case.samples")
    log.propagate = False
    log.setLevel(logging.DEBUG)
    log.addHandler(MemoryHandler(10, target=None if leaky else logging.NullHandler()))  # culprit
    while True:
        x = torch.randn(256, 32)
        errors = (net(x)[:, 0] - x[:, 0]).square()
        loss = errors.mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        log.debug("per-sample errors: %s", errors.tolist())  # culprit
        yield
