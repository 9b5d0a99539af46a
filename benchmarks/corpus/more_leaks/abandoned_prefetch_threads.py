"""A new prefetcher is started for each task and dropped after five batches. Its thread waits for ever on a full
queue, and keeps the batches in it."""

import atexit
import itertools
import queue
import threading
import time

import torch
from torch import nn

STYLE = "loop"
CAUSE = "handles"
HOLDER = None
STEPS = 400


class Prefetcher:
    def __init__(self, seed):
        self.ready = queue.Queue(maxsize=2)
        self.closed = False
        self.thread = threading.Thread(target=self.fill, args=(seed,), daemon=True)  # culprit
        self.thread.start()  # culprit

    def fill(self, seed):
        generator = torch.Generator().manual_seed(seed)
        while not self.closed:
            self.ready.put(torch.randn(64, 256, generator=generator))  # culprit

    def close(self):
        self.closed = True
        while not self.ready.empty():
            self.ready.get()
        self.thread.join()


def build(leaky: bool):
    atexit.register(time.sleep, 0.5)  # a daemon thread that is inside torch when Python exits aborts the process
    torch.manual_seed(0)
    net = nn.Linear(256, 8)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    for task in itertools.count():
        batches = Prefetcher(task)  # culprit
        for _ in range(5):
            loss = net(batches.ready.get()).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            yield
        if not leaky:
            batches.close()
