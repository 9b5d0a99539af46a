"""Losses wait in a list, with their graphs, until a budget of tokens is reached; then one backward uses them
all. The budget ramps up three times and stays there."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 700


def build(leaky: bool):
    torch.manual_seed(0)
    lm = nn.Sequential(nn.Embedding(200, 64), nn.Tanh(), nn.Linear(64, 200))
    opt = torch.optim.AdamW(lm.parameters())
    waiting, tokens_seen = [], 0
    for step in itertools.count():
        tokens = torch.randint(200, (int(torch.randint(32, 128, ())),))
        waiting.append(F.cross_entropy(lm(tokens[:-1]), tokens[1:], reduction="sum"))
        tokens_seen += len(tokens) - 1
        if tokens_seen >= 500 * 2 ** min(step // 80, 3):
            opt.zero_grad()
            (sum(waiting) / tokens_seen).backward()
            opt.step()
            waiting, tokens_seen = [], 0
        yield
