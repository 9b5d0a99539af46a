"""Why a run ran out of memory: a leak, fragmentation, or a step that was simply too large."""

from collections.abc import Sequence
from dataclasses import replace

from leakguard.judge.run import Run
from leakguard.judge.trend import find_trend
from leakguard.model.evidence import Failure
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.sample import Sample
from leakguard.wording import holdings, size


def explain(failure: Failure, run: Run, sample: Sample, leaks: Sequence[Finding]) -> Finding:
    """`leaks` are the findings and candidates so far. `sample` was taken after the error."""
    policy, wanted, on_device = run.policy, failure.requested_bytes, failure.on_device
    place, signal = ("device", "device_allocated") if on_device else ("host", "host_heap")
    ceilings = run.evidence.room.devices if on_device else run.evidence.room.host
    shortfall = (wanted or 0) - min((ceiling.headroom for ceiling in ceilings), default=0)
    rises = {name: trend.rise for name, trend in run.trends.items()}
    early = run.history.get(f"early_{place}")
    onset = early and find_trend(early, policy.floors[signal], policy, policy.establishing_snapshots)
    in_use = max(onset.rise if onset else 0, rises.get(signal, 0))
    grown = in_use if on_device else max(in_use, rises.get("host_anon", 0))
    cached, free = sample.get("device_reserved", 0) - sample.get("device_allocated", 0), sample.get("heap_free", 0)
    notes = [f"the allocation that failed was {size(wanted)}"] if wanted else []
    notes += failure.notes
    if not failure.notes and run.searches.largest:
        notes.append(f"largest holders at the last search: {holdings(run.searches.largest)}")
    splintered = max(
        policy.splinter_factor * max(wanted or 0, policy.leaked_bytes), policy.splinter_growth_factor * in_use
    )
    if not on_device and wanted and free >= splintered:
        cause, title = "fragmentation", "out of memory because the host's heap is fragmented"
        fix = "keep Python numbers in place of many small tensors, or set MALLOC_MMAP_THRESHOLD_=65536"
        notes.insert(0, f"{size(free)} of the heap is free, in pieces that are all too small")
    elif grown >= max(policy.leaked_bytes, shortfall):
        notes.insert(0, f"{place} memory had grown steadily, by {size(grown)}")
        uncured = [each for each in leaks if not (each.mitigation and each.mitigation.cured)]
        if leak := max(uncured, key=lambda finding: finding.bytes_per_step or 0, default=None):
            title = f"out of memory because of a leak: {leak.title}"
            return replace(leak, title=title, notes=(*leak.notes, *notes), steps_to_oom=None, minutes_to_oom=None)
        cause, title = "unknown", "out of memory because of a leak, which came too fast to be traced"
        fix = "it is probably in the largest holders below; or run with a smaller batch, which gives the search time"
    elif on_device and wanted and cached >= wanted:
        cause, title = "fragmentation", "out of memory because of fragmentation"
        fix = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes"
        notes.insert(0, f"{size(cached)} is reserved but free, in pieces that are all too small")
    else:
        cause, title = "step-too-large", "out of memory because one step is too large; growth does not explain it"
        fix = "use a smaller batch, gradient accumulation, activation checkpointing or mixed precision"
    return Finding(
        cause, signal, title, fingerprint(cause, signal), created_at=failure.site, fix=fix, notes=tuple(notes)
    )
