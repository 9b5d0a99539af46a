"""Stages 1 and 2: takes samples, keeps their history, and checks them against thresholds and for trends."""

from __future__ import annotations

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from leakguard.alerts import Fuse
from leakguard.config import Config
from leakguard.detect.series import Series
from leakguard.detect.thresholds import Crossing, Thresholds
from leakguard.detect.trend import FLOORS, find_trends
from leakguard.diagnose.situation import Situation
from leakguard.probes.clock import Clock
from leakguard.probes.parts import StepParts
from leakguard.probes.sampler import Sampler
from leakguard.sample import MIB, SIGNALS, Room, Sample

MAIN = "main"
_KEPT = {*FLOORS, *SIGNALS, "heap_free", "host_virtual", "host_used", "worker_anon"}
_SURGE = 64 * MIB


class Monitor:
    def __init__(self, config: Config, clock: Clock) -> None:
        self.sampler = Sampler(clock, config.thresholds)
        self.latest: Sample = {}
        self.parts: StepParts | None = None
        self.surged = False
        """Memory has risen so far since the last look that the next should not wait."""
        self._clock, self._warmup = clock, config.warmup_steps
        self._thresholds = Thresholds(config.thresholds, self.sampler.capacity) if config.thresholds else None
        self._histories: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
        self._own: Sample = {}
        self._side_batches: dict[str, int] = defaultdict(int)
        self._batches = 0
        self._level_at_look = float("inf")
        self._backward = Fuse("the node count")

    def before_backward(self) -> None:
        if self.parts is not None:
            self._backward(self.parts.end, "forward")

    def after_backward(self, roots: Sequence[Any], released: bool) -> None:
        self._clock.backward_passes += 1
        self._clock.retaining_passes += not released
        if self.parts is not None:
            self._backward(self.parts.end, "backward")
        self._backward(self.sampler.nodes.after_backward, roots, released)

    def sample(self, phase: str, to_draw: bool) -> tuple[Sample, Sequence[Crossing]]:
        """At the end of every batch. Most batches read nothing."""
        self._batches += 1
        if phase != MAIN:
            self._side_batches[phase] += 1
        step = self._clock.step if phase == MAIN else self._side_batches[phase]
        warm = self._clock.step >= self._warmup
        first = phase == MAIN and step == max(1, self._warmup)  # growth counts from here
        if self._batches < self.sampler.due and not (to_draw or first or self.parts):
            return {}, ()
        parts, self.parts = (self.parts.finish() if self.parts else {}), None
        sample = self.sampler.read(self._batches, to_draw or first)
        if self._backward.blown:
            sample.pop("autograd_nodes", None)
        if phase == MAIN:
            if sample.get("worker_identity", self.latest.get("worker_identity")) != self.latest.get("worker_identity"):
                for name in ("worker_memory", "worker_anon"):  # new workers start afresh
                    self._histories[MAIN].pop(name, None)
            self.latest.update(sample)
            self.latest.update(parts)
        if not warm:
            return sample, ()
        history = self._histories[phase]
        for name, value in sample.items():
            if name in _KEPT:
                history[name].add(step, value - self._own.get(name, 0))
        self.surged = self._level() > self._level_at_look + _SURGE
        return sample, list(self._thresholds.check(phase, sample, history)) if self._thresholds else ()

    def situation(self, closing: bool = False, in_any_case: bool = False) -> Situation:
        """The limits are read only if something grows, or `in_any_case`."""
        history = dict(self._histories[MAIN])
        trends = find_trends(history)
        self._level_at_look, self.surged = self._level(), False
        room = self.sampler.room(self.latest.get("open_files")) if trends or in_any_case else Room()
        return Situation(self._clock, trends, history, room, closing)

    @contextlib.contextmanager
    def own_memory(self) -> Iterator[None]:
        """Keep what the guard allocates in this block out of the history: it must not find itself."""
        before = self._footprint()
        try:
            yield
        finally:
            for name, value in self._footprint().items():
                self._own[name] = self._own.get(name, 0) + value - before[name]

    def _footprint(self) -> Sample:
        return {**self.sampler.rss.read(), **self.sampler.heap.read(), "python_blocks": sys.getallocatedblocks()}

    def _level(self) -> float:
        return self.latest.get("host_anon", 0) + self.latest.get("device_allocated", 0)
