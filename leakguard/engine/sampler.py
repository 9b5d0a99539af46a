"""All the probes of one guard: reads those that are due, and drops one that fails."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from leakguard import alerts
from leakguard.engine.pacing import CHEAP_SECONDS, LEAST_GAP, Paced, PacedFiles, PacedHeap, PacedLimits, PacedWorkers
from leakguard.model.sample import BYTES_PER_BLOCK, SIGNALS, Room, Sample
from leakguard.probes import limits
from leakguard.probes.autograd import NodeCounter
from leakguard.probes.clock import Clock
from leakguard.probes.device import DeviceProbe
from leakguard.probes.heap import HeapProbe
from leakguard.probes.hooks import HooksProbe
from leakguard.probes.host import BlocksProbe, FilesProbe, RssProbe
from leakguard.probes.nvml import NvmlProbe
from leakguard.probes.workers import WorkersProbe

_OF_THE_ALLOCATOR = (*(signal for signal in SIGNALS if signal.startswith("device")), "host_pinned")


class InUse(NamedTuple):
    host: float
    device: float
    nodes: float
    files: float

    @property
    def bytes(self) -> float:
        return self.host + self.device


class Sampler:
    def __init__(self, clock: Clock, with_thresholds: Collection[str] = ()) -> None:
        self.rss, self.heap, self.device, self.nodes = RssProbe(), HeapProbe(), DeviceProbe(), NodeCounter(clock)
        self.nvml = NvmlProbe(self.device)
        self.due = 0
        """The batch at which the next probe is to be read."""
        self.gone: set[str] = set()
        """Names that a probe has stopped giving. The reader clears it."""
        self._clock = clock
        self.ageing, self._has_grown = 1.0, False
        self._heap = PacedHeap("the heap probe", self.heap, "host_heap")
        self._probes = [
            Paced("the RSS probe", self.rss, "host_rss"),
            self._heap,
            Paced("the device probe", self.device, *_OF_THE_ALLOCATOR),
            Paced("the node count", self.nodes, "autograd_nodes"),
            PacedFiles("the open-file probe", FilesProbe(), "open_files"),
            Paced("the Python object probe", BlocksProbe()),
            Paced("the hook count", HooksProbe()),
            PacedLimits("the limits probe", limits.LimitsProbe()),
            Paced("NVML", self.nvml, "device_driver"),
            PacedWorkers("the worker probe", WorkersProbe(), "worker_memory"),
        ]
        for paced in self._probes:
            paced.obey(with_thresholds)
        if self.heap.blinded:
            alerts.caution(f"LeakGuard: {self.heap.blinded}, so host_heap shows anonymous RSS, which is noisier.")

    def read(self, batch: int, to_draw: bool = False) -> Sample:
        """The probes that are due and, `to_draw` them, all that are cheap."""
        sample: Sample = {}
        for paced in self._probes[:]:
            if paced.due <= batch or (to_draw and paced.signals and paced.drawable <= batch):
                names, last = paced.names, paced.read_at
                try:
                    sample.update(paced.read(batch))
                except Exception as error:
                    self._probes.remove(paced)
                    self.gone.update(names)
                    self._close(paced)
                    alerts.turned_off(paced.name, error)
                    continue
                if len(names) > len(paced.names):
                    self.gone |= {*names} - {*paced.names}
                if paced.due <= batch or last != batch - 1:  # one that is drawn every step keeps its plan
                    paced.plan(self._clock, self.ageing)
        self._find_due(batch)
        return sample

    def set_ageing(self, ageing: float, batch: int) -> None:
        """Pace the run as if it were that many times as old. One that has been suspected is never taken for older."""
        before, self.ageing = self.ageing, min(ageing, 1.0) if self._has_grown else ageing
        if self.ageing < before or self.ageing > max(1, before):  # a young run ages with every sample, and can wait
            for paced in self._probes:
                paced.plan(self._clock, self.ageing)
            self._find_due(batch)

    def suspect(self, growing: bool) -> None:
        self._has_grown |= growing
        self._heap.suspect(growing)
        if self._heap in self._probes:
            self.due = min(self.due, self._heap.due)

    def level_reader(self, most_seconds: float = CHEAP_SECONDS) -> Callable[[], tuple[float, float]]:
        """What gives host and device bytes in use. Anonymous RSS stands in for a heap that takes longer to read."""
        if self._heap.cost < most_seconds and self._heap in self._probes:
            return lambda: (self._heap.timed(self.heap.in_use), self.device.allocated() or 0)
        return lambda: (self.rss.read()["host_anon"], self.device.allocated() or 0)

    def in_use(self) -> InUse:
        """Read now, whatever it costs, to measure what something gave back."""
        host = self.heap.in_use() + self.heap.exact * BYTES_PER_BLOCK * sys.getallocatedblocks()
        nodes, files = self.nodes.read()["autograd_nodes"], FilesProbe().read()["open_files"]
        return InUse(host, self.device.allocated() or 0, nodes, files)

    def room(self, open_files: float | None = None) -> Room:
        files = None if open_files is None else limits.file_ceiling(open_files)
        return Room(limits.host_ceilings(), self.device.ceilings(), [files] if files else [])

    def capacity(self, signal: str) -> float | None:
        room, family = self.room(0), SIGNALS[signal].family
        if family == "device":
            return sum(ceiling.capacity for ceiling in room.devices) or None
        return min((ceiling.capacity for ceiling in (room.files if family == "files" else room.host)), default=None)

    def close(self) -> None:
        for paced in self._probes:
            self._close(paced)

    def _find_due(self, batch: int) -> None:
        self.due = min((paced.due for paced in self._probes if paced.wakes), default=batch + LEAST_GAP)

    def _close(self, paced: Paced) -> None:
        try:
            paced.probe.close()
        except Exception as error:
            alerts.log.debug("closing %s failed", paced.name, exc_info=error)
