"""The memory of this process's multiprocessing children, which are usually DataLoader workers.

A forked worker's anonymous RSS includes every page it inherited. Its private memory is that less the pages it
still shares, and only a walk of its page tables (`smaps_rollup`, milliseconds) finds those. Workers started
together inherit the same pages and treat them alike, so one of each cohort is walked on behalf of the rest.
"""

import multiprocessing.process
import os
import re
from dataclasses import dataclass

import psutil

from leakguard.model.sample import KIB, MIB, Sample
from leakguard.probes import procfs
from leakguard.probes.host import portable_memory

_SMAPS_FIELD = re.compile(rb"\n(Anonymous|Pss_Anon|Private_Dirty|Shared_Dirty): +(\d+)")
_COHORT_TICKS = 50  # This is half a second, since a loader starts its workers back to back.
_COHORT_SIZE_RATIO = 1.25
_WORTH_A_WALK = 8 * MIB  # This is a quarter of the least copying that is reported.
_MINOR_FAULTS, _START_TICKS = 7, 19


@dataclass
class _Cohort:
    """Workers that seem to belong to one loader. The first one stands for all."""

    pids: list[int]
    shared_bytes: float = 0.0
    measured_pid: int | None = None
    first_faults: int = 0
    """That worker had this many page faults when it was first walked."""

    def may_have_copied(self) -> bool:
        """Copying a page takes a fault, and faults are cheap to count."""
        faults = _stat(self.pids[0], _MINOR_FAULTS)
        return not faults or (faults - self.first_faults) * procfs.PAGE_BYTES * len(self.pids) >= _WORTH_A_WALK


def _children() -> dict[int, str]:
    """The start method of each child by pid. `active_children()` would reap the ones that have ended."""
    methods = {}
    for child in tuple(multiprocessing.process._children):  # type: ignore[attr-defined]
        popen = child._popen
        # After a bare os.fork() the set still lists the parent's children.
        if popen is not None and popen.returncode is None and child._parent_pid == os.getpid():
            methods[popen.pid] = getattr(popen, "method", "spawn")
    return methods


def _anon_bytes(pid: int, has_proc: bool) -> int:
    """The result is 0 if the process has ended, whether or not it has been reaped."""
    if has_proc:
        text = procfs.read_if_present(f"/proc/{pid}/statm")
        if text and text.split()[2] == b"0":
            # Python always maps files. gVisor shows no shared pages all the same, and only its smaps tells them apart.
            return _smaps_sizes(pid).get(b"Anonymous") or procfs.Statm.parse(text).anon
        return procfs.Statm.parse(text).anon if text else 0
    try:
        return portable_memory(pid)[1]
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return 0


def _stat(pid: int, field: int) -> int:
    """Fields count from the one after the command's name. It is 0 if the process is gone or a sandbox hides it."""
    fields = procfs.read_if_present(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[field]) if fields else 0


def _smaps_sizes(pid: int) -> dict[bytes, int]:
    """Bytes by field, summed over the process's mappings."""
    text = procfs.read_if_present(f"/proc/{pid}/smaps_rollup") or procfs.read_if_present(f"/proc/{pid}/smaps")
    sizes: dict[bytes, int] = {}
    for name, kib in _SMAPS_FIELD.findall(text):
        sizes[name] = sizes.get(name, 0) + int(kib) * KIB
    return sizes


def _shared_bytes(pid: int, siblings: int) -> float | None:
    """The anonymous memory that a worker still shares, given how many were forked from its parent."""
    sizes = _smaps_sizes(pid)
    if not (anon := sizes.get(b"Anonymous")):
        return None
    if b"Pss_Anon" in sizes:
        # A page shared by the parent and n workers counts 1/(n+1) towards Pss_Anon and a private one counts in
        # full. Unlike Private_Dirty, this is not moved by batches in shared memory or by newly written files.
        # It comes out too high where further processes share the pages, and Shared_Dirty then bounds it.
        return min(anon, (anon - sizes[b"Pss_Anon"]) * (siblings + 1) / siblings, sizes.get(b"Shared_Dirty", anon))
    return max(0, anon - sizes[b"Private_Dirty"])  # Linux has no Pss_Anon before 5.3.


def _new_cohorts(pids: set[int], methods: dict[int, str], anon: dict[int, int]) -> list[_Cohort]:
    """Split newly seen workers wherever the start method, start time or size suggests another loader."""
    cohorts: list[_Cohort] = []
    last_ticks = last_pid = 0
    for ticks, pid in sorted((_stat(pid, _START_TICKS), pid) for pid in pids):
        if (
            cohorts
            and methods[pid] == methods[last_pid]
            and ticks - last_ticks <= _COHORT_TICKS
            and 1 / _COHORT_SIZE_RATIO <= anon[pid] / anon[last_pid] <= _COHORT_SIZE_RATIO
        ):
            cohorts[-1].pids.append(pid)
        else:
            cohorts.append(_Cohort([pid]))
        last_ticks, last_pid = ticks, pid
    return cohorts


class WorkersProbe:
    """Totals over the live workers, and nothing when there are none.

    `worker_memory` is private memory: it rises with a cache and with copy-on-read. `worker_anon` is anonymous RSS:
    it rises with a cache only. `worker_identity` changes when the set of workers does.
    """

    def __init__(self) -> None:
        self._has_proc = os.path.exists(procfs.OWN_STATM)
        self._cohorts: list[_Cohort] = []
        self._cursor = 0

    def read(self) -> Sample:
        methods = _children()
        anon = {pid: size for pid in methods if (size := _anon_bytes(pid, self._has_proc)) > 0}
        if not anon:
            self._cohorts = []
            return {}
        sample: Sample = {
            "worker_anon": sum(anon.values()),
            "worker_count": len(anon),
            "worker_identity": hash(tuple(sorted(anon))) % 2**53,  # It is then exact as a float.
        }
        # A spawned worker inherits nothing, so it needs no walk.
        forked = {pid: methods[pid] for pid in anon if self._has_proc and methods[pid] != "spawn"}
        self._regroup(forked, anon)
        if self._measure(forked):
            shared = sum(min(anon[pid], cohort.shared_bytes) for cohort in self._cohorts for pid in cohort.pids)
            sample["worker_memory"] = sample["worker_anon"] - shared
        return sample

    def _regroup(self, forked: dict[int, str], anon: dict[int, int]) -> None:
        new = set(forked)
        for cohort in self._cohorts:
            cohort.pids = [pid for pid in cohort.pids if pid in forked]
            new.difference_update(cohort.pids)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.pids] + _new_cohorts(new, forked, anon)

    def _measure(self, forked: dict[int, str]) -> bool:
        """Walk the cohorts not yet measured, or else the next in turn. Return false if a worker ended meanwhile."""
        if not self._cohorts:
            return True
        self._cursor = (self._cursor + 1) % len(self._cohorts)
        unmeasured = [cohort for cohort in self._cohorts if cohort.measured_pid != cohort.pids[0]]
        for cohort in unmeasured or filter(_Cohort.may_have_copied, [self._cohorts[self._cursor]]):
            pid = cohort.pids[0]
            shared = _shared_bytes(pid, siblings=list(forked.values()).count(forked[pid]))
            if shared is None:
                return False
            if cohort.measured_pid != pid:
                cohort.measured_pid, cohort.first_faults = pid, _stat(pid, _MINOR_FAULTS)
            cohort.shared_bytes = shared
        return True

    def close(self) -> None:
        self._cohorts = []
