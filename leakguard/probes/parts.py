"""What forward, backward and the rest of one step each add to memory."""

from __future__ import annotations

from collections.abc import Callable

from leakguard.sample import Sample


class StepParts:
    """Made at the end of the step before the one that it measures. The parts add up to that step's growth."""

    def __init__(self, level: Callable[[], tuple[float, float]]) -> None:
        self._level = level
        self._host, self._device = level()
        self._added: Sample = {}

    def end(self, part: str) -> None:
        """Book the change since the last call to `forward`, `backward` or `rest`."""
        host, device = self._level()
        added = self._added
        added["host_" + part] = added.get("host_" + part, 0) + host - self._host
        if device:
            added["device_" + part] = added.get("device_" + part, 0) + device - self._device
        self._host, self._device = host, device

    def finish(self) -> Sample:
        self.end("rest" if "host_backward" in self._added else "forward")
        return self._added
