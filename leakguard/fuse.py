"""Keeps a failure of the guard from reaching the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from leakguard.alerts import turned_off
from leakguard.errors import LeakWarning

_P = ParamSpec("_P")
_R = TypeVar("_R")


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
