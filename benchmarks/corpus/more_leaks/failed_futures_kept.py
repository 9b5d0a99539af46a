"""Previews are exported on a thread pool, and failed futures are kept for a report at the end. Every export
fails, and each future's exception pins the frame that holds the preview."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "exception-frames"
HOLDER = "exports"
STEPS = 300


def export(images):
    preview = F.interpolate(images, scale_factor=2)  # culprit
    if preview.shape[1] not in (1, 3):
        raise ValueError("a preview needs one or three channels")  # culprit
    return preview.numpy().tobytes()


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Conv2d(4, 4, 3, padding=1)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    exports = []
    with ThreadPoolExecutor(1) as pool:
        for step in itertools.count():
            x = torch.randn(8, 4, 16, 16)
            out = net(x)
            loss = F.mse_loss(out, x)
            opt.zero_grad()
            loss.backward()
            opt.step()
            if step % 3 == 0:
                future = pool.submit(export, out.detach())  # culprit
                wait([future])
                if future.exception() is not None:
                    exports.append(future if leaky else str(future.exception()))  # culprit
            yield
