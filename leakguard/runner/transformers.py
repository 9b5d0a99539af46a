"""The callback that every Hugging Face Trainer gets under `leakguard run`."""

from typing import Any

from leakguard.integrations.handoff import Run
from leakguard.integrations.transformers import LeakGuardCallback
from leakguard.integrations.transformers_trainer import callbacks
from leakguard.runner.guard import show_findings_whatever_the_filters


class ScriptCallback(LeakGuardCallback):
    def __init__(self) -> None:
        run = Run.current() or Run({})
        super().__init__(run.settings)
        self._log_dir = run.log_dir

    def _is_wanted(self, trainer: Any) -> bool:
        guards = [each for each in callbacks(trainer) if isinstance(each, LeakGuardCallback) and each.config.enabled]
        if len(guards) > 1:  # The script has a guard of its own.
            return False
        show_findings_whatever_the_filters()
        return self.config.enabled
