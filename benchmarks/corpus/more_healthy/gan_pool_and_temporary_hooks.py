"""A GAN under manual optimisation does three things that often leak, each correctly: a gradient penalty with
create_graph, a forward hook added and removed every step, and a pool of 50 past fakes."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = None
HOLDER = None
STEPS = 800

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 256))
        self.critic = nn.Sequential(nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, 1))
        self.pool = []

    def past_fake(self, fake):
        if len(self.pool) < 50:
            self.pool.append(fake)
            return fake
        slot = int(torch.randint(50, ()))
        old, self.pool[slot] = self.pool[slot], fake
        return old

    def training_step(self, real, batch_idx):
        g_opt, c_opt = self.optimizers()
        fake = self.generator(torch.randn(len(real), 16))
        score = self.critic(real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        c_loss = F.softplus(-score).mean() + F.softplus(self.critic(self.past_fake(fake.detach()))).mean()
        c_opt.zero_grad()
        self.manual_backward(c_loss + slope.square().sum(1).mean())
        c_opt.step()

        features = []
        with self.critic[1].register_forward_hook(lambda module, args, output: features.append(output.mean(0))):
            self.critic(fake)
            self.critic(real.detach())
        g_opt.zero_grad()
        self.manual_backward(F.mse_loss(features[0], features[1].detach()))
        g_opt.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.01) for net in (self.generator, self.critic)]


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(40 * 32, 256), batch_size=32)
    # Lightning counts both optimisers' steps, so the run has STEPS / 2 batches.
    return Model(), {"train_dataloaders": loader}, dict(QUIET)
