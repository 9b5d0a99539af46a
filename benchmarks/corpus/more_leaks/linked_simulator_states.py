"""Each simulator state points to the one before it, for a finite difference. Only one step back is ever read,
but the chain keeps them all."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "tensor-hoard"
HOLDER = "state"
STEPS = 400


@dataclasses.dataclass
class State:
    field: torch.Tensor
    previous: "State | None" = None


def advance(state, leaky):
    field = 0.9 * state.field.roll(1, dims=1) + 0.1 * torch.randn_like(state.field)  # culprit
    if not leaky:
        state.previous = None
    return State(field, previous=state)  # culprit


def build(leaky: bool):
    torch.manual_seed(0)
    surrogate = nn.Linear(128, 128)
    opt = torch.optim.SGD(surrogate.parameters(), lr=0.01)
    state = State(torch.randn(32, 128))
    while True:
        state = advance(state, leaky)  # culprit
        loss = F.mse_loss(surrogate(state.previous.field), state.field - state.previous.field)
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
