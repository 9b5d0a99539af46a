"""Reads each probe as often as a fixed share of the step time pays for."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from leakguard import alerts
from leakguard.probes import limits
from leakguard.probes.autograd import NodeCounter
from leakguard.probes.clock import Clock
from leakguard.probes.device import DeviceProbe
from leakguard.probes.heap import HeapProbe
from leakguard.probes.hooks import HooksProbe
from leakguard.probes.host import BlocksProbe, FilesProbe, RssProbe
from leakguard.probes.nvml import NvmlProbe
from leakguard.probes.workers import WorkersProbe
from leakguard.sample import BYTES_PER_BLOCK, KIB, SIGNALS, Room, Sample

_SHARE = 0.0002  # of the step time, for each probe
_FOR_THRESHOLDS = 30  # how many times that share a probe gets if the user has set a threshold on it
_ON_SUSPICION = 15  # the same for the heap, while something grows
CHEAP_SECONDS = 300e-6
_LONGEST_GAP = 2000
_LEAST_GAP, _LEAST_GAP_SECONDS = 64, 1.0
_DEAR_GAP = 16  # the least, for a read that takes milliseconds


class Probe(Protocol):
    def read(self) -> Sample: ...

    def close(self) -> None: ...


class InUse(NamedTuple):
    host: float
    device: float
    nodes: float
    files: float

    @property
    def bytes(self) -> float:
        return self.host + self.device


@dataclass(eq=False)
class _Paced:
    name: str
    probe: Probe
    signals: tuple[str, ...]
    """The drawn signals that it gives."""
    share: float = _SHARE
    cost: float = 0.0
    due: int = 0
    drawable: int = 0
    """The batch from which drawing it is worth a read before it is due."""
    wakes: bool = True
    """Whether it is worth a wake-up of its own, which costs more than a cheap read. If not, it waits for another's."""
    last_cost: float = 0.0
    names: set[str] = field(default_factory=set)
    """Those in its last reading."""

    def timed_read(self) -> Sample:
        started = time.perf_counter()
        sample = self.probe.read()
        spent = time.perf_counter() - started
        self.cost, self.last_cost = min(spent, self.last_cost), spent  # one slow read is a hiccup
        return sample


def _early_gap(paced: _Paced, batch: int) -> float:
    """A short run needs samples too: the gap is at most a share of its length, the larger the dearer the read."""
    dearness = paced.cost / CHEAP_SECONDS
    gap = batch * max(1, dearness) / 12 if paced.signals else batch * max(1, 2 * dearness) / 8
    return gap if dearness < 3 else max(gap, _DEAR_GAP)


class Sampler:
    def __init__(self, clock: Clock, with_thresholds: Collection[str] = ()) -> None:
        self.rss, self.heap, self.device, self.nodes = RssProbe(), HeapProbe(), DeviceProbe(), NodeCounter(clock)
        self.nvml = NvmlProbe(self.device)
        self.due = 0
        """The batch at which the next probe is to be read."""
        self.gone: set[str] = set()
        """Names that a probe has stopped giving. The reader clears it."""
        self._clock, self._growing = clock, False
        # The batches of the first read, the latest rise and the latest read, and the memory then.
        self._workers_seen: tuple[int, int, int, float] | None = None
        self._heap = _Paced("the heap probe", self.heap, ("host_heap",))
        self._workers = _Paced("the worker probe", WorkersProbe(), ("worker_memory",), share=3 * _SHARE)
        self._workers.due, self._workers.drawable = 2 * _DEAR_GAP, _DEAR_GAP  # so first when the warm-up ends
        self._workers.last_cost = math.inf  # a slow first read is no hiccup
        self._limits = _Paced("the limits probe", limits.LimitsProbe(), (), share=_SHARE / 10)
        self._files = _Paced("the open-file probe", FilesProbe(), ("open_files",))
        self._probes = [
            _Paced("the RSS probe", self.rss, ("host_rss",)),
            self._heap,
            _Paced("the device probe", self.device, (*(s for s in SIGNALS if s.startswith("device")), "host_pinned")),
            _Paced("the node count", self.nodes, ("autograd_nodes",)),
            self._files,
            _Paced("the Python object probe", BlocksProbe(), ()),
            _Paced("the hook count", HooksProbe(), ()),
            self._limits,
            _Paced("NVML", self.nvml, ("device_driver",)),
            self._workers,
        ]
        for paced in self._probes:
            if any(signal in with_thresholds for signal in paced.signals):
                paced.share *= _FOR_THRESHOLDS
        self._heap_share = self._heap.share
        if self.heap.blinded:
            alerts.caution(f"LeakGuard: {self.heap.blinded}, so host_heap shows anonymous RSS, which is noisier.")

    def read(self, batch: int, to_draw: bool = False) -> Sample:
        """The probes that are due and, `to_draw` them, all that are cheap."""
        sample: Sample = {}
        for paced in self._probes[:]:
            if paced.due <= batch or (to_draw and paced.signals and paced.drawable <= batch):
                try:
                    found = paced.timed_read()
                except Exception as error:
                    self._probes.remove(paced)
                    self.gone |= paced.names
                    self._close(paced)
                    alerts.turned_off(paced.name, error)
                    continue
                sample.update(found)
                if len(found) != len(paced.names):
                    self.gone |= paced.names - found.keys()
                    paced.names = set(found)
                paced.wakes = bool(found and paced.signals)
                paced.due = self._next_read(paced, batch, found)
                paced.drawable = batch + self._gap_for_drawing(paced, batch, found)
        self.due = min((paced.due for paced in self._probes if paced.wakes), default=batch + _LEAST_GAP)
        return sample

    def suspect(self, growing: bool) -> None:
        """While anything grows, the heap is read more often: it tells a leak from fragmentation."""
        share = max(self._heap_share, _ON_SUSPICION * _SHARE * growing)
        if share > self._heap.share:
            self.due = self._heap.due = 0
        self._heap.share, self._growing = share, growing

    @property
    def heap_seconds(self) -> float:
        """What a read of the heap costs."""
        return self._heap.cost

    def level(self) -> tuple[float, float]:
        """Host and device bytes in use, by the cheapest reads."""
        cheap = self._heap.cost < CHEAP_SECONDS and self._heap in self._probes
        return self.heap.in_use() if cheap else self.rss.read()["host_anon"], self.device.allocated() or 0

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

    def _close(self, paced: _Paced) -> None:
        try:
            paced.probe.close()
        except Exception as error:
            alerts.log.debug("closing %s failed", paced.name, exc_info=error)

    def _affordable_gap(self, paced: _Paced) -> float:
        return self._clock.steps_to_pay(paced.cost, paced.share)

    def _gap_for_drawing(self, paced: _Paced, batch: int, found: Sample) -> int:
        is_heap = paced is self._heap
        in_detail = is_heap and (self._growing or batch < 64)  # a stale point bends a short or growing curve
        if paced.cost >= CHEAP_SECONDS * (4 if in_detail else 1):
            return int(self._affordable_gap(paced) / (1 if paced is self._workers else 3))
        return 0 if in_detail or (found and not is_heap and paced is not self._files) else 8

    def _next_read(self, paced: _Paced, batch: int, found: Sample) -> int:
        gap = self._affordable_gap(paced)
        if paced is self._workers and "worker_memory" in found:
            gap = min(gap, self._worker_gap(batch, found["worker_memory"]))
        elif paced is not self._limits:
            gap = min(gap, _early_gap(paced, batch))
        if paced.share <= _ON_SUSPICION * _SHARE:  # no threshold; waking up costs more than the cheapest reads do
            gap = max(gap, min(batch / 12, _LEAST_GAP, _LEAST_GAP_SECONDS / max(self._clock.step_seconds, 1e-6)))
        elif gap < 1:
            return batch + 1
        # Powers of two fall on the same batches, so that most batches read nothing.
        stride = 1 << max(2, int(min(gap if found else 16, _LONGEST_GAP) * 1.4).bit_length() - 1)
        return ((batch + stride // 2) // stride + 1) * stride  # a read for drawing stands in for one that was near

    def _worker_gap(self, batch: int, memory: float) -> float:
        """Workers are dear to read and nothing else shows them, so they are read early, and often while they grow."""
        first, rose, last, before = self._workers_seen or (batch, batch, batch, memory)
        rising = memory - before > 48 * KIB * (batch - last)
        self._workers_seen = first, batch if rising else rose, batch, memory
        return max(_DEAR_GAP, (batch - first) / 4) if rising else 3 * max(_DEAR_GAP, batch - rose)
