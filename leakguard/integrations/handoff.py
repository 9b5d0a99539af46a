"""Passes settings down to, and findings up from, the processes that a Trainer launches.

Every Lightning Trainer imports this module through an entry point, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from leakguard.finding import Finding, merge

VARIABLE = "LEAKGUARD_RUN"
"""Set by `leakguard run` to its settings, as JSON."""


def lightning_callbacks() -> list[Any]:
    if VARIABLE not in os.environ:
        return []
    from leakguard.integrations.script_lightning import ScriptGuard

    return [ScriptGuard(json.loads(os.environ[VARIABLE]))]


class Mailbox:
    """Carries findings from spawned or forked ranks to the process that made the guard, whose copy never trains."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.gettempdir(), f"leakguard-{uuid.uuid4().hex}")  # made only when needed
        weakref.finalize(self, _discard, self._owner, self._folder)

    def send(self, findings: Iterable[Finding]) -> None:
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == self._owner:
            post(self._folder, findings)

    def collect(self) -> list[Finding]:
        if os.getpid() != self._owner or not self._folder.exists():
            return []
        findings = read_posts(self._folder)
        _discard(self._owner, self._folder)
        return findings


def post(folder: Path, findings: Iterable[Finding]) -> None:
    if data := [finding.to_dict() for finding in findings]:
        with contextlib.suppress(OSError):  # they have been shown and recorded already
            folder.mkdir(mode=0o700, exist_ok=True)
            draft = folder / f"{time.time_ns()}-{os.getpid()}"
            draft.write_text(json.dumps(data))
            draft.replace(draft.with_suffix(".json"))


def read_posts(folder: Path) -> list[Finding]:
    newest_first = sorted(folder.glob("*.json"), reverse=True)
    return merge(Finding.from_dict(each) for path in newest_first for each in json.loads(path.read_text()))


def _discard(owner: int, folder: Path) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
