"""A C++ Function (squash.cpp) stores its output in `ctx->saved_data` instead of through `save_for_backward`.

Node and tensor own each other, out of Python's sight. Needs a C++ compiler and ninja; the first run compiles.
"""

from pathlib import Path

import common
import torch
from torch.utils.cpp_extension import load

import leakguard


def train(device, fixed):
    load("leakguard_example", [str(Path(__file__).with_name("squash.cpp"))], is_python_module=False)
    layer = torch.nn.Linear(32, 256).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with leakguard.watch() as guard:
        for _ in range(300):
            optimizer.zero_grad()
            hidden = torch.ops.leakguard_example.squash(layer(torch.randn(64, 32, device=device)), fixed)
            hidden.square().mean().backward()
            optimizer.step()
            guard.step()
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
