"""Why a run ran out of memory: a leak, fragmentation, or a step that was simply too large."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from leakguard.inspect.heap.census import GRAPHS, Census
from leakguard.inspect.heap.edges import traceback_frames
from leakguard.inspect.heap.frames import scope_name, variables
from leakguard.inspect.heap.roots import Path, Root, Roots
from leakguard.inspect.inspector import Searcher
from leakguard.inspect.quiet import hands_off
from leakguard.inspect.source.statements import site
from leakguard.inspect.usercode import is_user_file
from leakguard.judge.trend import FLOORS, find_trend
from leakguard.model.evidence import Situation
from leakguard.model.finding import Finding, Site, fingerprint
from leakguard.model.sample import GIB, KIB, MIB, Sample
from leakguard.model.series import Series
from leakguard.probes.clock import NEVER
from leakguard.wording import holdings, size

_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) (bytes|[KMG]i?B)", re.IGNORECASE)
_ON_DEVICE = re.compile(r"CUDA|HIP|MPS|XPU|CUBLAS|CUDNN")
_TEMPORARIES = Path("the failed step's temporaries")
_LEAST_LEAKED = 16 * MIB


class Onset:
    """Memory after each of the first steps: a fast leak ends the run before warm-up does."""

    def __init__(self, until: int) -> None:
        self.due = 1
        self._until = until
        self._history = {"host_heap": Series(), "device_allocated": Series()}

    def add(self, level: Callable[[], tuple[float, float]]) -> None:
        step = self.due
        self.due += 1 + step // 4 if step <= self._until else NEVER
        with contextlib.suppress(Exception):  # the probe's own read warns
            for series, value in zip(self._history.values(), level(), strict=True):
                series.add(step, value)

    def rise(self, signal: str) -> float:
        """Steady growth up to now, while the run is still in its first steps."""
        trend = find_trend(self._history[signal], FLOORS[signal], least_steps=3) if self.due < NEVER else None
        return trend.rise if trend else 0


def requested_bytes(error: BaseException) -> float | None:
    match = _REQUEST.search(str(error))
    return float(match[1]) * {"b": 1, "k": KIB, "m": MIB, "g": GIB}[match[2][0].lower()] if match else None


def holders(error: BaseException, searcher: Searcher) -> list[str]:
    """As notes for the finding."""
    try:
        return _count_holders(error, searcher.roots)
    except Exception:  # there may be no memory left to count in
        return [f"largest holders at the last search: {holdings(searcher.largest)}"] * bool(searcher.largest)


def _count_holders(error: BaseException, roots: Roots) -> list[str]:
    """The frames of the failed step have ended, but its error still holds their variables."""
    with hands_off():
        frames = [frame for frame in traceback_frames(error, 256)[0] if is_user_file(frame.f_code.co_filename)]
        ended = [Root(Path(name, scope_name(f.f_code)), [v]) for f in frames for name, v in variables(f).items()]
        found: dict[Path, Root] = {}
        for root in (*roots.collect(), *ended):
            if root.objects and root.objects[0] is not error:
                found.setdefault(root.path, root)
        census = Census().count(found.values())
        # A census does not see what graphs save, which may be most of it.
        with_graphs = sorted(
            ((round(b.own[GRAPHS]), str(b.path)) for b in census.branches.values() if b.own.get(GRAPHS)), reverse=True
        )
        census.count([Root(_TEMPORARIES, [error])])
        largest = [
            (path.root if path.upto(0) == _TEMPORARIES else str(path), sizes) for path, sizes in census.largest()
        ]
    large = holdings((name, sizes) for name, sizes in largest if sum(sizes.values()) >= MIB)
    graphs = ", ".join(f"{name} ({number:,})" for number, name in with_graphs[:4])
    return [f"largest holders: {large}"] * bool(large) + [f"tensors that keep a graph: {graphs}"] * bool(graphs)


def explain(
    error: BaseException, now: Situation, onset: Onset, sample: Sample, leaks: Sequence[Finding], held: Sequence[str]
) -> Finding:
    """`leaks` are the findings and leads so far; `sample` was taken after the error."""
    on_device = bool(_ON_DEVICE.search(str(error)))
    signal = "device_allocated" if on_device else "host_heap"
    wanted = requested_bytes(error)
    ceilings = now.room.devices if on_device else now.room.host
    shortfall = (wanted or 0) - min((ceiling.headroom for ceiling in ceilings), default=0)
    rises = {name: trend.rise for name, trend in now.trends.items()}
    in_use = max(onset.rise(signal), rises.get(signal, 0))
    grown = in_use if on_device else max(in_use, rises.get("host_anon", 0))
    cached = sample.get("device_reserved", 0) - sample.get("device_allocated", 0)
    notes = [f"the allocation that failed was {size(wanted)}"] if wanted else []
    notes += held
    if not on_device and _is_splintered(sample, in_use, wanted):
        cause, title = "fragmentation", "out of memory because the host's heap is fragmented"
        fix = "keep Python numbers in place of many small tensors, or set MALLOC_MMAP_THRESHOLD_=65536"
        notes.insert(0, f"{size(sample['heap_free'])} of the heap is free, in pieces that are all too small")
    elif grown >= max(_LEAST_LEAKED, shortfall):
        notes.insert(0, f"{'device' if on_device else 'host'} memory had grown steadily, by {size(grown)}")
        leak = max(filter(_goes_on, leaks), key=lambda finding: finding.bytes_per_step or 0, default=None)
        if leak is not None:
            title = f"out of memory because of a leak: {leak.title}"
            return replace(leak, title=title, notes=(*leak.notes, *notes), steps_to_oom=None, minutes_to_oom=None)
        cause, title = "unknown", "out of memory because of a leak, which came too fast to be traced"
        fix = "it is probably in the largest holders below; or run with a smaller batch, which gives the search time"
    elif on_device and wanted is not None and cached >= wanted:
        cause, title = "fragmentation", "out of memory because of fragmentation"
        fix = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes"
        notes.insert(0, f"{size(cached)} is reserved but free, in pieces that are all too small")
    else:
        cause, title = "step-too-large", "out of memory because one step is too large; growth does not explain it"
        fix = "use a smaller batch, gradient accumulation, activation checkpointing or mixed precision"
    identity = fingerprint(cause, signal)
    return Finding(cause, signal, title, identity, created_at=_failed_line(error), fix=fix, notes=tuple(notes))


def _is_splintered(sample: Sample, grown: float, wanted: float | None) -> bool:
    """The heap has ample room for the request, and what is in use has not been growing."""
    free = sample.get("heap_free", 0)
    return wanted is not None and free >= max(4 * wanted, 4 * _LEAST_LEAKED, 20 * grown)


def _goes_on(finding: Finding) -> bool:
    return not (finding.mitigation and finding.mitigation.cured)


def _failed_line(error: BaseException) -> Site | None:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((site(file, line) for file, line in reversed(lines) if is_user_file(file)), None)
