"""Tells garbage from a leak by what collections freed, and owns up when the collector was not keeping up."""

import math
from dataclasses import replace

from leakguard.judge import timing
from leakguard.judge.run import Run
from leakguard.model.evidence import Collection
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.sample import HOST
from leakguard.model.verdict import Decision, Need, Verdict, Work
from leakguard.wording import size


def unless_collected(found: Verdict, signal: str, run: Run) -> Verdict:
    """Growth with no holder is reported only if it was mostly still there after the collections."""
    if _has_outlived(found, signal, run):
        return found
    if found.reports and found.candidate.finding.fingerprint not in run.evidence.settled:
        last = run.searches.collections[-1].step if run.searches.collections else 0
        step = last + 1 + (0 if run.closing else int(run.policy.collected_share * last))
        found = found._replace(needs=(Need(Work.COLLECTION, step, math.inf, candidate=found.candidate),))
    return timing.withheld(found, "uncollected", "it may be garbage")._replace(may_be_garbage=True)


def _has_outlived(found: Verdict, signal: str, run: Run) -> bool:
    policy, trend = run.policy, run.trends[signal]
    during = [each for each in run.searches.collections if each.step >= trend.since]
    if not during or (steps := during[-1].step - trend.since) < policy.collected_share * trend.steps:
        return False
    most = policy.unheld_share * steps
    if signal == "autograd_nodes":  # The collector may have got there first, since the last sample.
        return sum(each.nodes for each in during) < most * trend.rate < during[-1].nodes_left
    if signal == "open_files":
        return sum(each.files for each in during) < most * trend.rate
    if sum(each.freed for each in during) < most * (found.candidate.finding.bytes_per_step or 0):
        return True
    # There is garbage too. What counts then is how the level moves from one collection to another.
    span = during[-1].step - during[0].step
    early, late = (run.history[signal].since(each.step + 1).values for each in (during[0], during[-1]))
    return (
        span >= policy.long_steps
        and bool(late)
        and min(late) - min(early) >= policy.steady_evenness * trend.rate * span
    )


def backlog(run: Run) -> Verdict | None:
    """A verdict if there was too much garbage: of tensors, whose size the collector cannot see, or of anything."""
    return next(filter(None, (_backlog_at(each, run) for each in reversed(run.searches.collections))), None)


def _backlog_at(collection: Collection, run: Run) -> Verdict | None:
    policy, candidate, finding = run.policy, collection.doubted, collection.doubted.finding
    on_device = collection.freed_on_device > policy.most_share * collection.freed
    room = run.evidence.room.headroom(next((place for place in finding.growth if place != HOST and on_device), HOST))
    on_ctx = finding.cause == "ctx-state"
    pile = max(collection.freed, candidate.held_bytes if on_ctx else 0)
    of_tensors = candidate.keeps_tensors and collection.freed_old >= policy.old_garbage_bytes
    is_large = collection.freed >= min(policy.garbage_bytes, policy.garbage_share * room)
    if not ((on_ctx and pile >= policy.ctx_garbage_bytes) or of_tensors or is_large):
        return None
    if finding.holder is None:
        title = "reference cycles pile up faster than the garbage collector frees them"
        fix = "break the cycle, or call gc.collect() every few steps"
        finding = Finding(
            "reference-cycle", finding.signal, title, fingerprint("garbage"), growth=finding.growth, fix=fix
        )
    note = f"{size(pile)} had piled up since the garbage collector last got to it"
    return Verdict(Decision.REPORT, "backlog", note, replace(candidate, finding=replace(finding, notes=(note,))))
