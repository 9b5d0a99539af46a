"""A custom backward adds gradients into a long-lived CPU tensor while grad mode is on.

The tensor gains a few nodes of history in every backward pass, and each keeps a gradient alive.
The fix is to accumulate a detached gradient.
"""

import common
import torch

import leakguard


class Offloaded(torch.autograd.Function):
    """A matrix product that keeps the gradient of its input on the host."""

    @staticmethod
    def forward(ctx, inputs, weight, layer):
        ctx.save_for_backward(inputs, weight)
        ctx.layer = layer
        return inputs @ weight

    @staticmethod
    def backward(ctx, upstream):
        inputs, weight = ctx.saved_tensors
        with torch.enable_grad():  # as any backward that recomputes its forward does
            gradient = upstream @ weight.T
            if ctx.layer.fixed:
                ctx.layer.host_gradient += gradient.detach().cpu()
            else:
                ctx.layer.host_gradient += gradient.cpu()
        return None, inputs.T @ upstream, None


class Layer(torch.nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.weight = torch.nn.Parameter(0.1 * torch.randn(128, 128))
        self.host_gradient = torch.zeros(128, 128)  # no buffer, so it stays on the CPU

    def forward(self, inputs):
        return Offloaded.apply(inputs, self.weight, self)


def train(device, fixed):
    layer = Layer(fixed).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with leakguard.watch() as guard:
        for _ in range(300):
            optimizer.zero_grad()
            layer(torch.randn(128, 128, device=device)).square().mean().backward()
            optimizer.step()
            guard.step()
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
