"""Decides when to take a census, trace or collect, within a time budget, and gives the leads so far."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from leakguard.diagnose import garbage, held, unheld, workers
from leakguard.diagnose.roots import Named
from leakguard.diagnose.searcher import Searcher
from leakguard.diagnose.situation import Lead, Situation
from leakguard.diagnose.suspects import Suspect
from leakguard.diagnose.tracing import Trace
from leakguard.probes.autograd import HeldGraph
from leakguard.probes.clock import Clock
from leakguard.probes.sampler import Sampler

_FIRST_GAP = 8
_CREDIT_SECONDS = 2.5  # spent freely; after that, diagnosis earns a share of the run's time
_EARNED_SHARE = 0.012
_IDLE_SHARE = 0.004  # what censuses cost once the gaps between them have stopped growing
_EPOCH_CENSUSES = 6
_MOST_TRACES = 3
_NEVER = 2**62


class Investigation:
    def __init__(
        self, named: Named, clock: Clock, sampler: Sampler, own_memory: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._own_memory = own_memory
        self.searcher = Searcher(named, clock)
        self.clues = unheld.Clues()
        self.due = _NEVER
        """The step at which it wants to be advanced again."""
        self._clock, self._sampler = clock, sampler
        self._trace: Trace | None = None
        self._collection = garbage.Collection()
        self._backlog: Lead | None = None
        self._fastest: dict[str, float] = {}
        self._gap = float(_FIRST_GAP)
        self._hurry_until = -1
        self._census_step, self._next_census = -1, 0
        self._censuses = self._wide_censuses = self._epoch_censuses = 0
        self._credit, self._credited_at = _CREDIT_SECONDS, clock.now

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None

    @property
    def is_open(self) -> bool:
        return self._censuses > 0

    def hurry(self, steps: int) -> None:
        """Spare no cost for a few steps: someone is waiting for a name."""
        self._hurry_until = self._clock.step + steps
        self._next_census = self._clock.step

    def advance(self, now: Situation) -> list[Lead] | None:
        """Do the next piece of work, if any is due. Returns the leads, unless it is in the middle of something."""
        started = time.thread_time()
        self._credit = min(_CREDIT_SECONDS, self._credit + _EARNED_SHARE * (self._clock.now - self._credited_at))
        self._credited_at = self._clock.now
        leads = self._conclude(now) if now.closing else self._work(now)
        self._credit -= time.thread_time() - started
        return leads

    def retrace(self) -> None:
        """Validation or an epoch's end begins: watch the holders that did not change during training steps."""
        waiting = [
            s for s in self._worth_tracing() if 0 < s.traces < _MOST_TRACES and s.path.labels and not s.stored_at
        ]
        if waiting and self._trace is None:
            self._trace = Trace([s for s in waiting if not s.unreached], None, self.searcher.roots, self._sampler)
            self.due = self._clock.step + 1

    def side_step(self) -> None:
        """A validation batch has ended."""
        if self._trace is not None and self._trace.step():
            self._trace.finish(self.clues)
            self._trace = None

    def close(self) -> None:
        self.due = _NEVER
        if self._trace is not None:
            self._trace.abandon()
            self._trace = None

    def _work(self, now: Situation) -> list[Lead] | None:
        step, hurried = self._clock.step, self._clock.step <= self._hurry_until
        self.due = step + 1
        if self._trace is not None:
            if not self._trace.step() and step != self._hurry_until:
                return None
            self._end_trace(now)
        elif self.searcher.strays and (self._credit > 0 or hurried):
            with self._own_memory():
                found = self.searcher.name_strays()
            if found:
                self._gap, self._next_census, self._wide_censuses = _FIRST_GAP, step + 1, 0
            return None
        elif self._census_is_due(now) and (self._credit > 0 or hurried):
            self._census(now)
        leads = self._leads(now)
        if step != self._hurry_until and self._begin_trace(leads):
            return None
        doubted = [lead for lead in leads if lead.due and lead.maybe_garbage]
        if doubted and step > self._census_step > self._collection.step - 1 and self._credit > -1:
            self._collect(doubted, now)
            self._next_census = step + 1
        elif not (self.searcher.strays or (doubted and step == self._census_step)):
            self.due = self._next_census if now.trends and self._next_census > step else _NEVER
        if not now.trends and self._censuses and step > self._census_step + max(200, 2 * self._gap):
            with self._own_memory():
                self.searcher.rest()
        return leads

    def _conclude(self, now: Situation) -> list[Lead]:
        if not self._censuses or not (now.trends or any(map(held.matters, self.searcher.docket.growing()))):
            return self._leads(now)
        if self._trace is not None:
            self._end_trace(now)
        else:
            self._census(now)
        leads = self._leads(now)
        if doubted := [lead for lead in leads if lead.due and lead.maybe_garbage]:
            self._collect(doubted, now)
            self._census(now)
            leads = self._leads(now)
        return leads

    def _census_is_due(self, now: Situation) -> bool:
        step = self._clock.step
        if step <= self._hurry_until:
            return True
        for signal, trend in now.trends.items():
            if trend.rate > 2 * self._fastest.get(signal, 0):  # new growth, whatever is known about the old
                self._fastest[signal] = trend.rate
                self._gap, self._next_census = _FIRST_GAP, min(self._next_census, self._census_step + _FIRST_GAP)
        if not now.trends or step < self._census_step + _FIRST_GAP // 2:
            return False
        if step < self._next_census and self._epoch_censuses < _EPOCH_CENSUSES:
            crossed = self._clock.epoch_ends(self._census_step, step) > 0
            self._epoch_censuses += crossed
            return crossed
        return step >= self._next_census

    def _census(self, now: Situation) -> None:
        started, step = time.thread_time(), self._clock.step
        docket = self.searcher.docket
        wide = self._censuses >= 2 and self._balance(now, reached_only=True).is_open
        known = sum(map(held.matters, docket.suspects.values()))
        with self._own_memory():
            new = self.searcher.census(wide, "worker_memory" in now.trends)
        self._censuses += 1
        self._wide_censuses = self._wide_censuses + 1 if wide else 0
        self.clues.searched_all = self.searcher.finished
        if (new and known == 0 and self._censuses < 24) or self._wide_censuses == 1 or (new and self._gap > 64):
            self._gap = _FIRST_GAP if self._gap <= 64 or not new else self._gap / 2
        self._census_step, self._next_census = step, step + int(self._gap)
        longest = (time.thread_time() - started) / (_IDLE_SHARE * max(self._clock.step_seconds, 1e-4))
        self._gap = min(self._gap * 1.5, max(100.0, longest))
        self._sampler.nodes.held = [
            HeldGraph(suspect.since, suspect.nodes_per_step, suspect.origin)
            for suspect in held.distinct_graphs(docket.growing())
            if suspect.origin is not None
        ]

    def _worth_tracing(self) -> list[Suspect]:
        growing = list(self.searcher.docket.growing())
        pins = unheld.splinters(growing) if "host_anon" in self._fastest else None
        worth = [s for s in growing if s.profile and (held.matters(s) or s is pins) and s.usual_peak is None]
        return sorted(worth, key=lambda suspect: -suspect.bytes_per_step)

    def _begin_trace(self, leads: list[Lead]) -> bool:
        suspects = [suspect for suspect in self._worth_tracing() if not suspect.traces]
        nameless = next((lead for lead in leads if lead.wants_trace), None)
        if suspects or nameless:
            self._trace = Trace(suspects, nameless, self.searcher.roots, self._sampler)
        return self._trace is not None

    def _end_trace(self, now: Situation) -> None:
        assert self._trace is not None
        trace, self._trace = self._trace, None
        trace.finish(self.clues)
        self._census(now)
        trace.name_makers()

    def _collect(self, doubted: list[Lead], now: Situation) -> None:
        self._collection = garbage.collect(self._clock.step, self._sampler)
        self._backlog = garbage.backlog(self._collection, doubted, now)

    def _balance(self, now: Situation, reached_only: bool = False) -> unheld.Balance:
        return unheld.Balance([s for s in self.searcher.docket.growing() if not (reached_only and s.unreached)], now)

    def _leads(self, now: Situation) -> list[Lead]:
        balance, reached = self._balance(now), self._balance(now, reached_only=True)
        suspects = balance.suspects if reached.is_open else [s for s in balance.suspects if not s.unreached or s.traces]
        leads = held.leads(suspects, now, balance.host, self._collection.step)
        self.clues.driver_is_ours = self._sampler.nvml.per_process or "device_reserved" not in now.history
        self.clues.device = next((ceiling.name for ceiling in now.room.devices), "device")
        searched = self._wide_censuses >= 3 and not self.searcher.strays
        for lead in unheld.leads(balance, self.clues):
            if lead.maybe_garbage and lead.signal != "device_driver" and not searched:
                lead = replace(lead, due=False, wants_trace=False)
            leads.append(
                replace(lead, maybe_garbage=lead.maybe_garbage and not garbage.outlived(lead, self._collection, now))
            )
        if self.searcher.loaders is not None and (lead := workers.lead(self.searcher.loaders, now)):  # type: ignore[assignment]
            leads.append(lead)
        return leads + [self._backlog] * (self._backlog is not None)  # type: ignore[operator]
