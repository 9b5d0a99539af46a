"""Stages 1 and 2: takes samples, keeps their history, and checks them against thresholds and for trends."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from leakguard.alerts import log
from leakguard.config import Config
from leakguard.engine.pacing import Probe
from leakguard.engine.sampler import Sampler
from leakguard.engine.sampling_rate import Tempo
from leakguard.fuse import Fuse
from leakguard.judge.jumps import Stairs
from leakguard.judge.thresholds import Crossing, Thresholds
from leakguard.judge.trend import FLOORS, find_trends
from leakguard.model.evidence import Situation
from leakguard.model.sample import MIB, SIGNALS, Room, Sample
from leakguard.model.series import Series
from leakguard.probes.clock import NEVER, Clock
from leakguard.probes.parts import StepParts

MAIN = "main"
_KEPT = {*FLOORS, *SIGNALS, "heap_free", "host_virtual", "worker_anon"}
_SURGE = 64 * MIB
_PARTS_SHARE = 0.0001  # of the step time
_DEAR_SECONDS = 0.002
_MOVED = MIB / 4
_FRESH_SECONDS, _FRESH_SHARE = 0.5, 0.005  # for reads that are only drawn: at first, and then of the run's time


class Monitor:
    def __init__(self, config: Config, clock: Clock) -> None:
        self.sampler = Sampler(clock, config.thresholds)
        self.latest: Sample = {}
        self.parts: StepParts | None = None
        self.attentive = True
        self.surged = False
        """Memory has risen so far since the last look that the next should not wait."""
        self.parts_due = 0
        """The step from which measuring the parts of the next is affordable."""
        self._clock, self._warmup = clock, config.warmup_steps
        self._tempo, self._stairs = Tempo(), Stairs()
        self._thresholds = Thresholds(config.thresholds, self.sampler.capacity) if config.thresholds else None
        self._histories: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
        self._own: Sample = {}
        self._side_batches: dict[str, int] = defaultdict(int)
        self._side_total = 0
        self._level_at_look = self._anon_at_heap = math.inf
        self._heap_rose, self._fresh_seconds, self._began = False, 0.0, clock.now
        self._backward = Fuse("the node count")

    def plan(self) -> int:
        """Decide whether the next step's backward passes matter. Returns the next step with something to do."""
        if (audit := self._backward(self.sampler.nodes.plan)) is None:
            audit = NEVER
        self.attentive = self.parts is not None or audit <= self._clock.step
        if self.attentive or self.surged:
            return 0
        return min(audit, self._warmup if self._clock.step < self._warmup else self.sampler.due - self._side_total)

    def measure_parts(self, in_any_case: bool = False) -> None:
        """Measure the parts of the next step, if that is affordable by now."""
        if in_any_case or self._clock.step >= self.parts_due:
            self.parts = StepParts(self.sampler.level_reader(_DEAR_SECONDS if in_any_case else _DEAR_SECONDS / 2))

    def before_backward(self) -> None:
        if self.parts is not None:
            self.parts.end("forward")

    def after_backward(self, roots: Sequence[Any], released: bool) -> None:
        if self.parts is not None:
            self.parts.end("backward")
        self._backward(self.sampler.nodes.after_backward, roots, released)

    def sample(self, phase: str, to_draw: bool) -> tuple[Sample, Sequence[Crossing]]:
        """At the end of a batch, when `plan` says. A side phase gets only what it asks `to_draw`."""
        if phase != MAIN:
            self._side_batches[phase] += 1
            self._side_total += 1
        batches = self._clock.step + self._side_total
        step = self._clock.step if phase == MAIN else self._side_batches[phase]
        warm = self._clock.step >= self._warmup
        first = phase == MAIN and step == max(1, self._warmup)  # growth counts from here
        if (batches < self.sampler.due or not warm) and not (to_draw or first or self.parts):
            return {}, ()
        parts = self._finish_parts()
        sample = self.sampler.read(batches, to_draw or first)
        while self.sampler.gone:  # or its last value would be drawn for ever
            self.latest.pop(self.sampler.gone.pop(), None)
        if self._backward.blown:
            sample.pop("autograd_nodes", None)
            self.latest.pop("autograd_nodes", None)
        if to_draw:
            self._freshen(sample, with_heap=phase != MAIN or self._is_heap_worth_reading(sample))
        if phase == MAIN:
            self._remember(sample | parts)
        shown = sample if phase == MAIN or to_draw else {}
        if not warm:
            return shown, ()
        history = self._histories[phase]
        for name, value in sample.items():
            if name in _KEPT:
                history[name].add(step, users := value - self._own.get(name, 0))
                if phase == MAIN:
                    self._tempo.note(step, name, users)
                    self.surged |= self._stairs.note(step, name, users)
        self.sampler.set_ageing(self._tempo.ageing(self._clock.step), batches)
        self.surged |= self._level() > self._level_at_look + _SURGE
        return shown, list(self._thresholds.check(phase, sample, history)) if self._thresholds else ()

    def situation(self, closing: bool = False, in_any_case: bool = False) -> Situation:
        """The limits are read only if something grows, or `in_any_case`."""
        history = dict(self._histories[MAIN])
        trends = find_trends(history)
        self._level_at_look, self.surged = self._level(), False
        room = self._room() if trends or in_any_case or self._stairs.latest >= 0 else Room()
        return Situation(self._clock, trends, history, room, closing, self._stairs.latest)

    @contextlib.contextmanager
    def own_memory(self) -> Iterator[None]:
        """Keep what the guard allocates in this block out of the history: it must not find itself."""
        before = self._footprint()
        try:
            yield
        finally:
            for name, value in self._footprint().items():
                self._own[name] = self._own.get(name, 0) + value - before.get(name, value)

    def _finish_parts(self) -> Sample:
        parts, self.parts = self.parts, None
        if parts is None:
            return {}
        added, step = parts.finish(), self._clock.step
        affordable = self._clock.steps_to_pay(parts.seconds, _PARTS_SHARE)
        # Sooner in a short run, and more so while memory rises.
        early = step * parts.seconds / _DEAR_SECONDS * (1 if self._heap_rose else 4)
        self.parts_due = step + int(min(affordable, early))
        return added

    def _remember(self, sample: Sample) -> None:
        latest = self.latest
        if sample.get("worker_identity", latest.get("worker_identity")) != latest.get("worker_identity"):
            for name in ("worker_memory", "worker_anon"):  # new workers start afresh
                self._histories[MAIN].pop(name, None)
        if "host_heap" in sample:
            self._heap_rose = sample["host_heap"] > latest.get("host_heap", math.inf) + _MOVED
            self._anon_at_heap = sample.get("host_anon", latest.get("host_anon", 0))
        latest.update(sample)

    def _freshen(self, sample: Sample, with_heap: bool) -> None:
        """The main curves get no stale point, even where a busy machine has made their probes seem dear.

        The heap can really be dear. It is read for validation, which has one point a curve, and while memory moves.
        """
        started = time.thread_time()
        probes: dict[str, Probe] = {"autograd_nodes": self.sampler.nodes, "host_rss": self.sampler.rss}
        for name, probe in (probes | {"host_heap": self.sampler.heap} if with_heap else probes).items():
            if name not in sample and name in self.latest:
                with contextlib.suppress(Exception):  # the probe's own read tells the user
                    sample |= probe.read()
        self._fresh_seconds += time.thread_time() - started

    def _is_heap_worth_reading(self, sample: Sample) -> bool:
        has_risen = sample.get("host_anon", 0) > self._anon_at_heap + _MOVED
        allowance = _FRESH_SECONDS + _FRESH_SHARE * (self._clock.now - self._began)
        return (has_risen or self._heap_rose) and self._fresh_seconds < allowance

    def _room(self) -> Room:
        try:
            return self.sampler.room(self.latest.get("open_files"))
        except Exception as error:  # the probe's own read tells the user, and a finding can do without a forecast
            log.debug("reading the limits failed", exc_info=error)
            return Room()

    def _footprint(self) -> Sample:
        footprint: Sample = {"python_blocks": sys.getallocatedblocks()}
        for probe in (self.sampler.rss, self.sampler.heap):
            with contextlib.suppress(Exception):  # the probe's own read tells the user
                footprint |= probe.read()
        return footprint

    def _level(self) -> float:
        return self.latest.get("host_anon", 0) + self.latest.get("device_allocated", 0)
