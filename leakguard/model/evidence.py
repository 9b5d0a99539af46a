"""What is known about the run at one moment, and the rule for when growth has gone on long enough to report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from leakguard.inspect.heap.roots import Path
from leakguard.judge.trend import FLOORS, Trend, floor_rate, is_still_rising
from leakguard.model.finding import Finding
from leakguard.model.sample import Room
from leakguard.model.series import Series
from leakguard.probes.clock import Clock

LONG = 1000
"""Steps after which growth in a loop with no epochs is no longer taken for a buffer filling."""
VERY_LONG = 20_000
_FITS = 0.8


@dataclass(frozen=True)
class Target:
    """Where a mitigation finds what is leaking."""

    paths: tuple[Path, ...]
    spent: bool
    """A backward pass has freed some of its graphs."""
    cycle: str | None = None
    name: str = ""
    """For a cycle through a Function: that Function."""


@dataclass(frozen=True)
class Lead:
    """A finding in the making."""

    finding: Finding
    due: bool
    """The guard's own judgement says to report it now."""
    families: frozenset[str]
    """The resources that it uses up."""
    holders: tuple[str, ...] = ()
    target: Target | None = None
    maybe_garbage: bool = False
    """A collection has to show that it is more than garbage before it is reported."""
    wants_trace: bool = False
    keeps_tensors: bool = False
    held_bytes: float = 0
    """At the latest census."""
    is_filling: bool = False
    """It shows a bound, and cannot have reached it yet."""
    signal: str = ""
    """For growth with no holder: the signal that it was seen in, public or not."""


@dataclass(frozen=True)
class Growth:
    signal: str
    since: int
    seen_at: int
    """When it was last measured."""
    evenness: float
    rates: Mapping[str, float]
    """Bytes a step by place."""
    long: int | None = None
    """The steps after which it is reported whatever the epochs, if not the usual."""


@dataclass(frozen=True)
class Situation:
    clock: Clock
    trends: Mapping[str, Trend]
    history: Mapping[str, Series]
    room: Room
    closing: bool = False
    stair: int = -1
    """The step at which memory last went up at once and stayed there."""

    def rate(self, signal: str, since: int) -> float:
        return floor_rate(self.history.get(signal), since) or 0.0

    def confirms(self, signal: str, since: int) -> bool:
        return signal in self.trends or self.rate(signal, since) > FLOORS[signal].per_step

    def fits(self, rates: Mapping[str, float], steps: float) -> bool:
        """Whether there is room for that many more steps of growth."""
        return all(rate * steps < _FITS * self.room.headroom(place) for place, rate in rates.items())

    def has_gone_on(self, growth: Growth) -> bool:
        """Whether growth with no known bound threatens the limit, has outlived epochs, or has run long."""
        age = growth.seen_at - growth.since
        ends = self.clock.epoch_ends(growth.since, growth.seen_at)
        if growth.evenness < 0.6:
            return False
        if self._threatens(growth, age, ends):
            return True
        if self.closing:
            return age >= 24 and is_still_rising(self.history[growth.signal], growth.since)
        if growth.evenness < 0.8:
            return False
        began = min(growth.since, self.trends[growth.signal].since if growth.signal in self.trends else growth.since)
        if ends >= 2 and self.clock.epoch_ends(began, growth.seen_at) >= 3 and growth.seen_at - began >= 120:
            return True
        has_epochs = self.clock.epoch_length is not None or self.clock.epoch_began > 0
        return age >= (growth.long or (VERY_LONG if has_epochs and ends < 2 else LONG))

    def _threatens(self, growth: Growth, age: int, ends: int) -> bool:
        left = self.clock.steps_left_in_epoch()
        if left is None or ends:
            return not self.fits(growth.rates, 3 * age)
        # The epoch's end may empty it, if memory lasts until then. A short burst says little about a long epoch.
        return not self.fits(growth.rates, min(left, 20 * age))
