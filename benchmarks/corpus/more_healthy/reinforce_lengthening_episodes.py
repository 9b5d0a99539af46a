"""REINFORCE keeps each action's log-probability, with its graph, until the episode ends. Episodes vary in
length and get longer, up to a time limit of 120 steps."""

import itertools

import torch
from torch import nn

STYLE = "loop"
CAUSE = None
HOLDER = None
STEPS = 900


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 4))
        self.log_probs, self.rewards = [], []

    def act(self, observation):
        choices = torch.distributions.Categorical(logits=self.net(observation))
        action = choices.sample()
        self.log_probs.append(choices.log_prob(action))
        return action


def build(leaky: bool):
    torch.manual_seed(0)
    policy = Policy()
    opt = torch.optim.Adam(policy.parameters())
    for episode in itertools.count():
        for _ in range(min(120, 10 + 12 * episode + int(torch.randint(30, ())))):
            observation = torch.randn(16, 16)
            policy.rewards.append((policy.act(observation) == observation[:, :4].argmax(1)).float())
            yield
        returns = torch.stack(policy.rewards).flip(0).cumsum(0).flip(0)
        loss = -(torch.stack(policy.log_probs) * (returns - returns.mean())).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        policy.log_probs.clear()
        policy.rewards.clear()
