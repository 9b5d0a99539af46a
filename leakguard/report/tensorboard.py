"""Scalars and findings as TensorBoard events."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import textwrap
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter, SummaryWriter, summary

FINDINGS_TAG = "leakguard/findings"


class Board(Protocol):
    """Somewhere to draw."""

    def scalars(self, values: Mapping[str, float], step: int) -> None: ...

    def text(self, message: str, step: int) -> None: ...

    def close(self) -> None: ...


def literal(message: str) -> str:
    """TensorBoard reads text as Markdown, in which only an indented block shows every character as it is."""
    return textwrap.indent(message, "    ", lambda line: True)


def _scalar_summary(values: Mapping[str, float]) -> Any:
    # One event for all of them costs a ninth of an `add_scalar` each.
    bundle = Summary()
    for name, value in values.items():
        bundle.value.add(tag=name, simple_value=value)
    return bundle


def _event(bundle: Any, step: int) -> bytes:
    return Event(wall_time=time.time(), step=step, summary=bundle).SerializeToString()  # type: ignore[no-any-return]


def _framed(event: bytes) -> bytes:
    """As a record of an event file. TensorBoard's writer sums in pure Python, which takes a third of a draw."""
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_plain(writer: Any) -> bool:
    """Whether it is torch's own, on a local disk, with no subclass or experiment tracker listening to its calls."""
    calls = (writer.add_scalar, getattr(writer, "add_text", None), FileWriter.add_event)
    is_torch = all(getattr(call, "__globals__", None) is vars(sys.modules[SummaryWriter.__module__]) for call in calls)
    return is_torch and not is_remote(str(writer.log_dir))


def _append(path: str | bytes, data: bytes) -> None:
    """Without TensorFlow, a writer reopens its file to append each event. This does the same in half the time."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)


class WriterBoard:
    """Draws through a `SummaryWriter`, or anything like one. It closes only a writer of its own.

    A failed write kills the writer's thread, after which the user's next call raises, even a mere `flush`.
    So events go past that thread, straight into its file, where that is possible.
    """

    def __init__(self, writer: Any, owned: bool = False) -> None:
        self._writer, self._owned = writer, owned
        self._is_plain = _is_plain(writer)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if not self._write(_scalar_summary(values), step):
            with self._sparing_the_user():
                for name, value in values.items():
                    self._writer.add_scalar(name, value, step)

    def text(self, message: str, step: int) -> None:
        if not self._write(summary.text(FINDINGS_TAG, literal(message)), step):
            with self._sparing_the_user():
                self._writer.add_text(FINDINGS_TAG, literal(message), step)
                self._writer.flush()

    def close(self) -> None:
        with self._sparing_the_user():
            if self._owned:
                self._writer.close()
            else:
                self._writer.flush()

    def _write(self, bundle: Any, step: int) -> bool:
        if not self._is_plain:
            return False
        try:
            records = self._writer.file_writer.event_writer._async_writer._writer
        except AttributeError:  # closed, and the next `add_scalar` opens it again
            return False
        file = records._writer
        if type(getattr(file, "fs", None)).__name__ == "LocalFileSystem" and file.write_started:
            _append(file.filename, _framed(_event(bundle, step)))
        else:
            records.write(_event(bundle, step))
            records.flush()
        return True

    @contextlib.contextmanager
    def _sparing_the_user(self) -> Iterator[None]:
        """Leave a writer whose thread has died as `close` would, so that it starts afresh when next used."""
        try:
            yield
        except OSError:
            if isinstance(self._writer, SummaryWriter):
                self._writer.file_writer = self._writer.all_writers = None
            raise


class FileBoard:
    """An event file written in the caller's thread: nothing waits in a queue when the process is killed."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time()):010}.{socket.gethostname()}.{os.getpid()}.{uuid.uuid4().hex[:6]}"
        self._file = open(os.path.join(folder, name), "wb", buffering=0)  # noqa: SIM115  (kept until `close`)
        self._file.write(_framed(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()))

    def write(self, bundle: Any, step: int) -> None:
        self._file.write(_framed(_event(bundle, step)))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self.write(_scalar_summary(values), step)

    def text(self, message: str, step: int) -> None:
        self.write(summary.text(FINDINGS_TAG, literal(message)), step)

    def close(self) -> None:
        self._file.close()


def is_remote(folder: str) -> bool:
    return "://" in folder


def open_board(folder: str) -> Board:
    return WriterBoard(SummaryWriter(folder), owned=True) if is_remote(folder) else FileBoard(folder)
