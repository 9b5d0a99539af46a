"""A custom Function stores its outputs on `ctx` instead of through `save_for_backward`.

Each output owns the node and the node owns each output. Neither backward nor `gc.collect()` breaks that circle.
"""

import common
import torch

import leakguard


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, fixed):
        opened, signal = inputs.sigmoid(), inputs.tanh()
        if fixed:
            ctx.save_for_backward(opened, signal)
        else:
            ctx.outputs = opened, signal
        return opened, signal

    @staticmethod
    def backward(ctx, for_opened, for_signal):
        opened, signal = ctx.saved_tensors or ctx.outputs
        return for_opened * opened * (1 - opened) + for_signal * (1 - signal * signal), None


def train(device, fixed):
    layer = torch.nn.Linear(32, 256).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with leakguard.watch() as guard:
        for _ in range(300):
            optimizer.zero_grad()
            opened, signal = Gate.apply(layer(torch.randn(64, 32, device=device)), fixed)
            (opened * signal).square().mean().backward()
            optimizer.step()
            guard.step()
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
