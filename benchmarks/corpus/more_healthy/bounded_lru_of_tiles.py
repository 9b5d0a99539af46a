"""Map tiles come through an lru_cache with a maxsize. It fills over about 270 steps and then evicts as fast as
it adds."""

import functools

import torch
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 700


@functools.lru_cache(maxsize=1024)
def load_tile(index):
    return torch.rand(3, 48, 48, generator=torch.Generator().manual_seed(index))


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(3 * 48 * 48, 4)
    opt = torch.optim.SGD(net.parameters(), lr=1e-5)
    while True:
        tiles = torch.stack([load_tile(i) for i in torch.randint(10_000, (4,)).tolist()])
        loss = net(tiles.flatten(1)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
