"""Growth inside DataLoader workers. The numbers alone tell a cache from copy-on-read."""

from __future__ import annotations

from leakguard.inspect.source.loaders import Candidate, Loaders
from leakguard.judge.trend import FLOORS, Trend, find_trend
from leakguard.model.evidence import Growth, Lead, Situation
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.sample import KIB, MIB

_LEAST_COPIED = 32 * MIB
_LEAST_CACHED, _LEAST_CACHED_SLOWLY = 20 * MIB, 128 * MIB  # a new worker's own heap takes a while to settle


def may_matter(now: Situation) -> bool:
    """Workers always creep up a little, as the pages that they share with the parent become their own."""
    trend = now.trends.get("worker_memory")
    return trend is not None and trend.rise >= _LEAST_CACHED


def leads(loaders: Loaders | None, now: Situation) -> list[Lead]:
    trend = now.trends.get("worker_memory")
    if trend is None or loaders is None:
        return []
    allocates = now.rate("worker_anon", trend.since) > 0.5 * trend.rate
    return [_cache(loaders, trend, now) if allocates else _copy_on_read(loaders.table, trend)]


def _copy_on_read(table: Candidate | None, trend: Trend) -> Lead:
    title = "each DataLoader worker is making its own copy of the dataset's Python objects, just by reading them"
    fix = "keep the samples in one numpy array, tensor or Arrow table, not in a list or dict of Python objects"
    return _lead(table, trend, title, fix, table is not None and trend.rise >= _LEAST_COPIED and trend.steps >= 64)


def _cache(loaders: Loaders, trend: Trend, now: Situation) -> Lead:
    title = "DataLoader workers keep what they load, each in its own memory"
    fix = "bound the cache, or keep it on disk or in one shared tensor; each worker has its own copy of the dataset"
    if loaders.store is None:
        title = "DataLoader workers keep growing, and nothing in the dataset's own code says why"
        fix = "run with num_workers=0, where the guard can see the holder"
    # A cache that has just filled up still shows as a trend.
    goes_on = now.closing or now.rate("worker_memory", now.history["worker_memory"].steps[-2]) > 0.15 * trend.rate
    return _lead(loaders.store, trend, title, fix, goes_on and _is_too_much(loaders, trend, now))


def _is_too_much(loaders: Loaders, trend: Trend, now: Situation) -> bool:
    store, rates = loaders.store, {"workers": trend.rate}
    # A worker's first full collection copies many shared pages at once. That bends this curve, but not the anonymous.
    anon = find_trend(now.history["worker_anon"], FLOORS["worker_memory"])
    evenness = max(trend.evenness, anon.evenness) if anon else trend.evenness
    if store and store.steps_to_fill is not None and trend.steps <= 1.2 * store.steps_to_fill:
        return not now.fits(rates, store.steps_to_fill - trend.steps) and evenness > 0.7 and trend.steps >= 48
    left = now.clock.steps_left_in_epoch()
    ends_with_epoch = store and not loaders.persistent and now.clock.epoch_began
    if now.closing and ends_with_epoch and left is not None and now.fits(rates, left):
        return False
    # Workers are read seldom, and nothing is known of them since the last read.
    growth = Growth("worker_memory", trend.since, trend.since + trend.steps, evenness, rates)
    least = _LEAST_CACHED if trend.rate >= 64 * KIB else _LEAST_CACHED_SLOWLY
    return trend.rise >= least and now.has_gone_on(growth)


def _lead(candidate: Candidate | None, trend: Trend, title: str, fix: str, due: bool) -> Lead:
    holder = candidate.holder if candidate else None
    finding = Finding(
        "worker-growth",
        "worker_memory",
        title,
        fingerprint("workers", holder),
        holder=holder,
        stored_at=candidate.site if candidate else None,
        created_at=candidate.created_at if candidate else None,
        growth={"workers": trend.rate},
        fix=fix,
    )
    return Lead(finding, due, frozenset({"workers"}))
