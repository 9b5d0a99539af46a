"""How ranks share findings and agree to end, through torch.distributed's key-value store.

No collective is used, so nothing here can interleave with the user's own or touch a device, and no rank
waits for another while the run goes on. A rank that wants to end names a step a little ahead; every rank
sees that at its next look, and they meet there. They also meet when the run finishes.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from leakguard import torch_private
from leakguard.finding import Finding, merge

MEETING_SECONDS = 30.0
_FAREWELL_SECONDS = 5.0
_runs = itertools.count()  # every rank starts its guards in the same order


def own_rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and "WORLD_SIZE" in os.environ else 0


def connect(every: int) -> Peers | None:
    """`None` while this process is alone."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return Peers(
            dist.PrefixStore(f"leakguard/{next(_runs)}", torch_private.default_store()), dist.get_rank(), every
        )
    return None


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    ending: str | None
    unanimous: bool
    """Every rank is at the same point, so that a collective such as a checkpoint is safe."""


class Peers:
    def __init__(self, store: dist.Store, rank: int, every: int) -> None:
        self.rank = rank
        self.end_step: int | None = None
        self._store, self._every = store, every
        self._posts: dict[tuple[int, str], Finding] = {}
        self._ending: str | None = None
        self._read = 0
        self._arrived = False
        store.add("joined", 1)
        if rank == 0:
            store.add("speaker", 1)

    def share(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def shared(self, key: str) -> object:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def has_speaker(self) -> bool:
        """Whether rank 0 is guarded and still there to show everyone's findings."""
        return self._store.add("speaker", 0) > 0

    def post(self, finding: Finding, ending: str | None, step: int) -> None:
        self.share(f"post/{self._store.add('posts', 1)}", [finding.to_dict(), ending])
        if ending is not None:
            # Far enough ahead that a rank which is a few steps further on still looks before it gets there.
            at = (step + self._every // 2 + 1) // self._every * self._every + self._every
            self.end_step = int(self._store.compare_set("end", "", str(at)))

    def look_for_end(self) -> None:
        if self.end_step is None and self._store.check(["end"]):
            self.end_step = int(self._store.get("end"))

    def findings(self) -> list[Finding]:
        """Everyone's, merged. Only one rank at a time needs them, which keeps the traffic linear in ranks."""
        for number in range(self._read + 1, self._store.add("posts", 0) + 1):
            post = self.shared(f"post/{number}")
            if not isinstance(post, list):  # numbered, but not written yet
                break
            finding = Finding.from_dict(post[0])
            self._posts[finding.rank, finding.fingerprint] = finding
            self._ending = "raise" if "raise" in (post[1], self._ending) else post[1] or self._ending
            self._read = number
        return merge(self._posts[key] for key in sorted(self._posts))

    def meet(self, finished: bool, seconds: float = MEETING_SECONDS) -> Verdict:
        """Wait for the other guarded ranks, but never for long. The last to arrive speaks for all."""
        if finished:
            self._store.add("finished", 1)
        if self._arrive():
            findings = [finding.to_dict() for finding in self.findings()]
            everyone = self._store.add("joined", 0) == dist.get_world_size() if dist.is_initialized() else False
            self.share("verdict", [findings, self._ending, everyone and not self._store.add("finished", 0)])
        _wait(lambda: self._store.check(["verdict"]), seconds)
        verdict = self.shared("verdict")
        if not isinstance(verdict, list):
            self._store.add("finished", 1)  # a latecomer must not count on this rank
            merged = self.findings()
            self.leave()
            return Verdict(merged, self._ending, False)
        self._store.add("told", 1)
        if self.rank == 0:  # the store may live in this process
            _wait(lambda: self._store.add("told", 0) >= self._store.add("joined", 0), _FAREWELL_SECONDS)
        return Verdict([Finding.from_dict(each) for each in verdict[0]], verdict[1], verdict[2])

    def leave(self) -> None:
        """Go without waiting, so that nobody waits for this rank either."""
        if self.rank == 0:
            self._store.add("speaker", -1)
        self._store.add("told", 1)
        if not self._arrived:
            self._store.add("finished", 1)
            if self._arrive():
                self.share("verdict", [[finding.to_dict() for finding in self.findings()], self._ending, False])

    def _arrive(self) -> bool:
        self._arrived = True
        return self._store.add("arrived", 1) >= self._store.add("joined", 0)


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not done() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
