"""An inference loop copies each result into a fixed buffer, with no backward pass and no `torch.no_grad()`.

`copy_` is differentiable, so the buffer chains every forward graph with all its activations.
"""

import common
import torch

import leakguard


def train(device, fixed):
    policy = torch.nn.Sequential(torch.nn.Linear(84, 512), torch.nn.ReLU(), torch.nn.Linear(512, 7)).to(device)
    output = torch.zeros(32, 7, device=device)
    with leakguard.watch() as guard:
        for _ in range(300):
            result = policy(torch.randn(32, 84, device=device))
            if fixed:
                output.copy_(result.detach())
            else:
                output.copy_(result)
            guard.step()
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
