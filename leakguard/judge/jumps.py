"""Memory that goes up at once and stays there. A leak in validation does, and makes no trend for several epochs."""

from __future__ import annotations

from leakguard.model.sample import MIB

_WATCHED = ("host_heap", "device_allocated")
_LEAST_RISE = 8 * MIB


class Stairs:
    def __init__(self) -> None:
        self.latest = -1
        """The step of the first sample on the latest stair."""
        self._seen: dict[str, tuple[float, int, float]] = {}  # the highest of the earlier samples, and the last one

    def note(self, step: int, signal: str, value: float) -> bool:
        """Whether this is the second sample on a level far above all earlier ones."""
        if signal not in _WATCHED:
            return False
        top, then, last = self._seen.get(signal, (value, step, value))
        self._seen[signal] = max(top, last), step, value
        if is_stair := last - top >= _LEAST_RISE and abs(value - last) < (last - top) / 4:
            self.latest = then
        return is_stair
