"""The callback that every Hugging Face Trainer gets under `leakguard run`."""

from __future__ import annotations

from typing import Any

from leakguard.integrations.handoff import Run
from leakguard.integrations.transformers import LeakGuardCallback
from leakguard.integrations.transformers_trainer import callbacks
from leakguard.report.outputs import Destination
from leakguard.runner.guard import show_findings_whatever_the_filters


class ScriptCallback(LeakGuardCallback):
    def __init__(self) -> None:
        run = Run.current() or Run({})
        super().__init__(run.settings)
        self._log_dir = run.log_dir

    def _begin(self, args: Any, trainer: Any, phase: str) -> None:
        guards = [each for each in callbacks(trainer) if isinstance(each, LeakGuardCallback) and each.config.enabled]
        if len(guards) < 2:  # Otherwise the script has a guard of its own.
            show_findings_whatever_the_filters()
            super()._begin(args, trainer, phase)

    def _destination(self, args: Any, trainer: Any) -> Destination:
        return Destination(self._log_dir) if self._log_dir else super()._destination(args, trainer)
