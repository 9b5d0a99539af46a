"""A callback sets the collector's threshold to zero to avoid pauses, while each step builds a search tree whose
children point back at their parent. The fix makes that link weak."""

import gc
import weakref

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STYLE = "lightning"
CAUSE = "reference-cycle"
HOLDER = None
STEPS = 300

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Node:
    def __init__(self, board, parent, leaky):
        self.board = board  # culprit
        self.children = []
        if parent is not None:
            self.parent = parent if leaky else weakref.proxy(parent)  # culprit
            parent.children.append(self)  # culprit


class NoCollectorPauses(L.Callback):
    def on_train_start(self, trainer, pl_module):
        self.thresholds = gc.get_threshold()
        gc.set_threshold(0)  # culprit

    def teardown(self, trainer, pl_module, stage):
        gc.set_threshold(*self.thresholds)


class Model(L.LightningModule):
    def __init__(self, leaky):
        super().__init__()
        self.leaky = leaky
        self.value = nn.Linear(361, 1)

    def training_step(self, board, batch_idx):
        root = Node(board, None, self.leaky)  # culprit
        for move in range(1, 5):
            Node(board.roll(move, dims=1), root, self.leaky)  # culprit
        with torch.no_grad():
            best = torch.stack([self.value(child.board) for child in root.children]).amax(0)
        return F.mse_loss(self.value(root.board), best.tanh())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def build(leaky: bool):
    torch.manual_seed(0)
    loader = DataLoader(torch.randn(300 * 16, 361), batch_size=16)
    return Model(leaky), {"train_dataloaders": loader}, dict(QUIET, callbacks=[NoCollectorPauses()])
