"""How much of a caching allocator's free memory a tensor of any size could get.

The allocator takes memory from the driver in segments. Before it fails, it gives back the segments that have no
live block, except those in the private pool of a CUDA graph. The free parts of other segments fit only some sizes.
"""

from typing import Any

from leakguard import torch_private

_WORTH_A_SNAPSHOT = 0.01
"""The share of the device's memory by which idle memory must have moved."""
_SHORTEST_GAP, _LONGEST_GAP = 8, 128
"""The readings between two snapshots."""


def _current(stats: Any, name: str) -> int:
    return int(stats[name]["all"]["current"]) if name in stats else 0


def idle_bytes(stats: Any) -> int:
    """The bytes in segments that have no live block, private pools included."""
    # A block that another stream still uses is active, though no tensor has it.
    live = max(_current(stats, "allocated_bytes"), _current(stats, "active_bytes"))
    return max(0, _current(stats, "reserved_bytes") - live - _current(stats, "inactive_split_bytes"))


class PrivatePools:
    """The idle memory in the private pools of one CUDA device.

    Only a snapshot shows it, and a snapshot walks every block under the allocator's lock. So one is taken only when
    idle memory has changed, and more rarely each time that it shows nothing new.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._idle_in_pools = self._idle_at_snapshot = self._released_at_snapshot = 0
        self._gap, self._readings_left = _SHORTEST_GAP, 0

    def idle_bytes(self, stats: Any, total: float) -> int:
        pools = stats.get("reserved_bytes_by_private_pools")  # Torch gives this from 2.13.
        if pools is not None and not any(pool["all"]["current"] for pool in pools.values()):
            return 0
        # A capture first empties the cache, so its pool can take the place of as much idle memory.
        idle, released = idle_bytes(stats), stats["reserved_bytes"]["all"]["freed"]
        moved = max(abs(idle - self._idle_at_snapshot), min(idle, released - self._released_at_snapshot))
        self._readings_left -= 1
        if self._readings_left <= 0 and moved >= _WORTH_A_SNAPSHOT * total:
            found = torch_private.idle_bytes_in_private_pools(self._index)
            self._gap = min(2 * self._gap, _LONGEST_GAP) if found == self._idle_in_pools else _SHORTEST_GAP
            self._idle_in_pools, self._readings_left = found, self._gap
            self._idle_at_snapshot, self._released_at_snapshot = idle, released
        return min(idle, self._idle_in_pools)
