"""How closely the run needs watching. Samples thin out with its age, which counts for more while memory is still."""

from __future__ import annotations

from leakguard.judge.trend import FLOORS

_CALM_AGEING = 3.0
_LEAST_PAUSE = 20  # steps without a rise, before it has ended
_SHARE_TO_CALM = 0.25  # of the run, without a rise
_AGE_AT_ONSET = 64
_WATCHED = FLOORS.keys() - {"worker_memory"}  # workers always creep up, and have a pace of their own


class Tempo:
    """Only new highs count as a rise, so that a noisy signal that goes nowhere is calm too."""

    def __init__(self) -> None:
        self._highs: dict[str, tuple[int, float]] = {}
        self._began = self._rose_at = 0

    def note(self, step: int, signal: str, value: float) -> None:
        if (high := self._highs.get(signal)) is None:
            if signal in _WATCHED:
                self._highs[signal], self._rose_at = (step, value), step
        elif (rise := value - high[1]) > (least := FLOORS[signal]).total / 4:
            self._highs[signal] = step, value
            if rise > least.per_step * (step - high[0]) / 2 or rise > least.total:
                self._began, self._rose_at = self._began if self._is_rising(step) else step, step

    def ageing(self, step: int) -> float:
        """The age to go by, over the true one: above 1 in a calm run, and below 1 after growth has begun late."""
        if self._is_rising(step):
            return min(1.0, (_AGE_AT_ONSET + step - self._began) / max(1, step))
        return _CALM_AGEING if step - self._rose_at >= _SHARE_TO_CALM * step else 1.0

    def _is_rising(self, step: int) -> bool:
        return step - self._rose_at < max(_LEAST_PAUSE, (self._rose_at - self._began) / 2)
