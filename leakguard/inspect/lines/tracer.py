"""Tells which line of the user's code has just run, for a few steps."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from leakguard.fuse import raise_if_users
from leakguard.inspect.heap.frames import drop_snapshot, stack
from leakguard.inspect.usercode import is_user_file
from leakguard.probes import backward_threads

Line = tuple[str, int]

_MOST_SECONDS = 0.25  # This counts the time in `after_line`.
_MOST_EVENTS = 2_000_000
_monitoring: Any = getattr(sys, "monitoring", None)  # Python has it from 3.12.
_active: Tracer | None = None


class Tracer:
    """Calls `after_line` whenever a user's line ends or is left for another. It stops by itself if that is slow.

    It follows the thread that starts it, and the threads on which devices run their backward passes and hooks.
    """

    def __init__(self, after_line: Callable[[Line], None]) -> None:
        self.executed: set[Line] = set()
        self.error: Exception | None = None
        self._after_line = after_line
        self._line: Line | None = None
        self.seconds, self._events = 0.0, 0
        self._thread = threading.get_ident()
        self._threads = {self._thread}
        self._waiting_line: Line | None = None  # The starting thread is in this line while a device's thread runs.
        self._lock = threading.RLock()  # The host's part of a backward pass runs beside the device's.
        self._tool: int | None = None
        self._trace: Any = None
        self._running = False

    def start(self) -> bool:
        """False where a debugger, coverage or another guard has the hook."""
        global _active
        if _active is None:
            _active, self._running = self, True
            if not (self._monitor() if _monitoring else self._set_trace()):
                _active, self._running = None, False
            else:
                backward_threads.on_each(self._follow)
        return self._running

    def stop(self) -> None:
        global _active
        if _active is not self:
            return
        self._mute()
        _active = None
        for frame in stack(sys._getframe(1)) if self._trace is not None else ():
            if frame.f_trace is self._trace:
                frame.f_trace = None
                drop_snapshot(frame)
        if self._trace is not None and len(self._threads) > 1:
            backward_threads.on_each(self._mute)  # Failing that, a thread's next call takes the hook off.

    def _follow(self) -> None:
        """Trace the thread that calls this too."""
        self._threads.add(threading.get_ident())
        if self._trace is not None and sys.gettrace() is None:
            sys.settrace(self._trace)

    def _mute(self) -> None:
        """The part of stopping that is safe inside a trace function."""
        self._running = False
        if self._tool is not None:
            _monitoring.set_events(self._tool, 0)
            for event in _events():
                _monitoring.register_callback(self._tool, event, None)
            _monitoring.free_tool_id(self._tool)
            self._tool = None
        elif self._trace is not None and sys.gettrace() is self._trace:
            sys.settrace(None)

    def _move_to(self, line: Line | None) -> None:
        started = time.thread_time()
        try:
            with self._lock:
                if self._line in self.executed:
                    self._after_line(self._line)
        except Exception as error:  # Raised from here, it would surface in the user's line.
            raise_if_users(error)
            self.error = error
        if threading.get_ident() == self._thread:
            self._waiting_line = line
        self._line = line or self._waiting_line
        self.seconds += time.thread_time() - started
        if self.error is not None or self.seconds > _MOST_SECONDS:
            self._mute()

    def _enter(self, file: str, number: int) -> None:
        self._move_to((file, number))
        self.executed.add((file, number))

    def _leave(self, frame: FrameType) -> None:
        """The rest of the caller's line runs with no event of its own."""
        caller = next((each for each in stack(frame.f_back) if is_user_file(each.f_code.co_filename)), None)
        self._move_to(caller and (caller.f_code.co_filename, caller.f_lineno))

    def _set_trace(self) -> bool:
        if sys.gettrace() is not None:
            return False

        def trace(frame: FrameType, event: str, value: object) -> Any:
            self._events += 1
            if self._events > _MOST_EVENTS or not self._running:
                self._mute()  # Only this thread can take its own hook off, whichever thread has ended the trace.
                for each in stack(frame):
                    each.f_trace = None if each.f_trace is self._trace else each.f_trace
                return None
            if event == "call":
                return self._trace if is_user_file(frame.f_code.co_filename) else None
            if event == "line":
                self._enter(frame.f_code.co_filename, frame.f_lineno)
            elif event == "return":
                self._leave(frame)
                frame.f_trace = None  # A suspended generator would keep it.
            return None

        self._trace = torch.compiler.disable(trace)  # Dynamo would compile it.
        for frame in stack(sys._getframe(1)):
            if is_user_file(frame.f_code.co_filename):
                frame.f_trace = self._trace
        sys.settrace(self._trace)
        return True

    def _monitor(self) -> bool:
        self._tool = next((tool for tool in (3, 4) if _monitoring.get_tool(tool) is None), None)
        if self._tool is None:
            return False

        def on_line(code: CodeType, number: int) -> object:
            if not is_user_file(code.co_filename):
                return _monitoring.DISABLE
            if self._running and threading.get_ident() in self._threads:
                self._enter(code.co_filename, number)
            return None

        def on_start(code: CodeType, offset: int) -> object:
            """Python 3.13 gives no line event for a warm function whose body is on its first line."""
            if not is_user_file(code.co_filename) or len({line for *_, line in code.co_lines() if line}) > 1:
                return _monitoring.DISABLE
            return on_line(code, code.co_firstlineno)

        def on_unwind(code: CodeType, offset: int, value: object) -> None:
            if self._running and is_user_file(code.co_filename) and threading.get_ident() in self._threads:
                self._leave(next(frame for frame in stack(sys._getframe(1)) if frame.f_code is code))

        def on_return(code: CodeType, offset: int, value: object) -> object:
            on_unwind(code, offset, value)
            return None if is_user_file(code.co_filename) else _monitoring.DISABLE

        _monitoring.use_tool_id(self._tool, "leakguard")
        for event, callback in zip(_events(), (on_start, on_line, on_return, on_return, on_unwind), strict=True):
            _monitoring.register_callback(self._tool, event, torch.compiler.disable(callback))
        _monitoring.set_events(self._tool, sum(_events()))
        return True


def _events() -> tuple[int, ...]:
    events = _monitoring.events
    return events.PY_START, events.LINE, events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND


def _stop_in_child() -> None:
    if _active is not None:
        _active.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
