"""Which leads are the same bug as an earlier finding, and which the user has asked to ignore."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from leakguard.model.evidence import Lead
from leakguard.model.sample import SIGNALS


def is_ignored(lead: Lead, patterns: Sequence[str]) -> bool:
    """A pattern covers a holder and all below it. `*` is its only wildcard."""
    expressions = [".*".join(map(re.escape, pattern.split("*"))) + r"($|[.\[])" for pattern in patterns]
    holders = [*lead.holders, lead.finding.holder or ""]
    names = holders + [holder.replace("[]", "") for holder in holders]
    return lead.finding.fingerprint in patterns or any(re.match(e, name) for e in expressions for name in names if name)


class Identities:
    """A bug keeps the fingerprint that it was first reported under, though its best-named path can change."""

    def __init__(self) -> None:
        self._fingerprints: dict[object, str] = {}
        self._nameless: dict[str, str] = {}  # by family

    def find(self, lead: Lead) -> str | None:
        names = [*_names(lead), *((holder, None) for holder in lead.holders)]
        known = next((self._fingerprints[name] for name in names if name in self._fingerprints), None)
        if known is None and lead.due:  # a threshold that was crossed before its holder had a name was this bug
            return next((self._nameless[family] for family in sorted(lead.families) if family in self._nameless), None)
        return known

    def expect_remains(self, lead: Lead) -> None:
        """What a mitigation leaves of graphs or frames is plain data in the same holder, and the same bug."""
        key = self._fingerprints[lead.finding.fingerprint]
        self._fingerprints.update(((holder, None), key) for holder in lead.holders)

    def enter(self, lead: Lead) -> str:
        key = self.find(lead) or lead.finding.fingerprint
        self._fingerprints.update(dict.fromkeys(_names(lead), key))
        if lead.finding.cause != "unknown":
            self._nameless = {family: other for family, other in self._nameless.items() if other != key}
        elif key == lead.finding.fingerprint:
            self._nameless[SIGNALS[lead.finding.signal].family] = key
        return key


def _names(lead: Lead) -> Iterator[object]:
    yield lead.finding.fingerprint
    yield from ((holder, lead.finding.cause) for holder in lead.holders)
