"""Why a run ran out of memory: a leak, fragmentation, or a step that was simply too large."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from dataclasses import replace

from leakguard.detect.series import Series
from leakguard.detect.trend import FLOORS, find_trend
from leakguard.diagnose.census import Census
from leakguard.diagnose.edges import traceback_frames
from leakguard.diagnose.frames import scope_name, variables
from leakguard.diagnose.quiet import hands_off
from leakguard.diagnose.roots import Path, Root, Roots
from leakguard.diagnose.situation import Situation
from leakguard.diagnose.source import site
from leakguard.diagnose.usercode import is_user_file
from leakguard.finding import Finding, Site, fingerprint
from leakguard.sample import GIB, KIB, MIB, Sample
from leakguard.wording import holdings, size

_REQUEST = re.compile(r"(?:tried|unable) to allocate ([\d.]+) (bytes|[KMG]i?B)", re.IGNORECASE)
_ON_DEVICE = re.compile(r"CUDA|HIP|MPS|XPU|CUBLAS|CUDNN")
_LEAST_LEAKED = 16 * MIB
_HOST_SIGNALS, _DEVICE_SIGNALS = ("host_heap", "host_anon"), ("device_allocated",)


class Onset:
    """Memory after each of the first steps: a fast leak ends the run before warm-up does."""

    def __init__(self) -> None:
        self._history = {"host_heap": Series(), "device_allocated": Series()}

    def add(self, step: int, host: float, device: float) -> None:
        self._history["host_heap"].add(step, host)
        self._history["device_allocated"].add(step, device)

    def rise(self, signal: str, step: int) -> float:
        """Steady growth that went on until `step`."""
        series = self._history[signal]
        trend = find_trend(series, FLOORS[signal], least_steps=3) if series.steps[-1:] == [step] else None
        return trend.rise if trend else 0


def requested_bytes(error: BaseException) -> float | None:
    match = _REQUEST.search(str(error))
    return float(match[1]) * {"b": 1, "k": KIB, "m": MIB, "g": GIB}[match[2][0].lower()] if match else None


def largest_holders(error: BaseException, roots: Roots) -> str:
    """The frames of the failed step have ended, but its error still holds their variables."""
    with hands_off():
        frames = [frame for frame in traceback_frames(error, 256)[0] if is_user_file(frame.f_code.co_filename)]
        ended = [
            Root(Path(n, scope_name(f.f_code)), [v]) for f in frames for n, v in variables(f).items() if v is not error
        ]
        found = {
            root.path: root
            for root in reversed([*roots.collect(), *ended])
            if root.objects[:1] and root.objects[0] is not error
        }
        census = Census().count(reversed(found.values())).count([Root(Path("the failed step's temporaries"), [error])])
        return holdings((str(path), sizes) for path, sizes in census.largest())


def explain(
    error: BaseException, now: Situation, onset: Onset, sample: Sample, leaks: Sequence[Finding], holders: str | None
) -> Finding:
    """`leaks` are the findings and leads so far; `sample` was taken after the error."""
    on_device = bool(_ON_DEVICE.search(str(error)))
    signal = "device_allocated" if on_device else "host_heap"
    wanted = requested_bytes(error)
    ceilings = now.room.devices if on_device else now.room.host
    shortfall = (wanted or 0) - min((ceiling.headroom for ceiling in ceilings), default=0)
    rises = [now.trends[name].rise for name in (_DEVICE_SIGNALS if on_device else _HOST_SIGNALS) if name in now.trends]
    grown = max([onset.rise(signal, now.clock.step), *rises])
    cached = sample.get("device_reserved", 0) - sample.get("device_allocated", 0)
    notes = [f"the allocation that failed was {size(wanted)}"] if wanted else []
    notes += [f"largest holders: {holders}"] * bool(holders)
    if grown >= max(_LEAST_LEAKED, shortfall):
        notes.insert(0, f"{'device' if on_device else 'host'} memory had grown steadily, by {size(grown)}")
        leak = max(leaks, key=lambda finding: finding.bytes_per_step or 0, default=None)
        if leak is not None:
            title = f"out of memory because of a leak: {leak.title}"
            return replace(leak, title=title, notes=(*leak.notes, *notes), steps_to_oom=None, minutes_to_oom=None)
        cause, title = "unknown", "out of memory because of a leak, whose holder was not found in time"
        fix = "look at the largest holders, or run with a smaller batch, which gives the search time"
    elif on_device and wanted is not None and cached >= wanted:
        cause, title = "fragmentation", "out of memory because of fragmentation"
        fix = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes"
        notes.insert(0, f"{size(cached)} is reserved but free, in pieces that are all too small")
    else:
        cause, title = "step-too-large", "out of memory because one step is too large; growth does not explain it"
        fix = "use a smaller batch, gradient accumulation, activation checkpointing or mixed precision"
    identity = fingerprint(cause, signal)
    return Finding(cause, signal, title, identity, created_at=_failed_line(error), fix=fix, notes=tuple(notes))


def _failed_line(error: BaseException) -> Site | None:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((site(file, line) for file, line in reversed(lines) if is_user_file(file)), None)
