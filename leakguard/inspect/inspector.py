"""Takes censuses: of the user's variables and, when those do not explain the growth, of everything else."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from leakguard.inspect.growth import Docket
from leakguard.inspect.heap import unreachable
from leakguard.inspect.heap.census import Census
from leakguard.inspect.heap.edges import TRACEBACK
from leakguard.inspect.heap.libraries import Scan, Strays
from leakguard.inspect.heap.roots import Named, Path, Roots
from leakguard.inspect.ledger import Ledger
from leakguard.inspect.quiet import hands_off
from leakguard.inspect.source import cycles, loaders
from leakguard.inspect.source import hints as profile
from leakguard.inspect.source import statements as source
from leakguard.model.holder import Shape, Suspect
from leakguard.probes.clock import Clock

_MOST_ADOPTED = 32
_MOST_PROFILES = 16


class Searcher:
    def __init__(self, named: Named, clock: Clock) -> None:
        self.roots = Roots(named)
        self.docket = Docket(clock)
        self.loaders: loaders.Loaders | None = None
        self.finished = True
        """Whether the latest census saw everything."""
        self.largest: list[tuple[str, dict[str, float]]] = []
        self.strays = Strays()
        self.ledger = Ledger()
        self._clock = clock

    def census(self, wide: bool, of_loaders: bool) -> list[Suspect]:
        """Returns the new suspects."""
        with hands_off():
            census = Census().count(self.roots.collect())
            self.largest = [(str(path), sizes) for path, sizes in census.largest()]
            self.ledger.enter(self._clock.step, census)
            self.finished = census.finished and not (wide and unreachable.heap_is_too_large())
            wide = wide and self.finished
            if wide:
                for roots in unreachable.unreached(census.seen):
                    census.count(roots)
            if of_loaders and self.loaders is None:
                self.loaders = loaders.inspect(census.loaders)
            new = self.docket.update(census, wide)
            self._describe(self.docket.growing(), census)
            source.forget()
            return new

    def scan_libraries(self, scan: Scan, step: int) -> bool:
        """Do the scan's next part. Says whether that was the last."""
        with hands_off():
            if not scan.finished:
                scan.advance()
                return False
            self.strays.compare(scan, step, Census().count(self.roots.collect()).seen)
            return True

    def adopt_strays(self) -> bool:
        """Make roots of the libraries' growing containers. Says whether there were any."""
        with hands_off():
            paths = [path for path in self.strays.name() if path not in self.roots.adopted]
        paths = paths[: _MOST_ADOPTED - len(self.roots.adopted)]
        self.roots.adopted += paths
        return bool(paths)

    def rest(self) -> None:
        """Give back the memory of the last census."""
        self.docket.forget_census()
        self.strays, self.ledger = Strays(), Ledger()

    def _describe(self, suspects: Iterable[Suspect], census: Census) -> None:
        waiting = [s for s in suspects if s.established and s.profile is None and s.path in census.branches]
        for suspect in sorted(waiting, key=lambda each: -each.bytes_per_step)[:_MOST_PROFILES]:
            described = (cycles if suspect.unreached else profile).describe(suspect.path, census)
            suspect.profile = replace(described, value=suspect.latest.value, targets=_targets(suspect, census))


def _targets(suspect: Suspect, census: Census) -> tuple[Path, ...]:
    if suspect.shape is Shape.CHAIN:
        return (suspect.path,)
    below = census.below(suspect.path)
    errors = [b.path.upto(len(b.path.labels) - 1) for b in below if b.path.labels[-1:] == (TRACEBACK,)]
    return tuple(errors or [branch.path for branch in below if branch.heads])[:_MOST_PROFILES]
