"""Second-order MAML with one step for each inner update. Fast weights chain for five steps and query losses add
up over eight tasks, until the outer backward uses it all."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 600


def build(leaky: bool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    opt = torch.optim.Adam(model.parameters())

    def task_loss(weights, phase):
        x = torch.randn(32, 8)
        return F.mse_loss(torch.func.functional_call(model, weights, x), (x[:, :1] + phase).sin())

    while True:
        loss = 0
        for phase in torch.rand(8).tolist():
            fast = dict(model.named_parameters())
            for _ in range(5):
                grads = torch.autograd.grad(task_loss(fast, phase), list(fast.values()), create_graph=True)
                fast = {name: w - 0.01 * g for (name, w), g in zip(fast.items(), grads, strict=True)}
                yield
            loss = loss + task_loss(fast, phase)
        opt.zero_grad()
        loss.backward()
        opt.step()
