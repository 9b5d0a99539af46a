"""One token's logit is recorded for each step as a numpy slice of four numbers, which keeps the whole batch of
logits alive through the array's base."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "view-pins-base"
HOLDER = "watched_logit"
STEPS = 300


def build(leaky: bool):
    torch.manual_seed(0)
    lm = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000))
    opt = torch.optim.SGD(lm.parameters(), lr=0.01)
    watched_logit = {}
    for step in itertools.count():
        tokens = torch.randint(1000, (4, 17))
        logits = lm(tokens[:, :-1])  # culprit
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        opt.zero_grad()
        loss.backward()
        opt.step()
        column = logits.detach().numpy()[:, -1, 0]  # culprit
        watched_logit[step] = column if leaky else column.tolist()  # culprit
        yield
