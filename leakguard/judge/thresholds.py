"""The user's thresholds, obeyed as written."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from leakguard.config import Share, Threshold
from leakguard.judge.policy import POLICY, Floor
from leakguard.judge.trend import find_trend
from leakguard.model.sample import SIGNALS, Sample
from leakguard.model.series import History
from leakguard.wording import count, size


@dataclass(frozen=True)
class Crossing:
    signal: str
    text: str


class Thresholds:
    """Gives each crossing once. `capacity` tells a signal's capacity, for limits given as a share."""

    def __init__(self, thresholds: Mapping[str, Threshold], capacity: Callable[[str], float | None]) -> None:
        self._thresholds = thresholds
        self._capacity = capacity
        self._limits: dict[str, float] = {}
        self._baselines: dict[tuple[str, str], float] = {}
        self._crossed: set[tuple[str, str]] = set()

    def check(self, phase: str, sample: Sample, history: Mapping[str, History]) -> Iterator[Crossing]:
        """`history` already ends with this sample, less what the guard itself has allocated."""
        for signal, threshold in self._thresholds.items():
            if signal not in sample:
                continue
            show = size if SIGNALS[signal].in_bytes else count
            series = history[signal]
            grown = series.values[-1] - self._baselines.setdefault((phase, signal), series.values[-1])
            limit = self._limit(signal, threshold.limit)
            if limit is not None and sample[signal] > limit and self._is_new(signal, "limit"):
                yield Crossing(signal, f"{signal} is {show(sample[signal])}, over its limit of {show(limit)}")
            if threshold.growth is not None and grown > threshold.growth and self._is_new(signal, "growth"):
                yield Crossing(signal, f"{signal} grew by {show(grown)} since warm-up, over {show(threshold.growth)}")
            if threshold.per_step is not None and (signal, "per_step") not in self._crossed:
                trend = find_trend(series.series(), Floor(threshold.per_step, 0), POLICY, POLICY.threshold_trend_steps)
                if trend is not None and self._is_new(signal, "per_step"):
                    yield Crossing(
                        signal, f"{signal} grows by {show(trend.rate)} a step, over {show(threshold.per_step)}"
                    )

    def _limit(self, signal: str, limit: float | Share | None) -> float | None:
        if not isinstance(limit, Share):
            return limit
        if signal not in self._limits and (capacity := self._capacity(signal)) is not None:
            self._limits[signal] = limit.fraction * capacity
        return self._limits.get(signal)

    def _is_new(self, signal: str, key: str) -> bool:
        is_new = (signal, key) not in self._crossed
        self._crossed.add((signal, key))
        return is_new
