"""Tells the user of each finding once, whichever ranks have it, and settles how the run ends."""

from __future__ import annotations

from collections.abc import Iterable

from leakguard import alerts, ranks
from leakguard.config import Config
from leakguard.finding import Finding, merge
from leakguard.report.outputs import Outputs
from leakguard.wording import plain

_WAIT_WITHOUT_ENDING = 10.0


class Announcer:
    """`book` holds the findings by fingerprint. It belongs to the integration, and outlives the run."""

    def __init__(self, config: Config, book: dict[str, Finding], outputs: Outputs) -> None:
        self.peers: ranks.Peers | None = None
        self.ending: str | None = None
        """`raise` or `stop`, once every rank knows."""
        self.unanimous = True
        self.fuse = alerts.Fuse("talking to the other ranks")
        self._config, self._book, self._outputs = config, book, outputs
        self._wish: str | None = None
        self._this_run: dict[str, str] = {}  # the action taken, by fingerprint
        self._shown: dict[str, bool] = {}  # whether it was shown as a failed mitigation
        self._waiting: set[str] = set()
        self._met = False

    @property
    def findings(self) -> list[Finding]:
        """Those of this run."""
        return [self._book[fingerprint] for fingerprint in self._this_run]

    @property
    def wants_to_end(self) -> bool:
        return self.ending is None and (
            self._wish is not None or (self.peers is not None and self.peers.end_step is not None)
        )

    @property
    def raises_alone(self) -> bool:
        return self._wish == "raise" and self.peers is None

    def update(self, finding: Finding) -> None:
        known = self._book.get(finding.fingerprint)
        self._book[finding.fingerprint] = merge([finding, known])[0] if known and self.peers else finding
        self._outputs.note(finding)

    def announce(self, finding: Finding, action: str, step: int) -> None:
        self.update(finding)
        self._this_run[finding.fingerprint] = action
        ending = action if action in ("raise", "stop") else None
        self._wish = "raise" if "raise" in (ending, self._wish) else ending or self._wish
        if self.peers is not None:
            self.fuse(self.peers.post, finding, ending, step)
        if self.peers is None or not self.fuse(self.peers.has_speaker):
            self._show([finding])

    def look(self) -> None:
        """Called every `sync_every` steps."""
        if self.peers is None or self._met:
            return
        if self._config.can_end_run:
            self.fuse(self.peers.look_for_end)
        if self.peers.rank == 0 and not self.wants_to_end:
            # A finding waits one look, for the other ranks that have the same bug.
            findings = self._adopt(self.fuse(self.peers.findings) or [])
            ready, self._waiting = self._waiting, {finding.fingerprint for finding in findings}
            self._show(finding for finding in findings if finding.fingerprint in ready)

    def settle(self, step: int) -> None:
        """End now, if this is the step that the ranks have named."""
        if self.peers is None or self.fuse.blown:
            self.ending, self.unanimous = self._wish, self.peers is None
        elif self.peers.end_step is not None and step >= self.peers.end_step:
            self._meet(finished=False)

    def finish(self) -> None:
        if self.peers is not None and not self._met:
            self._meet(finished=True)
        self.ending = self.ending or self._wish
        if self._shown and self.ending != "raise":
            lines = [
                f"  {f.cause}: {f.holder or f.title}"
                + (f"   {f.stored_at or f.created_at}" if f.stored_at or f.created_at else "")
                for f in self.findings
            ]
            heading = f"LeakGuard: {len(lines)} finding{'s' * (len(lines) > 1)} in this run"
            alerts.log.warning("\n".join([heading, *map(plain, lines)]))

    def last_words(self, finding: Finding) -> None:
        """This rank is dying, and nobody else will show why."""
        self.update(finding)
        self._this_run[finding.fingerprint] = "warn"
        self._shown[finding.fingerprint] = True
        self._outputs.show(str(finding))
        alerts.caution(str(finding))

    def abort(self) -> None:
        if self.peers is not None and not self._met:
            self._met = True
            self.fuse(self.peers.leave)
            self._show(self.findings, quietly=True)

    def _meet(self, finished: bool) -> None:
        assert self.peers is not None
        self._met = True
        seconds = ranks.MEETING_SECONDS if self._config.can_end_run else _WAIT_WITHOUT_ENDING
        spoken_for = self.peers.rank != 0 and self.fuse(self.peers.has_speaker)
        verdict = self.fuse(self.peers.meet, finished, seconds) or ranks.Verdict(self.findings, self._wish, False)
        self.ending, self.unanimous = verdict.ending or self._wish, verdict.unanimous
        self._this_run = {
            f.fingerprint: self._this_run.get(f.fingerprint, "") for f in verdict.findings
        } | self._this_run
        findings = self._adopt(verdict.findings)
        if not spoken_for:
            self._show(findings)

    def _adopt(self, findings: list[Finding]) -> list[Finding]:
        for finding in findings:
            self._book[finding.fingerprint] = finding
            self._this_run.setdefault(finding.fingerprint, "")
        return findings

    def _show(self, findings: Iterable[Finding], quietly: bool = False) -> None:
        for finding in findings:
            failed = finding.mitigation is not None and finding.mitigation.cured is False
            ending = self.ending or self._wish
            if self._shown.get(finding.fingerprint) in (True, failed) and not (
                ending == "stop" and self._this_run[finding.fingerprint] == "stop"
            ):
                continue
            self._shown[finding.fingerprint] = failed
            self._outputs.show(str(finding))
            action = self._config.if_mitigation_fails if failed else self._config.action
            if action == "log" or ending == "stop" or quietly:
                alerts.log.warning(str(finding))
            elif ending != "raise":  # the error carries the message
                alerts.warn(str(finding))
