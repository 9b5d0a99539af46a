"""Each batch gets a throwaway latent code, optimised along with the decoder. Its param group is added to the
optimizer and never taken out."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "tensor-hoard"
HOLDER = "param_groups"
STEPS = 300


def build(leaky: bool):
    torch.manual_seed(0)
    decoder = nn.Sequential(nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, 16))
    opt = torch.optim.SGD(decoder.parameters(), lr=0.01)
    while True:
        target = torch.randn(32, 16)
        code = torch.zeros(32, 256, requires_grad=True)  # culprit
        opt.add_param_group({"params": [code], "lr": 1.0})  # culprit
        for _ in range(2):
            loss = F.mse_loss(decoder(code), target)
            opt.zero_grad()
            loss.backward()
            opt.step()
        if not leaky:
            opt.param_groups.pop()
        yield
