"""`clear_frames`: releases the variables of the finished frames that stored exceptions keep."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from leakguard.diagnose.edges import traceback_frames

# Clearing a suspended generator's frame would close the generator.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_ENTRIES = 4096


def clear_frames(things: Sequence[Any]) -> bool:
    """The exceptions keep their messages and the lines of their tracebacks."""
    cleared = False
    for error in (thing for thing in things if issubclass(type(thing), BaseException)):
        for linked in _with_causes(error):
            for frame in traceback_frames(linked, _MOST_ENTRIES)[0]:
                if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_code.co_flags & _RESUMABLE:
                    with contextlib.suppress(RuntimeError):  # it is still running
                        frame.clear()
                        frame.f_locals  # noqa: B018  (reading it empties a copy left by a tracer)
                        cleared = True
    return cleared


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    for each in chain:
        for name in ("__cause__", "__context__"):
            linked = getattr(BaseException, name).__get__(each)
            if linked is not None and len(chain) < 16 and not any(linked is known for known in chain):
                chain.append(linked)
    return chain
