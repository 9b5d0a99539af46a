"""When memory runs out, if growth goes on as it is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from leakguard.judge.trend import FLOORS, Trend, find_trend, floor_rate, is_still_rising
from leakguard.model.sample import BYTES_PER_BLOCK, Room
from leakguard.model.series import Series

_HOST, _WORKERS = "host", "workers"


@dataclass(frozen=True)
class Forecast:
    steps: int
    limit: str
    signal: str
    """The one that fills that limit."""


def still_rising(trends: Mapping[str, Trend], history: Mapping[str, Series]) -> dict[str, Trend]:
    """The trends to forecast from, with that of the address space: each at its present rate, unless it has ended."""
    found = dict(trends)
    if "host_virtual" in history and (mapped := find_trend(history["host_virtual"], FLOORS["host_anon"])):
        found["host_virtual"] = mapped
    return {
        name: _lately(trend, history[name])
        for name, trend in found.items()
        if is_still_rising(history[name], trend.since)
    }


def _lately(trend: Trend, series: Series) -> Trend:
    if 0.8 < trend.evenness < 1.25:
        return trend
    rate = floor_rate(series, trend.since + trend.steps // 2) or 0
    return replace(trend, rate=rate) if rate > 0 else trend


def host_rates(trends: Mapping[str, Trend]) -> dict[str, float]:
    """Bytes a step of this process and of its workers."""
    rates = {name: trend.rate for name, trend in trends.items()}
    # The heap's rate is the exact one; resident memory also sees fragmentation and mappings.
    heap = rates.get("host_heap", 0) + BYTES_PER_BLOCK * rates.get("python_blocks", 0)
    own = max(heap, rates.get("host_anon", 0)) + rates.get("host_pinned", 0)
    return {_HOST: own, _WORKERS: rates.get("worker_memory", 0)}


@dataclass(frozen=True)
class Outlook:
    room: Room
    trends: Mapping[str, Trend]
    swings: Mapping[str, float] = field(default_factory=dict)
    """What a step needs for a moment, in `resident`, `virtual` and `device` bytes."""
    neighbours: float = 0
    """Bytes a step of the other ranks on this host."""

    def forecast(self, known: Mapping[str, float] | None = None, reserve: float = 0) -> Forecast | None:
        """The first limit that will be reached.

        `known` rates by place stand in where no signal shows a trend. `reserve` bytes of the host are kept
        free, unless it is too late for that.
        """
        return min(self._each(known or {}, reserve), key=lambda each: each.steps, default=None)

    def _each(self, known: Mapping[str, float], reserve: float) -> Iterator[Forecast]:
        own, workers = (rate or known.get(place, 0) for place, rate in host_rates(self.trends).items())
        mapped = self.trends["host_virtual"].rate if "host_virtual" in self.trends else 0
        for ceiling in self.room.host:
            rate = max(own, mapped) if ceiling.per_process else own + workers + self.neighbours
            swing = self.swings.get("virtual" if ceiling.per_process else "resident", 0)
            kept = max(swing, reserve if ceiling.headroom > 0.75 * reserve else 0)
            signal = "worker_memory" if workers > own and not ceiling.per_process else "host_rss"
            yield from _reaching(ceiling.headroom - kept, rate, ceiling.name, signal)
        rates = {name: trend.rate for name, trend in self.trends.items()}
        outside = max(0, rates.get("device_driver", 0) - rates.get("device_reserved", 0))
        device = rates.get("device_allocated", 0) + outside
        for ceiling in self.room.devices:
            # The signals are sums over devices, so a finding knows better which of several fills.
            several = len(self.room.devices) > 1
            rate = known.get(ceiling.name, 0) if not device or (several and known) else device
            swing = self.swings.get("device", 0) / len(self.room.devices)
            yield from _reaching(ceiling.headroom - swing, rate, ceiling.name, "device_allocated")
        for ceiling in self.room.files:
            yield from _reaching(ceiling.headroom, rates.get("open_files", 0), ceiling.name, "open_files")


def _reaching(headroom: float, rate: float, limit: str, signal: str) -> Iterator[Forecast]:
    if rate > 0:
        yield Forecast(int(max(0, headroom) / rate), limit, signal)
