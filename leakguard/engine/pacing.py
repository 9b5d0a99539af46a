"""When each probe is read: as often as a fixed share of the step time pays for, and more often in a young run."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from leakguard.model.sample import KIB, Sample
from leakguard.probes.clock import Clock

CHEAP_SECONDS = 300e-6
LEAST_GAP = 64
"""Waking up costs more than the cheapest reads do, so an old run does it no more often, unless its steps are slow."""
_LEAST_GAP_SECONDS = 1.0
_LONGEST_GAP = 2000
_DEAR_SECONDS, _DEAR_GAP = 3 * CHEAP_SECONDS, 16  # a read that takes so long has at least that gap
_SHARE = 0.0002  # of the step time, for each probe
_FOR_THRESHOLDS = 30  # how many times that share a probe gets if the user has set a threshold on it
_ON_SUSPICION = 15  # the same for the heap, while something grows

_T = TypeVar("_T")


class Probe(Protocol):
    def read(self) -> Sample: ...

    def close(self) -> None: ...


class Paced:
    """A probe and its pace. `signals` are those that it gives; a threshold on one of them buys more reads."""

    share = _SHARE
    eagerness = 3
    """While memory moves, a dear read is made for drawing this many times as often as its share pays for."""

    def __init__(self, name: str, probe: Probe, *signals: str) -> None:
        self.name, self.probe, self.signals = name, probe, signals
        self.cost = 0.0
        self._costs = deque([0.0], maxlen=2)  # one slow read is a hiccup
        self.due = 0
        self.drawable = 0
        """The batch from which drawing it is worth a read before it is due."""
        self.names: Collection[str] = ()
        """Those in its last reading."""
        self.read_at: int | None = None
        self._has_threshold = False

    @property
    def wakes(self) -> bool:
        """Whether it is worth a wake-up of its own. If not, it waits for another's."""
        return self.read_at is None or bool(self.names and self.signals)

    def obey(self, with_thresholds: Collection[str]) -> None:
        self._has_threshold = any(signal in with_thresholds for signal in self.signals)
        if self._has_threshold:  # a busy moment must not put off its check
            self._costs = deque(self._costs, maxlen=8)

    def timed(self, read: Callable[[], _T]) -> _T:
        started = time.perf_counter()
        result = read()
        self._costs.append(time.perf_counter() - started)
        self.cost = min(self._costs)
        return result

    def read(self, batch: int) -> Sample:
        found = self.timed(self.probe.read)
        self.read_at, self.names = batch, found.keys()
        return found

    def plan(self, clock: Clock, ageing: float) -> None:
        """Set the next reads, counting from the last, as if the run were `ageing` times as old."""
        if (batch := self.read_at) is None:
            return
        affordable = clock.steps_to_pay(self.cost, self._share())
        calm = ageing > 1 and not self._has_threshold
        self.drawable = batch + self._gap_for_drawing(batch, affordable if calm else affordable / self.eagerness)
        is_dear = self.cost >= _DEAR_SECONDS
        age = batch * ageing if calm or (ageing < 1 and not is_dear) else batch
        gap = min(affordable, self._early_gap(age))
        if calm and not is_dear:  # a leak that only this probe sees may yet begin
            gap = min(gap, max(LEAST_GAP / 2, self._early_gap(batch)))
        if not self._has_threshold:
            gap = max(gap, min(age / 12, LEAST_GAP, _LEAST_GAP_SECONDS / max(clock.step_seconds, 1e-6)))
        elif gap < 1:
            self.due = batch + 1
            return
        # Powers of two fall on the same batches, so that most batches read nothing.
        stride = 1 << max(2, int(min(gap if self.names else 16, _LONGEST_GAP) * 1.4).bit_length() - 1)
        near = stride * 7 // 8 if calm else stride // 2  # a read for drawing stands in for one that was this near
        self.due = ((batch + near) // stride + 1) * stride

    def _share(self) -> float:
        return self.share * _FOR_THRESHOLDS if self._has_threshold else self.share

    def _early_gap(self, age: float) -> float:
        """A short run needs samples too: the gap is at most a share of its length, the larger the dearer the read."""
        dearness = self.cost / CHEAP_SECONDS
        gap = age * max(1, dearness) / 12 if self.signals else age * max(1, 2 * dearness) / 8
        return gap if self.cost < _DEAR_SECONDS else max(gap, _DEAR_GAP)

    def _gap_for_drawing(self, batch: int, affordable: float) -> int:
        if self.cost >= CHEAP_SECONDS:
            return int(affordable)
        return 0 if self.names else 8


class PacedFiles(Paced):
    """The count seldom changes, so it is not read for every step that is drawn."""

    def _gap_for_drawing(self, batch: int, affordable: float) -> int:
        return super()._gap_for_drawing(batch, affordable) or 8


class PacedLimits(Paced):
    """They hardly ever change, in a young run either."""

    share = _SHARE / 10

    def _early_gap(self, age: float) -> float:
        return math.inf


class PacedHeap(Paced):
    """While anything grows, the heap is read more often: it tells a leak from fragmentation."""

    growing = False

    def suspect(self, growing: bool) -> None:
        if growing and not (self.growing or self._has_threshold):
            self.due = 0
        self.growing = growing

    def _share(self) -> float:
        return max(super()._share(), _ON_SUSPICION * _SHARE * self.growing)

    def _gap_for_drawing(self, batch: int, affordable: float) -> int:
        in_detail = self.growing or batch < 64  # a stale point bends a short or growing curve
        if self.cost >= CHEAP_SECONDS * (4 if in_detail else 1):
            return int(affordable)
        return 0 if in_detail else 8


class PacedWorkers(Paced):
    """Workers are dear to read and nothing else shows them, so they are read early, and often while they grow."""

    share, eagerness = 3 * _SHARE, 1

    def __init__(self, name: str, probe: Probe, *signals: str) -> None:
        super().__init__(name, probe, *signals)
        self.due, self.drawable = 2 * _DEAR_GAP, _DEAR_GAP  # so first when the warm-up ends
        # The batches of the first read, the latest rise and the latest read, and the memory then.
        self._seen: tuple[int, int, int, float] | None = None
        self._gap = 0.0

    def read(self, batch: int) -> Sample:
        found = super().read(batch)
        self.cost = max(self._costs[-2], self._costs[-1])  # only some reads walk the page tables
        if (memory := found.get("worker_memory")) is not None:
            first, rose, last, before = self._seen or (batch, batch, batch, memory)
            rising = memory - before > 48 * KIB * (batch - last)
            self._seen = first, batch if rising else rose, batch, memory
            self._gap = max(_DEAR_GAP, (batch - first) / 4) if rising else 3 * max(_DEAR_GAP, batch - rose)
        return found

    def plan(self, clock: Clock, ageing: float) -> None:
        super().plan(clock, 1 if self.names else ageing)  # this process's memory says nothing about theirs

    def _early_gap(self, age: float) -> float:
        return self._gap if "worker_memory" in self.names else super()._early_gap(age)
