"""Whether a signal's floor is rising. A trend opens an investigation; it is never a finding alone."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from leakguard.model.sample import BYTES_PER_BLOCK, KIB, MIB
from leakguard.model.series import Series


class Floor(NamedTuple):
    """The least rise that is worth a look. The noisier the signal, the higher."""

    per_step: float
    total: float
    steady: bool = False
    """A single sample is as good as a floor, so a trend can be read from a few that lie far apart."""


FLOORS = {
    "host_heap": Floor(0.5 * KIB, 48 * KIB, steady=True),
    "python_blocks": Floor(0.5 * KIB / BYTES_PER_BLOCK, 2000),
    "host_anon": Floor(16 * KIB, 8 * MIB),
    "host_rss": Floor(64 * KIB, 16 * MIB),
    "host_pinned": Floor(KIB, MIB),
    "device_allocated": Floor(0.7 * KIB, 48 * KIB, steady=True),
    "device_reserved": Floor(16 * KIB, 32 * MIB),
    "device_driver": Floor(4 * KIB, 8 * MIB),
    "worker_memory": Floor(8 * KIB, 4 * MIB),
    "autograd_nodes": Floor(0.05, 16),
    "open_files": Floor(0.01, 8),
    "hooks_made": Floor(0.05, 64),
}


@dataclass(frozen=True)
class Trend:
    rate: float
    """Per step."""
    since: int
    steps: int
    evenness: float
    """The rate at the end over the rate at the start: 1 for a straight line, less for a curve that levels off."""

    @property
    def rise(self) -> float:
        return self.rate * self.steps


def find_trend(series: Series, least: Floor, least_steps: int = 16) -> Trend | None:
    """The longest stretch up to now in which the floor rose from each quarter to the next."""
    if len(series.steps) < 4 or series.values[-1] - min(series.values) < 0.75 * least.total:
        return None
    window = float(series.steps[-1] - series.steps[0])
    while window >= least_steps:
        trend = _trend_over(series, window, least.steady)
        if trend is not None and trend.rate > least.per_step and trend.rise >= least.total:
            return trend
        window /= 1.6
    return None


def find_trends(history: Mapping[str, Series]) -> dict[str, Trend]:
    trends = {name: find_trend(history[name], least) for name, least in FLOORS.items() if name in history}
    return {name: trend for name, trend in trends.items() if trend is not None}


def _trend_over(series: Series, window: float, steady: bool) -> Trend | None:
    steps, values = series.steps, series.values
    edges = [bisect.bisect_left(steps, steps[-1] - window * share) for share in (1, 0.75, 0.5, 0.25)]
    if steady and len(set(edges)) < 4 and (samples := len(steps) - edges[0]) >= 4:
        edges = [edges[0] + samples * quarter // 4 for quarter in range(4)]
    floors: list[tuple[int, float]] = []
    for begin, end in itertools.pairwise([*edges, len(steps)]):
        if begin == end:
            return None
        low = min(values[begin:end])
        if floors and low <= floors[-1][1]:
            return None
        floors.append((steps[values.index(low, begin)], low))
    rates = [(high - low) / (last - first) for (first, low), (last, high) in itertools.pairwise(floors)]
    # A jump between two flat stretches is no trend.
    if min(rates) < 0.15 * max(rates):
        return None
    rate = (floors[-1][1] - floors[0][1]) / (floors[-1][0] - floors[0][0])
    return Trend(min(rate, 1.2 * sorted(rates)[1]), steps[edges[0]], steps[-1] - steps[edges[0]], rates[2] / rates[0])


def floor_rate(series: Series | None, since: int) -> float | None:
    """How fast the floor has moved since a step, steadily or not; `None` without enough samples."""
    steps, values = series.since(since) if series else ([], [])
    if len(steps) < 2:
        return None
    third = max(1, len(steps) // 3)
    early, late = min(values[:third]), min(values[-third:])
    return (late - early) / max(1, steps[-third] - steps[0])


def is_still_rising(series: Series, since: int) -> bool:
    """Whether the present pause in the floor's rise is no longer than the pauses that it has made before."""
    steps, values = series.since(since)
    if len(steps) < 4:
        return True
    lasting = list(itertools.accumulate(reversed(values), min))[::-1]
    stair = (lasting[-1] - lasting[0]) / 64
    if stair <= 0:
        return False
    rose_at, level, longest = steps[0], lasting[0], 0
    for step, floor in zip(steps, lasting, strict=True):
        if floor >= level + stair:
            longest = max(longest, step - rose_at)
            rose_at, level = step, floor
    return steps[-1] - rose_at <= max(2 * longest, 0.06 * (steps[-1] - steps[0]))
