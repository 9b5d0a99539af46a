"""Small real runs, and what they drew, read back from the event files."""

import contextlib
import warnings

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import leakguard


def curves(folder):
    """`{tag: {step: value}}` for one TensorBoard run."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: {point.step: point.value for point in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def texts(folder):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    tags = [tag for tag in events.Tags()["tensors"] if tag.startswith("leakguard/findings")]
    return [event.tensor_proto.string_val[0].decode() for tag in tags for event in events.Tensors(tag)]


def slope(curve, since=30):
    steps = [step for step in curve if step >= since]
    return np.polyfit(steps, [curve[step] for step in steps], 1)[0]


@contextlib.contextmanager
def told():
    """Gives the list of the guard's warnings, filled when the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is leakguard.LeakWarning]


def network(layers=3):
    return torch.nn.Sequential(*(part for _ in range(layers) for part in (torch.nn.Linear(8, 8), torch.nn.Tanh())))


def loader(batches, **options):
    return DataLoader(torch.randn(4 * batches, 8), batch_size=4, **options)


class Model(lightning.LightningModule):
    """`habit(model, loss)` runs in every step of every phase."""

    def __init__(self, habit=None, layers: int = 3):
        super().__init__()
        self.net, self.habit, self.kept = network(layers), habit, []

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        if self.habit is not None:
            self.habit(self, loss)
        return loss

    validation_step = test_step = training_step

    def predict_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def keep_loss(model, loss):
    model.kept.append(loss)


def keep_a_mib(model, loss):
    model.kept.append(torch.ones(2**18))


def trainer(folder, *callbacks, base=lightning, **options):
    """It logs to `folder` itself."""
    defaults = {
        "logger": TensorBoardLogger(folder, name="", version=""),
        "default_root_dir": folder,
        "accelerator": "cpu",
        "max_epochs": 1,
        "log_every_n_steps": 10,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return base.Trainer(callbacks=list(callbacks), **defaults | options)


def loop(model, steps, guard=None):
    optimizer = model.configure_optimizers()
    for index in range(steps):
        optimizer.zero_grad()
        model.training_step(torch.randn(4, 8), index).backward()
        optimizer.step()
        if guard is not None:
            guard.step()


def run(style, model, steps, folder, **settings):
    """Train under the guard, in a plain `loop` or in `lightning`, and return the guard."""
    if style == "loop":
        with leakguard.watch(log_dir=folder, **settings) as guard:
            loop(model, steps, guard)
    else:
        guard = leakguard.LeakGuard(**settings)
        trainer(folder, guard).fit(model, loader(steps))
    return guard
