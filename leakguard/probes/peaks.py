"""How far memory rises within a step above the level between steps: a run dies at the peak, not the floor."""

from __future__ import annotations

from leakguard.probes import procfs
from leakguard.sample import KIB, Sample


class Peaks:
    """Uses the high-water marks that the kernel and the allocator keep, and resets none of them."""

    def __init__(self) -> None:
        self._marks: dict[str, float] = {}
        self._swings: dict[str, float] = {}

    def read(self, device: Sample) -> dict[str, float]:
        """Bytes for `resident`, `virtual` and `device`, where known. `device` is the device probe's sample."""
        readings = _host_readings()
        if "device_peak" in device:
            readings["device"] = device["device_allocated"], device["device_peak"]
        for name, (level, mark) in readings.items():
            # A mark that has not moved may date from start-up, and is only an upper bound.
            moved = mark != self._marks.setdefault(name, mark)
            self._swings[name] = max(0, mark - level if moved else min(self._swings.get(name, 0), mark - level))
            self._marks[name] = mark
        return dict(self._swings)


def _host_readings() -> dict[str, tuple[float, float]]:
    status, readings = procfs.read_if_present("/proc/self/status"), {}
    for name, keys in (("resident", (b"VmRSS:", b"VmHWM:")), ("virtual", (b"VmSize:", b"VmPeak:"))):
        level, mark = (procfs.field(status, key) for key in keys)
        if level and mark:
            readings[name] = float(level * KIB), float(mark * KIB)
    return readings
