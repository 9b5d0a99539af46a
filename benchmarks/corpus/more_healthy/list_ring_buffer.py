"""A replay memory is a plain list with a capacity and a write position. It fills for 200 steps and is
overwritten from then on."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 800


class ReplayMemory:
    def __init__(self, capacity):
        self.capacity, self.position, self.memory = capacity, 0, []

    def push(self, transition):
        if len(self.memory) < self.capacity:
            self.memory.append(None)
        self.memory[self.position] = transition
        self.position = (self.position + 1) % self.capacity

    def sample(self, n):
        return [self.memory[i] for i in torch.randint(len(self.memory), (n,)).tolist()]


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(4096, 1)
    opt = torch.optim.SGD(net.parameters(), lr=1e-5)
    replay = ReplayMemory(800)
    while True:
        for _ in range(4):
            replay.push((torch.rand(4096), torch.randn(1)))
        states, rewards = map(torch.stack, zip(*replay.sample(8), strict=True))
        loss = F.mse_loss(net(states), rewards)
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
