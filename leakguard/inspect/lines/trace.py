"""One trace of a few steps: what to watch for some holders, and what that tells of them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leakguard import alerts
from leakguard.inspect.heap.roots import Roots, follow
from leakguard.inspect.lines.blocks import BlockLog
from leakguard.inspect.lines.log import Change, LineLog, Watch
from leakguard.model.finding import Finding, Site
from leakguard.model.holder import AUTOCAST, Holder, Shape
from leakguard.model.path import TRACEBACK, Path
from leakguard.probes.graph import NodeRef
from leakguard.probes.readers import Readers

_LEAST_STEPS, _MOST_STEPS = 4, 24
_MOST_SECONDS = 3.0
_MOST_WATCHED = 8


class Trace:
    """`signal` is one that grows with no holder, if there is such growth."""

    def __init__(self, holders: Sequence[Holder], roots: Roots, readers: Readers, signal: str) -> None:
        self.survivor: NodeRef | None = None  # This is the newest node that has outlived its step.
        self._nodes, self._signal = readers.nodes, signal
        self._watches: dict[tuple[Path, str], Watch] = {}
        for holder in holders[:_MOST_WATCHED]:
            self._watch(holder, roots)
        self._log = LineLog(list(self._watches.values()), readers.level_of(signal))
        self.maker_of = self._log.maker_of
        self._blocks = BlockLog() if signal == "device_allocated" else None
        self._steps, self._started = 0, time.perf_counter()
        self._running = self._log.tracer.start()
        self._nodes.refs = []

    def _watch(self, holder: Holder, roots: Roots) -> None:
        path = holder.path.before_links()
        # A traceback grows where the exception is caught, which is not where the mistake is.
        if holder.unreached or path.labels[-1:] in ((), (TRACEBACK,)) or (root := roots.find(path)) is None:
            return
        levels = follow(root.objects, path.labels[:-1])
        change = Change.LONGER if holder.shape is Shape.MORE and path == holder.path else Change.WRITTEN
        self._watches[holder.path, "stored_at"] = Watch(levels[-1], path.labels[-1:], change)
        if holder.hints and holder.hints.stale_parameters:
            # The state grows in `step()`, but the mistake is where the parameters are swapped.
            parameters = ".param_groups", "[]", "['params']", "[]"
            self._watches[holder.path, "created_at"] = Watch(levels[-2], parameters, Change.REPLACED)

    def step(self) -> bool:
        """Whether it has seen enough."""
        self._steps += 1
        if self._blocks is not None:
            self._blocks.step()
        waiting = self._running and not all(watch.hits for watch in self._watches.values())
        out_of_time = time.perf_counter() - self._started > _MOST_SECONDS
        return self._steps >= (_MOST_STEPS if waiting and not out_of_time else _LEAST_STEPS)

    def stop(self) -> None:
        try:
            self._log.stop()
        finally:
            if self._blocks is not None:
                self._blocks.stop()
        refs, self._nodes.refs = self._nodes.refs or [], None
        settled = refs[: len(refs) // 2]  # The latest step's graph may still be in a variable.
        self.survivor = max((each for each in settled if each.alive()), key=lambda each: each.number, default=None)
        if self._log.tracer.error is not None:
            alerts.turned_off("line tracing", self._log.tracer.error)

    def learnt_of(self, holder: Holder) -> dict[str, Any]:
        """The holder's fields that the trace has a better value for."""
        fields: dict[str, Any] = {name: w.site() for (path, name), w in self._watches.items() if path == holder.path}
        # A line that never ran is not the one, unless the mistake is that it runs only once.
        if holder.hints and holder.cycle != AUTOCAST:
            sites = sorted(holder.hints.sites, key=lambda each: (each.file, each.line) not in self._log.tracer.executed)
            fields["hints"] = replace(holder.hints, sites=tuple(sites))
        if holder.unreached and holder.graph is None and self.survivor is not None:
            fields["created_at"] = self.maker_of(self.survivor.number)
        return {name: value for name, value in fields.items() if value}

    def allocator(self, finding: Finding) -> Site | None:
        """The line behind growth with no holder."""
        if self._signal == "autograd_nodes":
            return self.maker_of(self.survivor.number) if self.survivor else None
        rate = finding.handles_per_step or finding.bytes_per_step or 0
        guessed = self._log.allocator(rate, self._steps)
        return (self._blocks and self._blocks.allocator(rate)) or guessed
