"""Runs the searches, traces and collections that the growth calls for, one pause a step, and gives the leads."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from leakguard.engine.sampler import Sampler
from leakguard.engine.scheduler import Schedule
from leakguard.inspect.heap.libraries import Scan
from leakguard.inspect.heap.roots import Named
from leakguard.inspect.inspector import Searcher
from leakguard.inspect.lines.trace import Trace
from leakguard.inspect.quiet import hands_off
from leakguard.judge import garbage, workers
from leakguard.judge import holders as held
from leakguard.judge import no_holder as unheld
from leakguard.judge.trend import Trend
from leakguard.judge.unexplained import Balance
from leakguard.model.evidence import Lead, Situation
from leakguard.model.holder import Suspect
from leakguard.probes.autograd import HeldGraph
from leakguard.probes.clock import NEVER, Clock

OwnMemory = Callable[[], contextlib.AbstractContextManager[None]]

_MOST_TRACES = 3
_TO_ESTABLISH = 3  # censuses


class Investigation:
    """`own_memory` wraps whatever allocates, so that the guard does not take itself for a leak."""

    def __init__(self, named: Named, clock: Clock, sampler: Sampler, own_memory: OwnMemory) -> None:
        self.searcher = Searcher(named, clock)
        self.clues = unheld.Clues()
        self.due = NEVER
        """The step at which it wants to be advanced again."""
        self._clock, self._sampler, self._own_memory = clock, sampler, own_memory
        self._schedule = Schedule(clock)
        self._trace: Trace | None = None
        self._collections = deque([garbage.Collection()], maxlen=64)
        self._backlog: list[Lead] = []
        self._wide_censuses = 0
        self._since_adoption = _TO_ESTABLISH
        self._adopted_show_by = 0  # containers that grew slowly before they were adopted take as long again
        self._scan: Scan | None = None

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None

    @property
    def is_open(self) -> bool:
        return self._schedule.censuses > 0

    def hurry(self, until: int) -> None:
        """Spare no cost up to that step: someone is waiting for a name."""
        self._schedule.hurry_until = until

    def advance(self, now: Situation) -> list[Lead] | None:
        """Do the next piece of work, if any is due. Returns the leads, unless it is in the middle of something."""
        started = time.thread_time()
        self._sampler.suspect(bool(now.trends.keys() - {"hooks_made"}))
        leads = self._conclude(now) if now.closing else self._work(now)
        self._schedule.pay(time.thread_time() - started)
        return leads

    def retrace(self) -> None:
        """Validation or an epoch's end begins: watch the holders that did not change during training steps."""
        unseen = [s for s in self._worth_tracing() if s.path.labels and not s.unreached and s.stored_at is None]
        waiting = [suspect for suspect in unseen if 0 < suspect.traces < _MOST_TRACES]
        if waiting and self._trace is None:
            self._trace = Trace(waiting, None, self.searcher.roots, self._sampler)
            self.due = self._clock.step + 1

    def side_step(self) -> None:
        """A validation batch has ended."""
        if self._trace is not None and self._trace.step():
            self._trace.finish(self.clues)
            self._trace = None

    def close(self) -> None:
        self.due = NEVER
        if self._trace is not None:
            self._trace.abandon()
            self._trace = None

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """A collection in here would be booked to the guard, and the user's garbage would seem to live on."""
        with hands_off(), self._own_memory():
            yield

    def _work(self, now: Situation) -> list[Lead] | None:
        step, schedule = self._clock.step, self._schedule
        deadline = step == schedule.hurry_until
        self.due = step + 1
        if self._trace is not None:
            if not self._trace.step() and not deadline:
                return None
            self._end_trace(now)
        elif (self._scan or self.searcher.strays.unnamed) and schedule.can_pay and step > schedule.hurry_until:
            self._search_libraries()
            return None
        else:
            schedule.note_growth(trends := self._to_explain(now), now, self._is_explained(now))
            if schedule.census_is_due(trends, now.stair) and schedule.can_pay:
                self._census(now)
        leads = self._leads(now)
        if not deadline and self._begin_trace(leads):
            return leads if step <= schedule.hurry_until else None
        doubted = _doubted(leads)
        if doubted and step > schedule.last_census and self._may_collect(doubted) and schedule.can_pay:
            self._collect(doubted, now)
            schedule.next_census = step + 1
        elif step > schedule.last_census or not (doubted or self._scan):
            self.due = schedule.next_census if now.trends and schedule.next_census > step else NEVER
        if not now.trends and schedule.is_stale:
            with self._own_work():
                self.searcher.rest()
        return leads

    def _conclude(self, now: Situation) -> list[Lead]:
        if self._trace is not None:
            self._end_trace(now)
        elif self.is_open and self._has_questions(now):
            self._census(now)
        if doubted := _doubted(self._leads(now)):
            self._collect(doubted, now)
            if any(lead.target for lead in doubted):
                self._census(now)
        return self._leads(now)

    def _is_explained(self, now: Situation) -> bool:
        """Whether holders that have long been known account for the growth."""
        return self._schedule.is_settled and not self._balance(now).is_open

    def _has_questions(self, now: Situation) -> bool:
        """Whether a last census could change what is reported."""
        if self._is_explained(now):
            leads = [lead for lead in self._leads(replace(now, closing=False)) if lead.target or lead.due]
            if leads and all(lead.due or lead.is_filling for lead in leads):
                return False
        growing = list(self.searcher.docket.growing())
        # The last validation comes after the last sample, and may be the third stair.
        climbs = self._schedule.follows_stairs and any(map(held.is_heavy, growing))
        return bool(self._to_explain(now)) or climbs or any(map(held.matters, growing))

    def _to_explain(self, now: Situation) -> dict[str, Trend]:
        """No census sees into workers. One finds their loaders, once they have grown enough to be reported."""
        wants_loaders = self.searcher.loaders is None and workers.may_matter(now)
        return {name: trend for name, trend in now.trends.items() if name != "worker_memory" or wants_loaders}

    def _census(self, now: Situation) -> None:
        started, docket = time.thread_time(), self.searcher.docket
        settled = self._schedule.censuses >= 2 and self._since_adoption >= _TO_ESTABLISH
        wide = settled and self._balance(now, reached_only=True).is_open
        with self._own_work():
            new = self.searcher.census(wide, "worker_memory" in now.trends)
        self._wide_censuses += wide
        self._since_adoption += 1
        self.clues.searched_all, self.clues.ledger = self.searcher.finished, self.searcher.ledger
        growing = list(docket.growing())
        in_cycles = [suspect for suspect in growing if suspect.profile and suspect.profile.cycle]
        unexplained = Balance([s for s in growing if not s.unreached or in_cycles], now).is_open
        in_vain = wide and unexplained and self.searcher.finished and self._wide_censuses >= _TO_ESTABLISH
        self._scan = Scan() if in_vain and self.searcher.strays.is_due(self._clock.step) else None
        unconfirmed = any(map(held.is_heavy, new))
        starting = self._schedule.censuses < 2 or (wide and self._wide_censuses <= _TO_ESTABLISH)
        self._schedule.took_census(time.thread_time() - started, unconfirmed or starting, not (new or unexplained))
        self._sampler.nodes.held = [
            HeldGraph(suspect.since, suspect.nodes_per_step, suspect.origin)
            for suspect in held.distinct_graphs(growing)
            if suspect.origin is not None
        ]

    def _search_libraries(self) -> None:
        with self._own_work():
            if self._scan:
                if self.searcher.scan_libraries(self._scan, self._clock.step):
                    self._scan = None
            elif self.searcher.adopt_strays():
                self._since_adoption, self._adopted_show_by = 0, self._clock.step + self.searcher.strays.compared
                self._schedule.soon(0)

    def _worth_tracing(self) -> list[Suspect]:
        growing = list(self.searcher.docket.growing())
        pins = unheld.splinters(growing) if "host_anon" in self._schedule.fastest else None
        worth = [s for s in growing if s.profile and (held.matters(s) or s is pins) and s.usual_peak is None]
        return sorted(worth, key=lambda suspect: -suspect.bytes_per_step)

    def _begin_trace(self, leads: list[Lead]) -> bool:
        suspects = [suspect for suspect in self._worth_tracing() if not suspect.traces]
        nameless = next((lead for lead in leads if lead.wants_trace), None)
        if suspects or nameless:
            with self._own_work():
                self._trace = Trace(suspects, nameless, self.searcher.roots, self._sampler)
        return self._trace is not None

    def _end_trace(self, now: Situation) -> None:
        assert self._trace is not None
        trace, self._trace = self._trace, None
        with self._own_work():
            trace.finish(self.clues)
        if trace.wants_census or now.closing:
            self._census(now)
            trace.name_makers()

    def _collect(self, doubted: list[Lead], now: Situation) -> None:
        self._collections.append(garbage.collect(self._clock.step, self._sampler))
        self._backlog = garbage.backlog(self._collections[-1], doubted, now) or self._backlog

    def _may_collect(self, doubted: list[Lead]) -> bool:
        """Once a census, and for growth with no holder only when enough steps have passed to learn more."""
        last, step = self._collections[-1].step, self._clock.step
        worthwhile = any(lead.target for lead in doubted) or step >= 1.25 * last
        return worthwhile and self._schedule.last_census >= last

    def _balance(self, now: Situation, reached_only: bool = False) -> Balance:
        return Balance([s for s in self.searcher.docket.growing() if not (reached_only and s.unreached)], now)

    def _leads(self, now: Situation) -> list[Lead]:
        balance, searcher = self._balance(now), self.searcher
        # An unreached object that is in no cycle may yet turn out to be a library's.
        had_time = now.closing or self._schedule.last_census >= self._adopted_show_by
        compared = searcher.strays.compared > 0 and not searcher.strays.unnamed
        searched = not searcher.finished or (compared and had_time and self._since_adoption >= _TO_ESTABLISH)
        strays_count = searched and self._balance(now, reached_only=True).is_open
        suspects = [s for s in balance.suspects if not s.unreached or strays_count or (s.profile and s.profile.cycle)]
        leads = held.leads(suspects, now, balance.hidden(), self._collections[-1].step)
        self.clues.searched_steps = searcher.strays.steps if searcher.finished else (0, self._clock.step)
        self.clues.driver_is_ours = self._sampler.nvml.per_process or "device_reserved" not in now.history
        self.clues.device = next((ceiling.name for ceiling in now.room.devices), "device")
        for lead in unheld.leads(balance, self.clues):
            # No library's cache explains these, and at the run's end they cannot wait for a name.
            certain = lead.signal == "device_driver" or (now.closing and lead.signal == "open_files")
            if lead.maybe_garbage and (self._backlog or not searched) and not certain:
                lead = replace(lead, due=False, wants_trace=False)
            doubtful = lead.maybe_garbage and not garbage.outlived(lead, self._collections, now)
            leads.append(replace(lead, maybe_garbage=doubtful))
        return [*leads, *workers.leads(searcher.loaders, now), *self._backlog]


def _doubted(leads: list[Lead]) -> list[Lead]:
    return [lead for lead in leads if lead.due and lead.maybe_garbage]
