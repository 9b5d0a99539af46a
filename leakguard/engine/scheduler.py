"""When the next census is due: soon while something is new, ever later while nothing is, and within a budget."""

from __future__ import annotations

from collections.abc import Mapping

from leakguard.judge.trend import Trend
from leakguard.model.evidence import Situation
from leakguard.probes.clock import Clock

FIRST_GAP = 8
_FIRST_CREDIT_SECONDS = 8.0  # enough for the longest search on a slow machine
_CREDIT_SECONDS = 3.0  # the most that diagnosis saves up after that, from its share of the run's time
_EARNED_SHARE = 0.012
_IDLE_SHARE = 0.003  # what censuses cost once the gaps between them have stopped growing
_EPOCH_CENSUSES = _STAIR_CENSUSES = 6
_EPOCHS_TO_SETTLE = 3
_SETTLED_STEPS = 100
_EAGER_CENSUSES = 24
_LEAST_SPURT = 64  # steps
_EXACT = ("host_heap", "device_allocated", "python_blocks")
_LAGGING = ("host_anon", "host_rss")  # they show the heap's growth only once its free space is used up


class Schedule:
    def __init__(self, clock: Clock) -> None:
        self.censuses = 0
        self.last_census, self.next_census = -1, 0
        self.fastest: dict[str, float] = {}
        """By signal, the rate at which it last counted as new growth."""
        self.hurry_until = -1
        self._clock = clock
        self._gap = float(FIRST_GAP)
        self._epoch_censuses = self._stair_censuses = 0
        self._news_at = 0
        self._spurts: dict[str, float] = {}
        self._credit, self._credited_at = _FIRST_CREDIT_SECONDS, clock.now

    @property
    def can_pay(self) -> bool:
        earned = _EARNED_SHARE * (self._clock.now - self._credited_at)
        self._credit = max(self._credit, min(_CREDIT_SECONDS, self._credit + earned))
        self._credited_at = self._clock.now
        return self._credit > 0 or self._clock.step <= self.hurry_until

    @property
    def is_stale(self) -> bool:
        """Whether the last census is too old to be worth its memory. The next stair may be an epoch away."""
        return (
            self.censuses > 0
            and not self.follows_stairs
            and self._clock.step > self.last_census + max(200, 2 * self._gap)
        )

    @property
    def follows_stairs(self) -> bool:
        return 0 < self._stair_censuses < _STAIR_CENSUSES

    @property
    def is_settled(self) -> bool:
        """Whether censuses have long found only the known holders."""
        return self.last_census - self._news_at > _SETTLED_STEPS

    def pay(self, seconds: float) -> None:
        self._credit -= seconds

    def soon(self, steps: int = FIRST_GAP) -> None:
        self._gap = FIRST_GAP
        self.next_census = min(self.next_census, max(self._clock.step, self.last_census + steps))

    def note_growth(self, trends: Mapping[str, Trend], now: Situation, is_explained: bool) -> None:
        """New growth brings the next census forward, whatever is known about the old."""
        for signal, trend in trends.items():
            if trend.rate > 2 * self.fastest.get(signal, 0):
                self.fastest[signal] = trend.rate
                if not (is_explained and signal in _LAGGING):
                    self.soon()
            # A long trend is slow to show a second leak that has joined the first.
            if self.is_settled and signal in _EXACT and self._clock.step - self.last_census >= _LEAST_SPURT:
                lately = now.rate(signal, self.last_census)
                if lately > 2 * max(self.fastest[signal], self._spurts.get(signal, 0)):
                    self._spurts[signal], self._news_at = lately, self._clock.step
                    self.soon()

    def census_is_due(self, trends: Mapping[str, Trend], stair: int) -> bool:
        step = self._clock.step
        if step <= self.hurry_until:
            return step > self.last_census
        if stair > self.last_census and self._stair_censuses < _STAIR_CENSUSES and self.can_pay:
            self._stair_censuses += 1
            return True
        if not trends or step >= self.next_census:
            return bool(trends)
        if self._clock.epoch_ends(self._news_at, self.last_census) >= _EPOCHS_TO_SETTLE:
            return False
        # Growth by epochs shows only between censuses on either side of an epoch's end.
        crossed = step >= self.last_census + FIRST_GAP and self._clock.epoch_ends(self.last_census, step) > 0
        self._epoch_censuses += crossed
        return crossed and self._epoch_censuses <= _EPOCH_CENSUSES

    def took_census(self, seconds: float, unconfirmed: bool, nothing_new: bool) -> None:
        """`unconfirmed`: something has grown once, and the next census will tell whether it goes on.

        `nothing_new`: the holders are those already known, and they account for the growth.
        """
        self.censuses += 1
        self.last_census = step = self._clock.step
        if unconfirmed or not nothing_new:
            self._news_at = step
        if unconfirmed:
            self._gap = FIRST_GAP if self.censuses < _EAGER_CENSUSES else max(FIRST_GAP, self._gap / 2)
        longest = max(_SETTLED_STEPS, self._clock.steps_to_pay(seconds, _IDLE_SHARE, least_step=1e-4))
        if self.is_settled:  # also when a noisy signal has just looked like new growth
            self._gap = min(step - self._news_at, longest)
        self.next_census = step + int(self._gap)
        self._gap = min(self._gap * 1.5, longest)
