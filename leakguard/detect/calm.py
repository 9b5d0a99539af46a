"""Whether memory stands still. Then fewer samples will do."""

from __future__ import annotations

from leakguard.detect.trend import FLOORS

_LEAST_STEPS = 12
_SHARE_OF_RUN = 0.25
_WATCHED = FLOORS.keys() - {"worker_memory"}  # workers always creep up, and have a pace of their own


class Calm:
    """Only new highs count, so that a noisy signal that goes nowhere is calm too."""

    def __init__(self) -> None:
        self._highs: dict[str, tuple[int, float]] = {}
        self._rose_at = 0

    def note(self, step: int, signal: str, value: float) -> None:
        if (high := self._highs.get(signal)) is None:
            if signal in _WATCHED:
                self._highs[signal], self._rose_at = (step, value), step
        elif (rise := value - high[1]) > (least := FLOORS[signal]).total / 4:
            self._highs[signal] = step, value
            if rise > least.per_step * (step - high[0]) / 2 or rise > least.total:
                self._rose_at = step

    def holds(self, step: int) -> bool:
        return step - self._rose_at >= max(_LEAST_STEPS, _SHARE_OF_RUN * step)
