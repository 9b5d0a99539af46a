"""Growth inside DataLoader workers. The numbers alone tell a cache from copy-on-read."""

from leakguard.judge import timing
from leakguard.judge.growth import beyond
from leakguard.judge.run import Run
from leakguard.judge.trend import Trend, find_trend
from leakguard.model.evidence import Loaders, WorkerStore
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.verdict import Candidate, Decision, Verdict


def verdict(run: Run) -> Verdict | None:
    trend, loaders = run.trends.get("worker_memory"), run.searches.loaders
    if trend is None or loaders is None:
        return None
    allocates = run.rate("worker_anon", trend.since) > run.policy.most_share * trend.rate
    return _cache(loaders, trend, run) if allocates else _copy_on_read(loaders.table, trend, run)


def _copy_on_read(table: WorkerStore | None, trend: Trend, run: Run) -> Verdict:
    title = "each DataLoader worker is making its own copy of the dataset's Python objects, just by reading them"
    fix = "keep the samples in one numpy array, tensor or Arrow table, not in a list or dict of Python objects"
    found = Verdict(Decision.REPORT, "copied", "the workers copy a large table", _candidate(table, trend, title, fix))
    if table is None or trend.rise < run.policy.copied_bytes or trend.steps < run.policy.copied_steps:
        return timing.withheld(found, "settling", "workers always copy some of the pages that they share")
    return found


def _cache(loaders: Loaders, trend: Trend, run: Run) -> Verdict:
    policy, cache, series = run.policy, loaders.cache, run.history["worker_memory"]
    title = "DataLoader workers keep what they load, each in its own memory"
    fix = "bound the cache, or keep it on disk or in one shared tensor; each worker has its own copy of the dataset"
    if cache is None:
        title = "DataLoader workers keep growing, and nothing in the dataset's own code says why"
        fix = "run with num_workers=0, where the guard can see the holder"
    # A worker's first full collection copies many shared pages at once. That bends this curve, but not the anonymous.
    anon = find_trend(run.history["worker_anon"], policy.floors["worker_memory"], policy)
    to_fill = cache.steps_to_fill if cache else None
    growth = timing.Growth(
        "worker_memory",
        trend.since,
        series.steps[-1],  # Workers are read seldom, and nothing is known of them since the last read.
        max(trend.evenness, anon.evenness if anon else 0),
        {"workers": trend.rate},
        steps_to_bound=to_fill - trend.steps if to_fill and trend.steps <= beyond(to_fill, policy) else None,
        ends_with_epoch=bool(run.closing and cache and not loaders.persistent and run.progress.epoch_ends),
    )
    found = timing.decide(growth, run, _candidate(cache, trend, title, fix))
    if trend.rise < (policy.cached_bytes if trend.rate >= policy.slow_cache_rate else policy.slow_cached_bytes):
        return timing.withheld(found, "settling", "a new worker's own heap takes a while to settle")
    if not run.closing and run.rate("worker_memory", series.steps[-2]) <= policy.least_quarter_share * trend.rate:
        return timing.withheld(found, "levelling_off", "it has just filled up")
    return found


def _candidate(store: WorkerStore | None, trend: Trend, title: str, fix: str) -> Candidate:
    holder, stored_at, created_at, _ = store or (None, None, None, None)
    finding = Finding(
        *("worker-growth", "worker_memory", title, fingerprint("workers", holder)),
        holder=holder,
        stored_at=stored_at,
        created_at=created_at,
        growth={"workers": trend.rate},
        fix=fix,
    )
    return Candidate(finding, frozenset({"workers"}))
