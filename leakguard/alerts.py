"""How the guard speaks up about itself without harming the run."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from leakguard.errors import LeakWarning
from leakguard.wording import plain

log = logging.getLogger("leakguard")

_P = ParamSpec("_P")
_R = TypeVar("_R")


def warn(message: str) -> None:
    # No line of the user's is at fault for the warning itself, and one of ours would only be noise under it.
    warnings.warn_explicit(message, LeakWarning, "leakguard", 0)


def caution(message: str) -> None:
    """Warn, and never raise, even where warnings are errors."""
    try:
        warn(message)
    except LeakWarning:
        log.warning(message)


def turned_off(part: str, error: BaseException) -> None:
    """Say that a part of the guard failed and that training goes on without it."""
    log.debug("%s failed", part, exc_info=error)
    caution(plain(f"LeakGuard: {part} is off for this run ({type(error).__name__}: {error}). Training goes on."))


class Fuse:
    """Runs one part of the guard until it first fails.

    Fuses that share `told` give one warning between them for one system error, such as a full disk.
    """

    def __init__(self, part: str, told: set[int] | None = None) -> None:
        self.blown = False
        self._part = part
        self._told = set() if told is None else told

    def __call__(self, work: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        if self.blown:
            return None
        try:
            return work(*args, **kwargs)
        except LeakWarning:
            raise  # a finding, which the user's warning filter has made an error
        except Exception as error:
            self.blown = True
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error  # Lightning's loggers wrap it
            code = cause.errno if isinstance(cause, OSError) else None
            if code not in self._told:
                turned_off(self._part, cause)
            if code is not None:
                self._told.add(code)
            return None
