"""Findings as text in experiment trackers, each in a form that is not read as markup."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from leakguard.model.finding import fingerprint
from leakguard.report.tensorboard import FINDINGS_TAG

Text = Callable[[str, int], object]


@dataclass(frozen=True)
class TrackerBoard:
    """This board draws through a tracker that the Trainer owns and will close."""

    log_text: Text | None = None
    log_metrics: Callable[..., object] | None = None

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.log_metrics is not None:
            self.log_metrics(dict(values), step=step)

    def text(self, message: str, step: int) -> None:
        if self.log_text is not None:
            self.log_text(message, step)

    def close(self) -> None:
        pass


def to_wandb(run: Any) -> Text:
    """W&B shows the latest table of a name, so each table has all the rows so far."""
    rows: list[list[object]] = []

    def log(message: str, step: int) -> None:
        rows.append([step, message])
        run.log({FINDINGS_TAG: sys.modules["wandb"].Table(columns=["step", "finding"], data=list(rows))})

    return log


def to_mlflow(client: Any, run_id: str) -> Text:
    """Each message has a file of its own, so that a later phase or a resumed run replaces none."""
    return lambda message, step: client.log_text(run_id, message, f"{FINDINGS_TAG}/{step}-{fingerprint(message)}.txt")


def to_comet(experiment: Any) -> Text:
    return lambda message, step: experiment.log_text(message, step=step)
