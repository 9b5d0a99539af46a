"""Chooses the mitigations for a finding, repeats them as the leak needs, and measures what they achieve."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from leakguard.diagnose import cycles
from leakguard.diagnose.quiet import hands_off
from leakguard.diagnose.roots import Roots
from leakguard.diagnose.situation import Lead, Situation
from leakguard.finding import Mitigation
from leakguard.mitigate import frames, graphs, targets
from leakguard.probes import device, heap
from leakguard.probes.sampler import Sampler
from leakguard.sample import BYTES_PER_BLOCK

PROBATION_STEPS = 48
_SHARE = 0.015  # of the step time, for the quick passes and again for the thorough ones
_LONGEST_GAP = 16
_GENERAL = ("gc", "empty_cache", "malloc_trim")
_ON_OBJECTS: dict[str, Callable[[Sequence[Any]], bool]] = {
    "detach_spent": graphs.detach_spent,
    "detach_stale": graphs.detach_stale,
    "clear_ctx": graphs.clear_ctx,
    "clear_frames": frames.clear_frames,
}


def choose(lead: Lead, allowed: Collection[str]) -> list[str]:
    """The mitigations that can do something for this cause, in the order to run them."""
    cause, target = lead.finding.cause, lead.target
    names: tuple[str, ...] = ()
    if cause == "exception-frames":
        names = ("clear_frames",)
    elif target and target.cycle in (cycles.CTX, cycles.SAVED_DATA, cycles.HOOK, cycles.GRAD_CYCLE):
        names = ("detach_spent", "detach_stale", "clear_ctx")
    elif target and cause in ("graph-chain", "graph-retained", "ctx-state"):
        names = ("detach_spent", "detach_stale", "clear_ctx") if target.spent else ("detach_stale",)
    elif cause == "reference-cycle":
        names = ("gc",)
    elif cause == "fragmentation":
        names = ("empty_cache",) if "device" in lead.families else ("malloc_trim",)
    elif lead.finding.threshold is not None:
        names = _GENERAL
    return [name for name in names if name in allowed]


class Treatment:
    def __init__(self, lead: Lead, allowed: Collection[str], roots: Roots, sampler: Sampler, step: int) -> None:
        self.lead = lead
        self.due = step
        self._names = choose(lead, allowed)
        self._roots, self._sampler = roots, sampler
        self._applied: dict[str, None] = {}
        self._freed = self._backlog = 0.0
        self._began = self._thorough_due = step
        self._cured: bool | None = None

    @property
    def outcome(self) -> Mitigation:
        return Mitigation(tuple(self._applied), int(self._freed), self._cured)

    @property
    def is_over(self) -> bool:
        """It has failed, and does not even slow the growth."""
        return self._cured is False and self._freed <= self._backlog

    def run(self, step: int, step_seconds: float, steps_to_oom: int | None) -> None:
        thorough = step >= self._thorough_due
        started = time.thread_time()
        self._freed += self._on_objects(None if thorough else 64 + 16 * _LONGEST_GAP) + self._on_allocators(thorough)
        gap = (time.thread_time() - started) / (_SHARE * max(step_seconds, 1e-4))
        gap = max(1, min(gap, (steps_to_oom or 10**9) / 8))
        if thorough:
            self._thorough_due = step + max(2 * _LONGEST_GAP, int(gap))
        self.due = step + (1 if thorough else min(int(gap), _LONGEST_GAP))
        if step == self._began:
            self._backlog = self._freed
            self._cured = None if self._applied else False

    def review(self, now: Situation) -> None:
        """Cured means that the signal is flat, or that about as much comes back as leaks."""
        steps = now.clock.step - self._began
        if steps < (PROBATION_STEPS // 3 if now.closing else PROBATION_STEPS) or self._cured is False:
            return
        finding, since = self.lead.finding, self._began + max(1, steps // 4)
        expected = finding.bytes_per_step or finding.handles_per_step or finding.nodes_per_step or 0
        if not finding.growth:
            rate = now.rate(finding.signal, since)
        elif finding.cause == "fragmentation" or finding.signal in ("worker_memory", "device_driver"):
            rate = now.rate(self.lead.signal or finding.signal, since)
        else:
            rate = now.rate("host_heap", since) + BYTES_PER_BLOCK * now.rate("python_blocks", since)
            rate += now.rate("device_allocated", since)
        keeps_up = self.lead.target is not None and (self._freed - self._backlog) / steps >= 0.7 * expected > 0
        if keeps_up or (self._freed > 0 and rate <= 0.25 * expected):
            self._cured = True
        elif rate > 0.25 * expected or finding.threshold is not None:
            self._cured = False

    def _on_objects(self, newest: int | None) -> float:
        names = [name for name in self._names if name in _ON_OBJECTS]
        if not names or self.lead.target is None:
            return 0
        before = self._sampler.in_use().bytes
        with hands_off():
            things = targets.find(self.lead.target, self._roots, newest)
            done = [name for name in names if _ON_OBJECTS[name](things)]
            del things
        self._applied.update(dict.fromkeys(done))
        return max(0, before - self._sampler.in_use().bytes) if done else 0

    def _on_allocators(self, thorough: bool) -> float:
        sampler, freed = self._sampler, 0.0
        remedies: dict[str, tuple[Callable[[], object], Callable[[], float]]] = {
            "gc": (lambda: gc.collect(2 if thorough else 1), lambda: sampler.in_use().bytes),
            "empty_cache": (device.empty_cache, lambda: sampler.device.read().get("device_reserved", 0)),
            "malloc_trim": (heap.trim, lambda: sampler.rss.read()["host_anon"]),
        }
        for name in (name for name in self._names if name in remedies and (thorough or name == "gc")):
            remedy, level = remedies[name]
            before = level()
            remedy()
            freed += max(0, before - level())
            self._applied[name] = None
        return freed
