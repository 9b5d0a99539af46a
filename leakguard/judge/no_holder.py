"""Growth that no holder accounts for: native allocations, fragmentation, and graphs or files with no name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from leakguard.engine.scheduler import FIRST_GAP
from leakguard.inspect.heap.census import TENSORS
from leakguard.inspect.heap.sizes import HOST
from leakguard.inspect.ledger import Ledger
from leakguard.judge import holders as held
from leakguard.judge.trend import Trend
from leakguard.judge.unexplained import LEAST_RESIDENT, Balance
from leakguard.model.evidence import Growth, Lead, Situation
from leakguard.model.finding import Finding, Site, fingerprint
from leakguard.model.holder import Suspect
from leakguard.model.sample import BYTES_PER_BLOCK, KIB, MIB, SIGNALS, Sample
from leakguard.wording import size

_LEAST_NATIVE = 4 * KIB
_LEAST_FRAGMENTED = 64 * MIB
_IN_BYTES = {"host_heap": 512 * KIB, "host_anon": 32 * MIB, "python_blocks": 0, "device_allocated": 512 * KIB}
"""By signal, the least rise that is not a library's workspace settling."""
_NATIVE_FIX = "free the buffer in the native code; to find its C stack, run a few steps under memray --native"


@dataclass
class Clues:
    """What traces and probes have found out about growth with no holder."""

    sites: dict[str, Site | None] = field(default_factory=dict)
    """By signal, once traced."""
    node_name: str | None = None
    parts: Sample = field(default_factory=dict)
    device: str = "device"
    driver_is_ours: bool = False
    searched_all: bool = True
    searched_steps: tuple[int, int] = (0, 0)
    """The first and the latest step at which libraries were searched."""
    ledger: Ledger = field(default_factory=Ledger)


def leads(balance: Balance, clues: Clues) -> Iterator[Lead]:
    yield from _fragmentation(balance, clues)
    now = balance.now
    driver = now.trends.get("device_driver")
    if driver and (outside := driver.rate - now.rate("device_reserved", driver.since)) > 0.5 * driver.rate:
        title = "device memory is allocated outside torch's allocator and never freed"
        fix = "look for a cudaMalloc with no cudaFree in an extension, or a library handle made anew each step"
        lead = _lead(now, "device_driver", clues, "native-heap", title, fix, {clues.device: outside})
        yield lead if clues.driver_is_ours else replace(lead, due=False)  # else it may be another job's
    if balance.files:
        fix = "close each descriptor (os.close, or a with block); ls -l /proc/PID/fd shows what they are"
        lead = _lead(now, "open_files", clues, "handles", "file descriptors are opened and never closed", fix, {})
        at_once = now.trends["open_files"].rise >= 64 and now.trends["open_files"].evenness > 0.7
        due = (lead.due or at_once) and _is_new_ground(now, "open_files")
        yield replace(lead, finding=replace(lead.finding, handles_per_step=balance.files), due=due)
    if balance.nodes:
        yield _nodes(balance, clues)
    elif not (balance.is_rough or balance.files):  # an open file has its buffers
        yield from _bytes(balance, clues)


def _is_new_ground(now: Situation, signal: str) -> bool:
    """Whether the signal is well above all that it came back from before its trend began."""
    series, trend = now.history[signal], now.trends[signal]
    earlier = series.values[: series.steps.index(trend.since) + 1]
    return series.values[-1] - max(earlier) >= 0.5 * trend.rise


def _nodes(balance: Balance, clues: Clues) -> Lead:
    growth = {place: rate for place, rate in ((HOST, balance.host), (clues.device, balance.device)) if rate}
    title = "autograd graphs stay alive, and no variable holds them"
    fix = "look at hooks, custom Functions and extensions around that line for a tensor that they keep undetached"
    lead = _lead(balance.now, "autograd_nodes", clues, "graph-retained", title, fix, growth)
    notes = (f"the last node of each that survives is {clues.node_name}",) if clues.node_name else ()
    finding = replace(lead.finding, nodes_per_step=balance.nodes, notes=notes + lead.finding.notes)
    return replace(lead, finding=finding, families=frozenset({"graph", "host", "device"}))


def _bytes(balance: Balance, clues: Clues) -> Iterator[Lead]:
    now = balance.now
    if balance.device >= _LEAST_NATIVE:
        title = "device tensors are piling up, and no Python object holds them"
        fix = "look for a C++ extension that keeps tensors; oom_snapshot records where each block was allocated"
        yield _lead(now, "device_allocated", clues, "native-heap", title, fix, {clues.device: balance.device})
    if balance.mapped >= LEAST_RESIDENT:
        title = "native code maps memory and never unmaps it"
        yield _lead(now, "host_anon", clues, "native-heap", title, _NATIVE_FIX, {HOST: balance.mapped})
    elif balance.host < _LEAST_NATIVE:
        return
    elif balance.objects > 0.5 * balance.host:
        title = "Python objects are piling up, and no variable holds them"
        fix = "look for an extension that forgets to release a reference; tracemalloc shows where they are made"
        yield _lead(now, "python_blocks", clues, "python-objects", title, fix, {HOST: balance.host})
    elif "heap_free" in now.history:  # elsewhere the heap is only resident memory, which `mapped` has judged
        title = "native code allocates memory and never frees it"
        yield _lead(now, "host_heap", clues, "native-heap", title, _NATIVE_FIX, {HOST: balance.host})


def _fragmentation(balance: Balance, clues: Clues) -> Iterator[Lead]:
    now = balance.now
    if balance.fragmented >= LEAST_RESIDENT and now.trends["host_anon"].rise >= _LEAST_FRAGMENTED:
        title = "the host's heap is fragmenting: memory in use hardly grows, but resident memory does"
        fix = "write small results into one preallocated tensor, or keep numbers; or set MALLOC_MMAP_THRESHOLD_=65536"
        lead = _lead(now, "host_anon", clues, "fragmentation", title, fix, {HOST: balance.fragmented}, searched=False)
        if (pins := splinters(balance.suspects)) and pins.profile:
            site = pins.stored_at or next(iter(pins.profile.sites), None)
            named = replace(lead.finding, holder=held.holder_name(pins), scope=pins.path.scope, stored_at=site)
            yield replace(lead, finding=named, due=lead.due and not held.matters(pins))
        else:  # with nothing to pin it, free space is reused in the end
            yield replace(lead, due=lead.due and not now.fits(lead.finding.growth, 3 * now.trends["host_anon"].steps))
    reserved = now.trends.get("device_reserved")
    if reserved and reserved.rise >= _LEAST_FRAGMENTED:
        needed = max(now.rate("device_allocated", reserved.since), now.rate("device_peak", reserved.since))
        if needed < 0.3 * reserved.rate:
            title = "the device's cache is fragmenting: allocated memory hardly grows, but reserved memory does"
            fix = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes"
            growth = {clues.device: reserved.rate - needed}
            yield _lead(now, "device_reserved", clues, "fragmentation", title, fix, growth, searched=False)


def splinters(suspects: Sequence[Suspect]) -> Suspect | None:
    """The holder that gains the most tensors, each of which can split a free block."""
    gaining = [
        s for s in suspects if s.established and not s.unreached and s.rate(TENSORS) > 0 and s.usual_peak is None
    ]
    return max(gaining, key=lambda suspect: suspect.rate(TENSORS), default=None)


def _lead(
    now: Situation,
    signal: str,
    clues: Clues,
    cause: str,
    title: str,
    fix: str,
    growth: dict[str, float],
    searched: bool = True,
) -> Lead:
    trend: Trend = now.trends[signal]
    public = signal if signal in SIGNALS else "host_rss"
    notes = []
    if searched and not clues.searched_all:
        cause, title = "unknown", f"{public} keeps growing, and its holder was not found"
        fix = "try leakguard.why_alive() on an object that should be gone, or a run with a smaller dataset"
        notes.append("the search did not finish within its time budget")
    site = clues.sites.get(signal)
    if searched and site is None and (parts := _parts(clues.parts, "device" if "device" in signal else "host")):
        notes.append(parts)
    family = SIGNALS[public].family
    finding = Finding(cause, public, title, fingerprint(cause, family), created_at=site, growth=growth, fix=fix)
    due = now.has_gone_on(Growth(signal, trend.since, now.clock.step, trend.evenness, growth))
    if searched and signal in _IN_BYTES:
        due = due and _went_on_unheld(now, signal, clues, growth)
    return Lead(
        replace(finding, notes=tuple(notes)),
        due,
        frozenset({family}),
        maybe_garbage=searched,
        wants_trace=searched and signal not in clues.sites,
        signal=signal,
    )


def _went_on_unheld(now: Situation, signal: str, clues: Clues, growth: dict[str, float]) -> bool:
    """Bytes have no holder only if they grew while searches went on, and beyond all that variables gained."""
    trend, (first_search, last_search) = now.trends[signal], clues.searched_steps
    if (
        watched := clues.ledger.watched(max(trend.since, first_search - FIRST_GAP), signal == "device_allocated")
    ) is None:
        return False
    since, held_rate = watched
    rate = now.rate(signal, since) * (BYTES_PER_BLOCK if signal == "python_blocks" else 1)
    if rate - max(0.0, held_rate) < 0.4 * sum(growth.values()) or trend.rise < _IN_BYTES[signal]:
        return False
    until = now.clock.step if now.closing else last_search
    if not now.closing and now.clock.epoch_ends(since, first_search):
        since = first_search  # a library's container that grows by epochs shows only to scans on either side of them
    return until > since and now.has_gone_on(Growth(signal, since, until, trend.evenness, growth))


def _parts(parts: Sample, place: str) -> str:
    added = [
        f"{part} {size(parts[f'{place}_{part}'])}"
        for part in ("forward", "backward", "rest")
        if parts.get(f"{place}_{part}")
    ]
    return f"one step added: {', '.join(added)}" if added else ""
