"""Attention masks are cached under the sequence length, but the length is a tensor. Tensors hash by identity,
so every lookup misses and adds an entry."""

import torch
import torch.nn.functional as F
from torch import nn

STYLE = "loop"
CAUSE = "tensor-hoard"
HOLDER = "masks"
STEPS = 300


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.masks = {}

    def forward(self, x, length):
        if length not in self.masks:
            self.masks[length] = torch.full((int(length), int(length)), -torch.inf).triu(1)  # culprit
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, dim=-1), attn_mask=self.masks[length])


def build(leaky: bool):
    torch.manual_seed(0)
    attention = CausalAttention()
    opt = torch.optim.SGD(attention.parameters(), lr=0.01)
    while True:
        length = 32 * torch.randint(1, 4, (4,)).max()
        x = torch.randn(4, int(length), 16)
        loss = F.mse_loss(attention(x, length if leaky else int(length)), x)
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
