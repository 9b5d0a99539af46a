"""`leakguard replay` judges saved evidence again."""

from argparse import Namespace

from leakguard.cli.console import show
from leakguard.judge.verdicts import judge
from leakguard.report.evidence import read_evidence
from leakguard.wording import plain


def execute(options: Namespace) -> None:
    """Print each verdict whenever its rule changes."""
    moments = read_evidence(options.file)
    rules: dict[str, str] = {}
    for evidence in moments:
        for decision, rule, reason, candidate, *_ in judge(evidence).verdicts:
            finding = candidate.finding
            if rules.get(finding.fingerprint) != rule:
                rules[finding.fingerprint], name = rule, finding.holder or finding.signal
                show(plain(f"step {evidence.progress.step:,}: {name}: {decision.name.lower()} ({rule}): {reason}"))
    show(f"{len(moments)} moments judged, {len(rules)} kinds of growth")
