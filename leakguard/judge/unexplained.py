"""The signals' growth a step, less what the suspects account for."""

from __future__ import annotations

from collections.abc import Sequence

from leakguard.inspect.heap.census import HANDLES, STORED, TENSORS
from leakguard.inspect.heap.sizes import HOST
from leakguard.model.evidence import Situation
from leakguard.model.holder import Shape, Suspect
from leakguard.model.sample import BYTES_PER_BLOCK, KIB

LEAST_BYTES_PER_STEP = 0.95 * KIB
LEAST_RESIDENT = 32 * KIB
_SETTLING_BLOCKS = 1500  # Python's free lists and caches gain more than this in a healthy run's first few hundred steps


class Balance:
    """Each figure is what remains after a generous allowance for the suspects, so that it is safe to report."""

    def __init__(self, suspects: Sequence[Suspect], now: Situation) -> None:
        self.now, self.suspects = now, suspects
        growths = [suspect.growth() for suspect in suspects]
        # What is computed from a tensor that gets bigger gets bigger too, and may be in no variable.
        self._swells = any(s.shape is Shape.BIGGER and s.rate(STORED) > 0.1 * self._growth() for s in suspects)
        self.is_rough = self._swells or any(suspect.hides_memory for suspect in suspects)
        has_graphs = any(s.keeps_graphs or (s.unreached and s.rise(TENSORS) > 0) for s in suspects)
        margin = 2.0 if has_graphs or self.is_rough else 1.3
        self._held_host = sum(growth.get(HOST, 0) for growth in growths)
        self._held_device = sum(sum(growth.values()) for growth in growths) - self._held_host
        self.objects = BYTES_PER_BLOCK * self._rate("python_blocks")
        self._host = self._rate("host_heap") + self.objects
        self.host = max(0.0, self._host - margin * self._held_host)
        self.device = max(0.0, self._rate("device_allocated") - margin * self._held_device)
        self.nodes = 0.0 if has_graphs else self._rate("autograd_nodes")
        self.files = max(0.0, self._rate("open_files") - 2 * sum(max(0.0, s.rate(HANDLES)) for s in suspects))
        self.mapped = self.fragmented = 0.0
        if resident := now.trends.get("host_anon"):
            in_use, free = now.rate("host_heap", resident.since), now.rate("heap_free", resident.since)
            objects = BYTES_PER_BLOCK * now.rate("python_blocks", resident.since)
            beyond = resident.rate - max(0, in_use) - 2 * max(0, objects)
            self.fragmented = min(beyond, free) if free > 2 * in_use else 0.0
            # Pages of an old allocation that are touched for the first time add no address space.
            new_space = now.rate("host_virtual", resident.since) - in_use - objects
            if "heap_free" not in now.history:  # the heap's figure is then resident memory itself
                beyond, new_space = resident.rate, now.rate("host_virtual", resident.since)
            self.mapped = min(beyond, new_space) - max(0, free) - margin * self._held_host

    @property
    def is_open(self) -> bool:
        """Whether enough is unexplained to search beyond the user's variables."""
        blocks = self.now.trends.get("python_blocks")
        settling = BYTES_PER_BLOCK * _SETTLING_BLOCKS / blocks.steps if blocks else 0
        in_bytes = max(self.host - settling, self.device) >= LEAST_BYTES_PER_STEP or self.mapped >= LEAST_RESIDENT
        return (in_bytes and not self._swells and not self._graphs_hide_it()) or self.nodes > 0 or self.files > 0

    def hidden(self) -> dict[str, float]:
        """Bytes a step by place that the suspects' own figures fall short of the signals."""
        device = next((ceiling.name for ceiling in self.now.room.devices), "device")
        short = {HOST: self._host - self._held_host, device: self._rate("device_allocated") - self._held_device}
        return {place: rate for place, rate in short.items() if rate > 0}

    def _graphs_hide_it(self) -> bool:
        return any(suspect.hides_memory and suspect.keeps_graphs and suspect.established for suspect in self.suspects)

    def _growth(self) -> float:
        return max(LEAST_BYTES_PER_STEP, self._rate("host_heap") + self._rate("device_allocated"))

    def _rate(self, signal: str) -> float:
        return self.now.trends[signal].rate if signal in self.now.trends else 0.0
