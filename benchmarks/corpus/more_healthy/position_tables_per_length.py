"""A position table is cached for each sequence length. There are 48 lengths, so new entries get rarer and then
stop."""

import torch
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 700


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 8)
        self.tables = {}

    def forward(self, x):
        length = x.shape[1]
        if length not in self.tables:
            self.tables[length] = torch.outer(torch.linspace(0, 1, length), torch.arange(256.0)).sin()
        return self.project(x + self.tables[length])


def build(leaky: bool):
    torch.manual_seed(0)
    encoder = Encoder()
    opt = torch.optim.SGD(encoder.parameters(), lr=1e-3)
    while True:
        loss = encoder(torch.randn(2, int(torch.randint(64, 112, ())), 256)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
