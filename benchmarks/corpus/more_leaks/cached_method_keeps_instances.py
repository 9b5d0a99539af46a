"""A random warp is made for each batch and memoises its grid with lru_cache on the method. The cache belongs to
the class and has self in its keys, so no warp or grid is ever dropped."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "tensor-hoard"
HOLDER = "sampling_grid"
STEPS = 300


class RandomWarp:
    def __init__(self):
        self.theta = torch.eye(2, 3) + 0.1 * torch.randn(8, 2, 3)

    def make_grid(self, size):
        return F.affine_grid(self.theta, size, align_corners=False)  # culprit

    @functools.lru_cache(maxsize=None)  # noqa: UP033
    def sampling_grid(self, size):
        return self.make_grid(size)  # culprit

    def apply(self, images, leaky):
        grid = self.sampling_grid(images.shape) if leaky else self.make_grid(images.shape)  # culprit
        return F.grid_sample(images, grid, align_corners=False)


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Conv2d(1, 1, 3, padding=1)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    while True:
        warp, image = RandomWarp(), torch.rand(8, 1, 32, 32)
        loss = F.mse_loss(net(warp.apply(image, leaky)), warp.apply(image.round(), leaky))
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
