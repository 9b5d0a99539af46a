"""One trace of a few steps: what to watch for the suspects, and what to tell them afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from leakguard import alerts
from leakguard.engine.sampler import Sampler
from leakguard.inspect.heap.edges import TRACEBACK
from leakguard.inspect.heap.roots import Roots, follow
from leakguard.inspect.lines.log import Change, LineLog, Watch
from leakguard.inspect.source.cycles import AUTOCAST
from leakguard.judge.no_holder import Clues
from leakguard.model.evidence import Lead
from leakguard.model.holder import Shape, Suspect
from leakguard.model.sample import BYTES_PER_BLOCK
from leakguard.probes.host import BlocksProbe, FilesProbe

_LEAST_STEPS, _MOST_STEPS = 4, 24
_MOST_SECONDS = 3.0
_MOST_WATCHED = 8


class Trace:
    def __init__(self, suspects: Sequence[Suspect], unheld: Lead | None, roots: Roots, sampler: Sampler) -> None:
        self._suspects, self._unheld, self._sampler = suspects, unheld, sampler
        self._stores: dict[Suspect, Watch] = {}
        self._makers: dict[Suspect, Watch] = {}
        for suspect in suspects:
            suspect.traces += 1
        for suspect in suspects[:_MOST_WATCHED]:
            self._watch(suspect, roots)
        signal = unheld.signal if unheld else ""
        self._log = LineLog([*self._stores.values(), *self._makers.values()], _level_of(signal, sampler))
        self._steps = 0
        self._started = time.perf_counter()
        self._running = self._log.tracer.start()
        sampler.nodes.witnesses = []

    def _watch(self, suspect: Suspect, roots: Roots) -> None:
        path = suspect.path.before_links()
        # A traceback grows where the exception is caught, which is not where the mistake is.
        root = None if suspect.unreached or path.labels[-1:] in ((), (TRACEBACK,)) else roots.find(path)
        if root is None:
            return
        levels = follow(root.objects, path.labels[:-1])
        change = Change.LONGER if suspect.shape is Shape.MORE and path == suspect.path else Change.WRITTEN
        self._stores[suspect] = Watch(levels[-1], path.labels[-1:], change)
        if suspect.profile is not None and suspect.profile.stale_parameters:
            # The state grows in `step()`, but the mistake is where the parameters are swapped.
            self._makers[suspect] = Watch(levels[-2], (".param_groups", "[]", "['params']", "[]"), Change.REPLACED)

    @property
    def wants_census(self) -> bool:
        """Whether there are nodes whose makers it can name."""
        return any(suspect.graph is not None for suspect in self._suspects)

    def step(self) -> bool:
        """Whether it has seen enough."""
        self._steps += 1
        waiting = self._running and not all(watch.hits for watch in (*self._stores.values(), *self._makers.values()))
        out_of_time = time.perf_counter() - self._started > _MOST_SECONDS
        return self._steps >= (_MOST_STEPS if waiting and not out_of_time else _LEAST_STEPS)

    def abandon(self) -> None:
        self._log.stop()
        self._sampler.nodes.witnesses = None

    def finish(self, clues: Clues) -> None:
        witnesses = self._sampler.nodes.witnesses or []
        self.abandon()
        if self._log.tracer.error is not None:
            alerts.turned_off("line tracing", self._log.tracer.error)
        for suspect, watch in self._stores.items():
            suspect.stored_at = watch.site() or suspect.stored_at
        for suspect, watch in self._makers.items():
            suspect.created_at = watch.site() or suspect.created_at
        for suspect in self._suspects:
            # A line that never ran is not the one, unless the mistake is that it runs only once.
            if suspect.profile is not None and suspect.profile.cycle != AUTOCAST:
                ran = self._log.tracer.executed
                sites = sorted(suspect.profile.sites, key=lambda each: (each.file, each.line) not in ran)
                suspect.profile = replace(suspect.profile, sites=tuple(sites))
        # The latest step's graph may still be in a variable.
        settled = witnesses[: len(witnesses) // 2]
        survivor = max((each for each in settled if each.alive()), key=lambda each: each.number, default=None)
        for suspect in self._suspects:
            if suspect.unreached and suspect.graph is None and survivor is not None:
                suspect.created_at = self._log.maker_of(survivor.number)
        if (lead := self._unheld) is not None and lead.signal == "autograd_nodes":
            clues.sites[lead.signal] = self._log.maker_of(survivor.number) if survivor else None
            clues.node_name = survivor.name if survivor else None
        elif lead is not None:
            rate = lead.finding.handles_per_step or lead.finding.bytes_per_step or 0
            clues.sites[lead.signal] = self._log.allocator(rate, self._steps)
        self._log.forget_levels()

    def name_makers(self) -> None:
        """After a census that followed the trace, so that the suspects' newest nodes were made during it."""
        for suspect in self._suspects:
            if suspect.graph is not None and suspect not in self._makers:
                suspect.created_at = self._log.maker_of(suspect.graph.head.number) or suspect.created_at


def _level_of(signal: str, sampler: Sampler) -> Callable[[], float] | None:
    files, blocks = FilesProbe(), BlocksProbe()
    levels: dict[str, Callable[[], float]] = {
        "host_heap": sampler.heap.in_use,
        "host_anon": lambda: sampler.rss.read().get("host_virtual", 0),
        "python_blocks": lambda: BYTES_PER_BLOCK * blocks.read().get("python_blocks", 0),
        "device_allocated": lambda: sampler.device.allocated() or 0,
        "device_driver": lambda: sampler.nvml.read().get("device_driver", 0),
        "open_files": lambda: files.read()["open_files"],
    }
    return levels.get(signal)
