"""Keeps the guard's failures from the run, and lets the run's own exceptions through."""

import contextlib
import inspect
import itertools
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec, TypeVar

from leakguard.alerts import log, turned_off
from leakguard.errors import LeakWarning

_P = ParamSpec("_P")
_R = TypeVar("_R")


def raise_if_users(error: BaseException) -> None:
    """Raise again what is not the guard's failure: a signal handler's exception, or a warning made an error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, LeakWarning) or any(_handles_signal(*pair) for pair in itertools.pairwise(frames)):
        raise error


def _handles_signal(caller: FrameType, frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts. One that deletes that argument is known by its code."""
    if frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        return False
    _, rest, _, values = inspect.getargvalues(frame)
    packed = values[rest] if rest and type(values.get(rest)) is tuple else ()
    if any(value is caller for value in (*values.values(), *packed)):
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    return any(getattr(getattr(each, "func", each), "__code__", None) is frame.f_code for each in handlers)


@contextlib.contextmanager
def passed_over(what: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Go on without something that may fail, and say so only in the debug log."""
    try:
        yield
    except kind as error:
        raise_if_users(error)
        log.debug("%s failed: %s", what, type(error).__name__)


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
        except Exception as error:
            raise_if_users(error)
            self.blown = True
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error  # Lightning's loggers wrap it.
            code = cause.errno if isinstance(cause, OSError) else None
            if code not in self._told:
                turned_off(self._part, cause)
            if code is not None:
                self._told.add(code)
            return None
