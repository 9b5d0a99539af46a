"""Convolutions meet 36 image shapes in random order. The backend caches kernels for each new shape, so native
memory climbs with no Python holder and then levels off."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 600


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    while True:
        height, width = (16 + 4 * torch.randint(6, (2,))).tolist()
        x = torch.randn(4, 3, height, width)
        loss = F.mse_loss(net(x), x)
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
