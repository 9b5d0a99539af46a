"""Stage 4: turns leads and crossed thresholds into findings, and applies the action to each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from leakguard.config import Config
from leakguard.engine.announce import Announcer
from leakguard.engine.identities import Identities, is_ignored
from leakguard.engine.investigation import Investigation
from leakguard.engine.sampler import Sampler
from leakguard.fuse import Fuse
from leakguard.judge.forecast import Outlook, host_rates, still_rising
from leakguard.judge.thresholds import Crossing
from leakguard.mitigate.treatment import Treatment
from leakguard.model.evidence import Lead, Situation
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.sample import SIGNALS, Room
from leakguard.probes.clock import NEVER
from leakguard.probes.peaks import Peaks
from leakguard.wording import holdings

_STEPS_TO_FIND_A_NAME = 5
_STEPS_TO_DIAGNOSE = 40  # at the usual pace
_STOP_NOTE = "the run is stopped before memory runs out (stop_steps_before_oom)"


class Responder:
    """`checkpoint_bytes` tells how much host memory it takes to save the run."""

    def __init__(
        self,
        config: Config,
        announcer: Announcer,
        investigation: Investigation,
        sampler: Sampler,
        checkpoint_bytes: Callable[[], float],
    ) -> None:
        self.rank = self.first_step = 0
        self.look_due = self.treatment_due = NEVER
        """The steps at which it wants to `consider` and to `treat`."""
        self._config, self._announcer = config, announcer
        self._investigation, self._sampler = investigation, sampler
        self._checkpoint_bytes = functools.cache(checkpoint_bytes)
        self._reported: dict[str, Finding] = {}
        self._identities, self._peaks, self._outlook = Identities(), Peaks(), Outlook(Room(), {})
        self._crossings: list[tuple[Crossing, int]] = []
        self._treatments: dict[str, Treatment] = {}
        self._mitigation = Fuse("mitigation")
        self._stopping = False
        self._last_chance: int | None = None  # the step by which a leak that is about to end the run needs a name
        self._judged = {gauge.family for gauge in SIGNALS.values() if config.auto_detect is not False}
        if config.auto_detect is None:
            self._judged -= {SIGNALS[signal].family for signal in config.thresholds}

    @property
    def is_waiting(self) -> bool:
        """For a name to give a crossed threshold."""
        return bool(self._crossings)

    @property
    def freed_bytes(self) -> int | None:
        return sum(each.outcome.freed_bytes for each in self._treatments.values()) if self._treatments else None

    def crossed(self, crossing: Crossing, step: int) -> None:
        self._crossings.append((crossing, step + _STEPS_TO_FIND_A_NAME))

    def consider(self, leads: Sequence[Lead], now: Situation, are_fresh: bool) -> None:
        """Leads that are not fresh are from before a trace that is still running."""
        steps_left = self._look_ahead(now)
        if self._last_chance is None and steps_left <= self._config.stop_steps_before_oom + _STEPS_TO_DIAGNOSE:
            self._last_chance = now.clock.step + (0 if self._reported else _STEPS_TO_FIND_A_NAME)
            self._investigation.hurry(self._last_chance)
        self._answer_crossings(leads, now, steps_left)
        for lead in leads if are_fresh else ():
            if lead.maybe_garbage or is_ignored(lead, self._config.ignore):
                continue
            judged = lead.due and SIGNALS[lead.finding.signal].family in self._judged
            if judged or self._identities.find(lead):
                self._report(lead, now)
        for finding in filter(self._is_untreated, self._reported.values()):  # time passes without a fresh lead too
            self._save(self._with_forecast(finding, now))
        for key, treatment in self._treatments.items():
            self._review(key, treatment, now, steps_left)
        if self._config.stop_steps_before_oom and not self._stopping and not now.closing:
            steps_left = self._stop_if_near(leads, now)
        verdicts = [treatment.verdict_due for treatment in self._treatments.values()]
        gap = 1 if now.clock.step < (self._last_chance or 0) else max(2, steps_left // 8)
        self.look_due = min([now.clock.step + gap, *verdicts])
        self.treatment_due = min((treatment.due for treatment in self._treatments.values()), default=NEVER)

    def treat(self, step: int) -> None:
        for treatment in self._treatments.values():
            if treatment.due <= step:
                self._mitigation(treatment.run, self._steps_left(treatment))
        dues = [treatment.due for treatment in self._treatments.values() if not self._mitigation.blown]
        self.treatment_due = min(dues, default=NEVER)

    def _steps_left(self, treatment: Treatment) -> int | None:
        """Were the treatment to pause."""
        forecast = self._outlook.forecast(treatment.lead.finding.growth)
        return forecast.steps if forecast else None

    def _look_ahead(self, now: Situation) -> int:
        """Returns the steps until memory runs out."""
        trends = still_rising(now.trends, now.history)
        peers, own = self._announcer.peers, sum(host_rates(trends).values())
        neighbours = peers and self._announcer.fuse(peers.neighbours_growth, own)
        swings = {}
        if trends or self._reported:  # a finding is forecast from its own rate while no signal shows one
            swings = self._peaks.read(self._sampler.device.read() if now.room.devices else {})
        self._outlook = Outlook(now.room, trends, swings, neighbours or 0)
        forecast = self._outlook.forecast()
        return forecast.steps if forecast else NEVER

    def _answer_crossings(self, leads: Sequence[Lead], now: Situation, steps_left: int) -> None:
        waiting, self._crossings = self._crossings, []
        for crossing, deadline in waiting:
            lead = _blame(crossing.signal, leads, now)
            named = lead is not None and (lead.finding.holder is not None or lead.due)
            if not named and now.clock.step < deadline and steps_left > 4 * _STEPS_TO_FIND_A_NAME and not now.closing:
                self._crossings.append((crossing, deadline))
                self._investigation.hurry(deadline)
                continue
            lead = lead or self._unexplained(crossing.signal, "crossed its threshold", now)
            if not is_ignored(lead, self._config.ignore):
                finding = replace(lead.finding, signal=crossing.signal, threshold=crossing.text)
                self._report(replace(lead, finding=finding), now)

    def _unexplained(self, signal: str, event: str, now: Situation) -> Lead:
        gauge, trend = SIGNALS[signal], now.trends.get(signal)
        place = self._investigation.clues.device if gauge.family == "device" else gauge.family
        largest = self._investigation.searcher.largest
        finding = Finding(
            "unknown",
            signal,
            f"{signal} {event}, and no growing holder was found",
            fingerprint("unknown", gauge.family),
            growth={place: trend.rate} if trend and gauge.in_bytes else {},
            nodes_per_step=trend.rate if trend and gauge.family == "graph" else None,
            fix="if the run needs this much, allow it more; else run longer with action: warn, to give the search time",
            notes=(f"largest holders: {holdings(largest)}",) if largest and gauge.in_bytes else (),
        )
        return Lead(finding, False, frozenset({gauge.family}))

    def _report(self, lead: Lead, now: Situation) -> None:
        """Act on a new bug, or on one that has just got its name; refresh any other."""
        key = self._identities.enter(lead)
        old = self._reported.get(key)
        if old is not None and (old.cause != "unknown" or lead.finding.cause == "unknown"):
            self._refresh(old, lead, now)
            return
        finding = replace(lead.finding, fingerprint=key, step=self.first_step + now.clock.step)
        if old is not None:
            finding = replace(finding, step=old.step, signal=old.signal, threshold=old.threshold)
        finding, action = self._with_forecast(finding, now), str(self._config.action)
        if action == "mitigate":
            roots, allowed = self._investigation.searcher.roots, self._config.mitigations
            treatment = Treatment(replace(lead, finding=finding), allowed, roots, self._sampler, now.clock)
            self._treatments[key] = treatment
            self._identities.expect_remains(lead)
            self._mitigation(treatment.run, finding.steps_to_oom)
            if self._mitigation.blown:
                treatment.give_up()
            finding = replace(finding, mitigation=treatment.outcome)
            action = self._config.if_mitigation_fails if treatment.outcome.cured is False else "warn"
        self._announce(finding, action)

    def _refresh(self, old: Finding, lead: Lead, now: Situation) -> None:
        new = replace(
            old,
            stored_at=lead.finding.stored_at or old.stored_at,
            created_at=old.created_at or lead.finding.created_at,
            threshold=old.threshold or lead.finding.threshold,
        )
        if self._is_untreated(old):
            new = self._with_forecast(replace(new, growth=lead.finding.growth or old.growth), now)
        self._save(new)

    def _is_untreated(self, finding: Finding) -> bool:
        """If not, its figures stay those of the leak."""
        treatment = self._treatments.get(finding.fingerprint)
        return treatment is None or treatment.outcome.cured is False

    def _review(self, key: str, treatment: Treatment, now: Situation, steps_left: int) -> None:
        self._mitigation(treatment.review, now, steps_left)
        if self._mitigation.blown:
            treatment.give_up()
        old = self._reported[key]
        new = replace(old, mitigation=treatment.outcome)
        if treatment.outcome.cured:
            new = replace(new, steps_to_oom=None, minutes_to_oom=None, limit=None)
        if treatment.outcome.cured is False and old.mitigation and old.mitigation.cured is not False:
            self._announce(self._with_forecast(new, now), self._config.if_mitigation_fails)
        else:
            self._save(new)

    def _stop_if_near(self, leads: Sequence[Lead], now: Situation) -> int:
        """Returns the steps until there is no room left to save a checkpoint."""
        forecast = self._outlook.forecast(reserve=self._checkpoint_bytes() if self._reported else 0)
        margin = self._config.stop_steps_before_oom + self._config.sync_every * (self._announcer.peers is not None)
        # A treatment's first pass ends a trend that the history still shows.
        if forecast is None or forecast.steps > margin or any(t.has_just_helped for t in self._treatments.values()):
            return forecast.steps if forecast else NEVER
        if now.clock.step < (self._last_chance or 0) and forecast.steps > max(margin / 2, 2 * _STEPS_TO_FIND_A_NAME):
            return forecast.steps  # the name may bring a cure
        blamed = _blame(forecast.signal, leads, now)
        if blamed is not None and not blamed.due and blamed.finding.holder is not None:
            return forecast.steps  # it has shown a bound that fits, or is about to be reported
        treated = [each.lead for each in self._treatments.values() if not each.outcome.cured]
        lead = blamed or _blame(forecast.signal, treated, now)
        lead = lead or self._unexplained(forecast.signal, f"is about to reach {forecast.limit}", now)
        key = self._identities.enter(lead)
        finding = self._reported.get(key) or replace(lead.finding, step=self.first_step + now.clock.step)
        self._stopping = True
        self._announce(self._with_forecast(replace(finding, notes=(*finding.notes, _STOP_NOTE)), now), "stop")
        return NEVER

    def _with_forecast(self, finding: Finding, now: Situation) -> Finding:
        finding = replace(finding, rank=self.rank, ranks=(self.rank,))
        if (forecast := self._outlook.forecast(finding.growth)) is None:
            return finding
        minutes = forecast.steps * now.clock.step_seconds / 60
        return replace(finding, steps_to_oom=forecast.steps, minutes_to_oom=minutes, limit=forecast.limit)

    def _announce(self, finding: Finding, action: str) -> None:
        self._reported[finding.fingerprint] = finding
        self._announcer.announce(finding, action)

    def _save(self, finding: Finding) -> None:
        if finding != self._reported[finding.fingerprint]:
            self._reported[finding.fingerprint] = finding
            self._announcer.update(finding)


def _blame(signal: str, leads: Sequence[Lead], now: Situation) -> Lead | None:
    """The lead that accounts for most of a signal's growth."""
    gauge = SIGNALS[signal]

    def share(lead: Lead) -> float:
        found = lead.finding
        counted = found.nodes_per_step if gauge.family == "graph" else found.handles_per_step
        return (found.bytes_per_step if gauge.in_bytes else counted) or 0

    best = max((lead for lead in leads if gauge.family in lead.families), key=share, default=None)
    rate = now.trends[signal].rate if signal in now.trends and gauge.in_bytes else 0
    if gauge.family == "host":  # memory that is never written to is not resident
        rate = max(rate, host_rates(now.trends)["host"])
    return best if best and share(best) >= 0.1 * rate else None
