"""In a plain loop, an augmentation records the noise it applied so that it can be replayed. Nothing reads or
trims the record, which grows only inside the worker."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

STYLE = "loop"
CAUSE = "worker-growth"
HOLDER = "applied"
STEPS = 300


class AddNoise:
    def __init__(self, record):
        self.record = record
        self.applied = []

    def __call__(self, clip):
        noise = 0.1 * torch.randn_like(clip)  # culprit
        if self.record:
            self.applied.append(noise)  # culprit
        return clip + noise


class Clips(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 480

    def __getitem__(self, i):
        return self.transform(torch.arange(8000).mul(0.001 * i).sin())


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(8000, 4)
    opt = torch.optim.SGD(net.parameters(), lr=1e-5)
    loader = DataLoader(
        Clips(AddNoise(leaky)), batch_size=8, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    while True:
        for clips in loader:
            loss = net(clips).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            yield
