"""Stage 4: turns leads and crossed thresholds into findings, and applies the action to each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from leakguard import alerts
from leakguard.announcer import Announcer
from leakguard.config import Config
from leakguard.detect.forecast import forecast
from leakguard.detect.thresholds import Crossing
from leakguard.diagnose.investigation import Investigation
from leakguard.diagnose.situation import Lead, Situation
from leakguard.finding import Finding, fingerprint
from leakguard.mitigate.treatment import Treatment
from leakguard.probes.clock import NEVER
from leakguard.probes.sampler import Sampler
from leakguard.sample import SIGNALS
from leakguard.wording import holdings

_STEPS_TO_FIND_A_NAME = 5


def is_ignored(lead: Lead, patterns: Sequence[str]) -> bool:
    """A pattern covers a holder and all below it. `*` is its only wildcard."""
    expressions = [".*".join(map(re.escape, pattern.split("*"))) + r"($|[.\[])" for pattern in patterns]
    holders = [*lead.holders, lead.finding.holder or ""]
    names = holders + [holder.replace("[]", "") for holder in holders]
    return lead.finding.fingerprint in patterns or any(re.match(e, name) for e in expressions for name in names if name)


class Responder:
    def __init__(self, config: Config, announcer: Announcer, investigation: Investigation, sampler: Sampler) -> None:
        self.rank = self.first_step = 0
        self.steps_left: int | None = None
        """Until memory runs out, as last forecast."""
        self._config, self._announcer = config, announcer
        self._investigation, self._sampler = investigation, sampler
        self._reported: dict[str, Finding] = {}
        self._aliases: dict[object, str] = {}
        self._crossings: list[tuple[Crossing, int]] = []
        self._treatments: dict[str, Treatment] = {}
        self._mitigation = alerts.Fuse("mitigation")
        self._stopping = False
        with_thresholds = {SIGNALS[signal].family for signal in config.thresholds}
        families = {gauge.family for gauge in SIGNALS.values()}
        self._judged = (
            families - with_thresholds if config.auto_detect is None else families if config.auto_detect else set()
        )

    @property
    def is_waiting(self) -> bool:
        """For a name to give a crossed threshold."""
        return bool(self._crossings)

    @property
    def treatment_due(self) -> int:
        return (
            NEVER
            if self._mitigation.blown
            else min((t.due for t in self._treatments.values() if not t.is_over), default=NEVER)
        )

    @property
    def freed_bytes(self) -> int | None:
        return sum(each.outcome.freed_bytes for each in self._treatments.values()) if self._treatments else None

    def crossed(self, crossing: Crossing, step: int) -> None:
        self._crossings.append((crossing, step + _STEPS_TO_FIND_A_NAME))

    def consider(self, leads: Sequence[Lead], now: Situation) -> None:
        outlook = forecast(now.room, now.trends, now.history)
        self.steps_left = outlook and outlook.steps
        steps_left = outlook.steps if outlook else NEVER
        self._answer_crossings(leads, now, steps_left)
        for lead in leads:
            if is_ignored(lead, self._config.ignore):
                continue
            known = self._known_as(lead)
            if known is not None:
                self._refresh(known, lead, now)
            elif lead.due and not lead.maybe_garbage and SIGNALS[lead.finding.signal].family in self._judged:
                self._report(lead, now)
        for treatment in self._treatments.values():
            self._mitigation(self._review, treatment, now)
        margin = self._config.stop_steps_before_oom
        if margin and not self._stopping and not now.closing:
            self._stop_if_near(
                steps_left, margin + 2 * self._config.sync_every * (self._announcer.peers is not None), leads, now
            )

    def treat(self, step: int, step_seconds: float) -> None:
        for key, treatment in self._treatments.items():
            if treatment.due <= step and not treatment.is_over:
                self._mitigation(treatment.run, step, step_seconds, self._reported[key].steps_to_oom)

    def _answer_crossings(self, leads: Sequence[Lead], now: Situation, steps_left: int) -> None:
        waiting, self._crossings = self._crossings, []
        for crossing, deadline in waiting:
            lead = self._blame(crossing.signal, leads, now)
            named = lead is not None and (lead.finding.holder is not None or lead.due)
            if not named and now.clock.step < deadline and steps_left > 4 * _STEPS_TO_FIND_A_NAME and not now.closing:
                self._crossings.append((crossing, deadline))
                self._investigation.hurry(deadline)
                continue
            lead = lead or self._unexplained(crossing.signal, now)
            if not is_ignored(lead, self._config.ignore):
                self._report(
                    replace(lead, finding=replace(lead.finding, signal=crossing.signal, threshold=crossing.text)), now
                )

    def _blame(self, signal: str, leads: Sequence[Lead], now: Situation) -> Lead | None:
        """The lead that accounts for most of a signal's growth."""
        gauge = SIGNALS[signal]
        candidates = [lead for lead in leads if gauge.family in lead.families]
        best = max(
            candidates,
            key=lambda lead: (
                (lead.finding.nodes_per_step if signal == "autograd_nodes" else lead.finding.bytes_per_step) or 0
            ),
            default=None,
        )
        rate = now.trends[signal].rate if signal in now.trends and gauge.in_bytes else 0
        return best if best and (best.finding.bytes_per_step or 0) >= 0.1 * rate else None

    def _unexplained(self, signal: str, now: Situation) -> Lead:
        gauge, trend = SIGNALS[signal], now.trends.get(signal)
        place = self._investigation.clues.device if gauge.family == "device" else gauge.family
        largest = self._investigation.searcher.largest
        finding = Finding(
            "unknown",
            signal,
            f"{signal} crossed its threshold, and no growing holder was found",
            fingerprint("unknown", gauge.family),
            growth={place: trend.rate} if trend and gauge.in_bytes else {},
            nodes_per_step=trend.rate if trend and gauge.family == "graph" else None,
            fix="if the run needs this much, raise the threshold; else run longer with action: warn, which gives the search time",
            notes=(f"largest holders: {holdings(largest)}",) if largest and gauge.in_bytes else (),
        )
        return Lead(finding, True, frozenset({gauge.family}))

    def _known_as(self, lead: Lead) -> str | None:
        """The fingerprint under which this bug was reported: its best-named path can change as it goes on."""
        keys = [lead.finding.fingerprint, *((holder, lead.finding.cause) for holder in lead.holders)]
        return next((self._aliases[key] for key in keys if key in self._aliases), None)

    def _report(self, lead: Lead, now: Situation, action: str | None = None) -> None:
        known = self._known_as(lead)
        # A threshold that was crossed before its holder had a name was this bug.
        nameless = (
            f for f in self._reported.values() if f.cause == "unknown" and SIGNALS[f.signal].family in lead.families
        )
        known = known or next((finding.fingerprint for finding in nameless), None)
        key = known or lead.finding.fingerprint
        self._aliases.update(
            dict.fromkeys([lead.finding.fingerprint, *((h, lead.finding.cause) for h in lead.holders)], key)
        )
        if known is not None and action is None:
            self._refresh(known, lead, now)
            return
        earlier = self._reported.get(key, replace(lead.finding, step=self.first_step + now.clock.step))
        finding = self._with_forecast(
            replace(lead.finding, fingerprint=key, step=earlier.step, mitigation=earlier.mitigation), now
        )
        action = action or self._config.action
        if action == "mitigate":
            roots, step = self._investigation.searcher.roots, now.clock.step
            treatment = self._treatments[key] = Treatment(lead, self._config.mitigations, roots, self._sampler, step)
            self._mitigation(treatment.run, step, now.clock.step_seconds, finding.steps_to_oom)
            outcome = replace(treatment.outcome, cured=False) if self._mitigation.blown else treatment.outcome
            finding = replace(finding, mitigation=outcome)
            action = self._config.if_mitigation_fails if outcome.cured is False else "warn"
        self._reported[key] = finding
        self._announcer.announce(finding, action, now.clock.step)

    def _refresh(self, key: str, lead: Lead, now: Situation) -> None:
        old = self._reported[key]
        if key in self._treatments and not self._treatments[key].is_over:
            return  # its figures stay those of the leak, not of what the mitigation leaves
        new = lead.finding if old.cause == "unknown" else replace(old, growth=lead.finding.growth or old.growth)
        new = replace(
            new,
            fingerprint=key,
            step=old.step,
            signal=old.signal,
            stored_at=lead.finding.stored_at or old.stored_at,
            created_at=new.created_at or lead.finding.created_at,
            threshold=old.threshold or lead.finding.threshold,
            mitigation=old.mitigation,
        )
        self._save(self._with_forecast(new, now))

    def _review(self, treatment: Treatment, now: Situation) -> None:
        key = self._aliases[treatment.lead.finding.fingerprint]
        old = self._reported[key]
        treatment.review(now)
        new = replace(old, mitigation=treatment.outcome)
        if treatment.outcome.cured:
            new = replace(new, steps_to_oom=None, minutes_to_oom=None, limit=None)
        if treatment.outcome.cured is False and old.mitigation and old.mitigation.cured is not False:
            self._reported[key] = self._with_forecast(new, now)
            self._announcer.announce(self._reported[key], self._config.if_mitigation_fails, now.clock.step)
        else:
            self._save(new)

    def _stop_if_near(self, steps_left: int, margin: int, leads: Sequence[Lead], now: Situation) -> None:
        if steps_left > margin:
            return
        growing = [lead for lead in leads if lead.due or lead.finding.holder is None]
        signal = next((name for name in now.trends if name in SIGNALS), "host_rss")
        lead = max(growing, key=lambda each: each.finding.bytes_per_step or 0, default=None)
        if lead is None and leads:
            return  # all that grows has shown a bound
        lead = lead or self._unexplained(signal, now)
        title = f"{signal} is about to reach its limit" if lead.finding.cause == "unknown" else lead.finding.title
        notes = (*lead.finding.notes, "the run is stopped before memory runs out (stop_steps_before_oom)")
        self._stopping = True
        self._report(replace(lead, finding=replace(lead.finding, title=title, notes=notes)), now, "stop")

    def _with_forecast(self, finding: Finding, now: Situation) -> Finding:
        finding = replace(finding, rank=self.rank, ranks=(self.rank,))
        outlook = forecast(now.room, now.trends, now.history, finding.growth)
        if outlook is None:
            return finding
        minutes = outlook.steps * now.clock.step_seconds / 60
        return replace(finding, steps_to_oom=outlook.steps, minutes_to_oom=minutes, limit=outlook.limit)

    def _save(self, finding: Finding) -> None:
        if finding != self._reported[finding.fingerprint]:
            self._reported[finding.fingerprint] = finding
            self._announcer.update(finding)
