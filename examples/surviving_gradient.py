"""A gradient from `autograd.grad` survives `del` and `gc.collect()`, in two ways.

In the first, the hunt for a leak is the leak: a list of the tensors from before keeps the parameter, and so its
`.grad`. `why_alive` says so. The second truly leaks: a `.grad` made with `create_graph=True` owns a graph that
owns its parameter.
"""

import gc
import weakref

import common
import torch

import leakguard


def hunt(device, fixed):
    """Why the gradient is still alive, or None if it is not."""
    weight = torch.randn(128, 128, device=device, requires_grad=True)
    before = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    if fixed:
        before = [id(each) for each in before]
    (weight.grad,) = torch.autograd.grad(weight.square().sum(), weight)
    gradient = weakref.ref(weight.grad)
    del weight
    gc.collect()
    return None if gradient() is None else leakguard.why_alive(gradient())


def fit_probe(features, fixed):
    probe = torch.nn.Linear(128, 128, device=features.device)
    parameters = list(probe.parameters())
    gradients = torch.autograd.grad(probe(features).square().mean(), parameters, create_graph=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if fixed:
            parameter.grad = gradient.detach()
        else:
            parameter.grad = gradient
    torch.optim.SGD(parameters, lr=0.1).step()


def train(device, fixed):
    why = hunt(device, fixed)
    print(f"The deleted gradient is held by {why}" if why else "The deleted gradient is gone.", flush=True)
    with leakguard.watch() as guard:
        for _ in range(300):
            fit_probe(torch.randn(32, 128, device=device), fixed)
            guard.step()
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
