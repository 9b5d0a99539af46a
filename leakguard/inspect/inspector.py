"""Does the searches that the judge asks for, in short pauses, and keeps what they find as plain data."""

import gc
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from leakguard.inspect.growth import GrowthTracker, Key
from leakguard.inspect.heap import unreachable
from leakguard.inspect.heap.census import Census
from leakguard.inspect.heap.libraries import Libraries
from leakguard.inspect.heap.roots import Named, Roots
from leakguard.inspect.lines.trace import Trace
from leakguard.inspect.source import cycles, hints, loaders, statements
from leakguard.model.evidence import Collection, Searches, Snapshot
from leakguard.model.holder import Holder, Shape, bytes_in
from leakguard.model.path import TRACEBACK, Path
from leakguard.model.sample import HOST
from leakguard.model.verdict import Candidate, Need
from leakguard.probes.clock import Clock
from leakguard.probes.readers import Readers

Job = Generator[bool | None, None, None]
"""A search yields between its pauses, and holds none of the user's objects then. It yields true if steps must pass."""

_MOST_KEPT = 32  # This bounds the snapshots, scans and collections that are remembered, and the adopted containers.
_MOST_DESCRIBED = 16


class Inspector:
    def __init__(self, named: Named, clock: Clock, readers: Readers) -> None:
        self.roots, self.tracker = Roots(named), GrowthTracker(clock)
        self._found, self._libraries = Searches(), Libraries()
        self._clock, self._readers = clock, readers

    def searches(self) -> Searches:
        return replace(self._found, holders=self.tracker.current())

    def rest(self) -> None:
        """End the investigation, and give back its memory."""
        self.tracker.rest()
        self._found, self._libraries = Searches(self._clock.step, loaders=self._found.loaders), Libraries()

    def snapshot(self, wide: bool, signals: tuple[str, ...]) -> Job:
        census, found = Census(), self._found
        yield from census.walk(self.roots.collect)
        totals = [bytes_in(branch.total) for branch in census.branches.values() if branch.parent is None]
        on_host = sum(total.get(HOST, 0) for total in totals)
        on_device = sum(sum(total.values()) for total in totals) - on_host
        self._note(largest=tuple((str(path), sizes) for path, sizes in census.largest()))
        complete = census.finished and not unreachable.heap_is_too_large()
        if wide := wide and complete:
            yield from census.pause(self.roots.collect)
        # These come after the user's variables, which give better names, and only once those have fallen short.
        if wide or any(each.wide for each in found.snapshots):
            census.count(root for root in self.roots.in_libraries() if root.path not in census.roots)
        for roots in unreachable.unreached(census.seen, self.roots.adopt_generator) if wide else ():
            census.count(roots)
        if "worker_memory" in signals and found.loaders is None:
            self._note(loaders=loaders.inspect([each() for each in census.loaders]))
        self.tracker.update(census, wide)
        self._describe(census)
        collected_at = found.collections[-1].step if found.collections else -1
        snapshot = Snapshot(self._clock.step, on_host, on_device, wide, complete, signals, collected_at)
        self._note(snapshots=_thinned(*found.snapshots, snapshot))

    def scan_libraries(self) -> Job:
        """Make roots of the containers inside libraries that have grown since the first scan."""
        paths = yield from self._libraries.growing(self.roots.collect)
        new = [path for path in paths if path not in self.roots.adopted][: _MOST_KEPT - len(self.roots.adopted)]
        self.roots.adopted += new
        adopted_at = self._clock.step if new else self._found.adopted_at
        self._note(scans=_thinned(*self._found.scans, self._clock.step), adopted_at=adopted_at)

    def trace(self, keys: tuple[Key, ...], need: Need | None = None) -> Job:
        """Watch those holders, or the signal of the need, for a few steps. The run's end cuts that short."""
        holders = [self.tracker.holders[key] for key in keys]
        trace = Trace(holders, self.roots, self._readers, need.signal if need else "")
        try:
            yield True
            while not (trace.step() or self._clock.closing):
                yield True
        finally:
            trace.stop()
        for holder in holders:
            self.tracker.change(holder.key, traces=holder.traces + 1, **trace.learnt_of(holder))
        if need and need.candidate:
            sites = self._found.sites | {need.signal: trace.allocator(need.candidate.finding)}
            self._note(sites=sites, surviving_node=trace.survivor and trace.survivor.name)
        if with_graphs := [
            holder for holder in holders if holder.graph and not (holder.hints and holder.hints.stale_parameters)
        ]:
            # The newest nodes were made during the trace, so their lines are known.
            yield from self.snapshot(any(holder.unreached for holder in with_graphs), ())
            for holder in filter(None, (self.tracker.holders.get(each.key) for each in with_graphs)):
                if holder.graph and (site := trace.maker_of(holder.graph.head, holder.stored_at)):
                    self.tracker.change(holder.key, created_at=site)

    def collect(self, doubted: Candidate) -> None:
        """Run the garbage collector, and note what it frees. The young generations go first, to tell them apart."""
        levels = [self._readers.in_use()]
        for generation in (1, 2):
            if not unreachable.heap_is_too_large():
                gc.collect(generation)
            levels.append(self._readers.in_use())
        before, middle, after = levels
        freed = before.bytes - after.bytes, middle.bytes - after.bytes, before.device - after.device
        counts = before.nodes - after.nodes, after.nodes, before.files - after.files
        self._note(
            collections=_thinned(*self._found.collections, Collection(self._clock.step, doubted, *freed, *counts))
        )

    def _note(self, **fields: Any) -> None:
        self._found = replace(self._found, **fields)

    def _describe(self, census: Census) -> None:
        """Hints are taken once for each holder, while its objects are at hand."""
        holders = self.tracker.holders.values()
        waiting = [each for each in holders if each.established and not each.hints and each.path in census.branches]
        for holder in sorted(waiting, key=lambda each: -each.bytes_per_step)[:_MOST_DESCRIBED]:
            found = cycles.describe(holder.path, census) if holder.unreached else hints.describe(holder, census)
            self.tracker.change(holder.key, hints=replace(found, targets=_targets(holder, census)))
        statements.forget()


def _targets(holder: Holder, census: Census) -> tuple[Path, ...]:
    if holder.shape is Shape.CHAIN:
        return (holder.path,)
    below = census.below(holder.path)
    errors = [each.parent.path for each in below if each.parent and each.path.labels[-1] == TRACEBACK]
    return tuple(errors or [branch.path for branch in below if branch.heads])[:_MOST_DESCRIBED]


def _thinned(*entries: Any) -> tuple[Any, ...]:
    """The first and the latest entries stay, and every other one between them."""
    kept = list(entries)
    if len(kept) > _MOST_KEPT:
        del kept[1 : -_MOST_KEPT // 4 : 2]
    return tuple(kept)
