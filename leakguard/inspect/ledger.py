"""All that the user's variables hold, from census to census, whether or not any one of them is a suspect."""

from __future__ import annotations

from typing import NamedTuple

from leakguard.inspect.heap.census import Census, bytes_in
from leakguard.inspect.heap.sizes import HOST

_MOST_ENTRIES = 32


class _Entry(NamedTuple):
    step: int
    host: float
    device: float


class Ledger:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def enter(self, step: int, census: Census) -> None:
        totals = [bytes_in(census.branches[path].total) for path in census.roots]
        host = sum(total.get(HOST, 0) for total in totals)
        self._entries.append(_Entry(step, host, sum(sum(total.values()) for total in totals) - host))
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[1:-8:2]

    def watched(self, since: int, on_device: bool) -> tuple[int, float] | None:
        """The first census from that step on, and the bytes a step that variables have gained since."""
        entries = [entry for entry in self._entries if entry.step >= since]
        if not entries or entries[0].step == entries[-1].step:
            return None
        first, last = entries[0], entries[-1]
        gained = last.device - first.device if on_device else last.host - first.host
        return first.step, gained / (last.step - first.step)
