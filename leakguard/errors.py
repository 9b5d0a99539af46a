"""The exceptions and the warning that LeakGuard raises."""

from collections.abc import Iterable
from typing import Any

from leakguard.model.finding import Finding


class LeakGuardError(Exception):
    """Base of every error that LeakGuard raises."""


class ConfigError(LeakGuardError, ValueError):
    """A setting is unknown, malformed or out of range."""


class RecordError(LeakGuardError):
    """A run record is missing, foreign or from a newer release."""


class LeakError(LeakGuardError, AssertionError):
    """Memory is leaking and the action is `raise`. `findings` says where."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__("\n\n".join(map(str, self.findings)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


class LeakWarning(UserWarning):
    """Memory is leaking, or a part of the guard had to turn itself off."""
