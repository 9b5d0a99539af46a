"""When memory runs out, if growth goes on as it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from leakguard.detect.series import Series
from leakguard.detect.trend import Trend, floor_rate
from leakguard.sample import BYTES_PER_BLOCK, Room


@dataclass(frozen=True)
class Forecast:
    steps: int
    limit: str


def forecast(
    room: Room, trends: Mapping[str, Trend], history: Mapping[str, Series], known: Mapping[str, float] | None = None
) -> Forecast | None:
    """The first limit that the trends will reach. `known` rates by place stand in where a signal shows no trend."""
    known = known or {}
    rates = {name: trend.rate for name, trend in trends.items()}
    # The heap's rate is the exact one; resident memory also sees fragmentation and mappings.
    own = max(rates.get("host_heap", 0) + BYTES_PER_BLOCK * rates.get("python_blocks", 0), rates.get("host_anon", 0))
    own = own or known.get("host", 0)
    shared = own + rates.get("worker_memory", 0) + rates.get("host_pinned", 0)
    if shared and trends:
        # Other ranks on this host fill the same limit.
        since = min(trend.since for trend in trends.values())
        shared = max(shared, floor_rate(history.get("host_used"), since) or 0)
    device = max(rates.get("device_allocated", 0), rates.get("device_driver", 0) - rates.get("device_reserved", 0))
    device = device or sum(rate for place, rate in known.items() if place not in ("host", "workers"))
    filling = [
        *((ceiling, own if ceiling.per_process else shared) for ceiling in room.host),
        *((ceiling, device) for ceiling in room.devices),
        *((ceiling, rates.get("open_files", 0)) for ceiling in room.files),
    ]
    forecasts = [Forecast(int(ceiling.headroom / rate), ceiling.name) for ceiling, rate in filling if rate > 0]
    return min(forecasts, key=lambda each: each.steps, default=None)
