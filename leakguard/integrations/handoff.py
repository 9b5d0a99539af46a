"""Passes settings down to, and findings up from, the processes that a script or a Trainer launches.

Every Lightning Trainer imports this module by way of an entry point, so it imports next to nothing.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leakguard.fuse import passed_over
from leakguard.model.finding import Finding, merge

VARIABLE = "LEAKGUARD_RUN"
"""`leakguard run` sets this to its `Run`, as JSON."""


@dataclass(frozen=True)
class Run:
    """One `leakguard run` command, as every process that it starts sees it."""

    settings: dict[str, Any]
    log_dir: str | None = None
    owner: int = field(default_factory=os.getpid)
    mailbox: str = field(default_factory=lambda: str(_new_mailbox()))

    @classmethod
    def current(cls) -> Run | None:
        try:
            return cls(**json.loads(os.environ[VARIABLE]))
        except (KeyError, TypeError, ValueError):
            return None


@dataclass
class Totals:
    """What the guards of this process have done under `leakguard run`, the script's own included."""

    running: dict[int, dict[str, Finding]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    saw_steps: bool = False
    make_way: Callable[[], None] = lambda: None

    def enter(self, findings: Iterable[Finding]) -> None:
        """Note that steps were seen, and these findings made."""
        self.saw_steps, self.findings = True, merge([*findings, *self.findings])
        if (run := Run.current()) is not None and run.owner != os.getpid():
            post(Path(run.mailbox), self.findings)


totals = Totals()


def guard_begins(findings: dict[str, Finding]) -> None:
    """An integration starts a guard, so `leakguard run` need not look for steps until it ends."""
    if VARIABLE in os.environ:
        totals.saw_steps, totals.running[id(findings)] = True, findings
        totals.make_way()


def guard_ends(findings: dict[str, Finding]) -> None:
    if totals.running.pop(id(findings), None) is not None:
        totals.enter(findings.values())


class Mailbox:
    """This carries findings from spawned or forked ranks to the guard's maker, whose own copy never trains."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = _new_mailbox()
        weakref.finalize(self, _discard, self._owner, self._folder)

    def send(self, findings: Iterable[Finding]) -> None:
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == self._owner and (findings := list(findings)):
            post(self._folder, findings)

    def collect(self) -> list[Finding]:
        if os.getpid() != self._owner or not self._folder.exists():
            return []
        findings = read_posts(self._folder)
        _discard(self._owner, self._folder)
        return findings


def post(folder: Path, findings: Iterable[Finding]) -> None:
    with passed_over("posting findings", OSError):  # They have been shown and recorded already.
        folder.mkdir(mode=0o700, exist_ok=True)
        draft = folder / f"{time.time_ns()}-{os.getpid()}"
        draft.write_text(json.dumps([finding.to_dict() for finding in findings]))
        draft.replace(draft.with_suffix(".json"))


def read_posts(folder: Path) -> list[Finding]:
    newest_first = sorted(folder.glob("*.json"), reverse=True)
    return merge(Finding.from_dict(each) for path in newest_first for each in json.loads(path.read_text()))


def _new_mailbox() -> Path:
    """The folder is made only when there is something to post."""
    return Path(tempfile.gettempdir(), f"leakguard-{uuid.uuid4().hex}")


def _discard(owner: int, folder: Path) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
