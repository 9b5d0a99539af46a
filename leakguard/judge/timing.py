"""When growth is reported: ordered rules, of which the first that decides gives the reason."""

from collections.abc import Mapping
from typing import NamedTuple

from leakguard.judge.run import Run
from leakguard.model.verdict import Candidate, Decision, Verdict

Ruling = tuple[Decision, str] | None
REPORT, WAIT, HEALTHY = Decision.REPORT, Decision.WAIT, Decision.HEALTHY


class Growth(NamedTuple):
    """What the timing rules know of a holder, of workers or of a signal with no holder."""

    signal: str
    since: int
    seen_at: int  # It was last measured at this step.
    evenness: float
    rates: Mapping[str, float]  # These are bytes a step by place.
    steps_to_bound: float | None = None
    is_mistake: bool = False  # It is wrong however soon it stops.
    is_replaced: bool = False
    is_below_earlier_peak: bool = False
    ends_with_epoch: bool = False
    patience: int | None = None  # It is reported after this many steps, if not after the usual number.

    @property
    def age(self) -> int:
        return self.seen_at - self.since


def bounded(growth: Growth, run: Run) -> Ruling:
    """No curve tells a filling buffer from a leak, but a bound does."""
    if growth.steps_to_bound is None:
        return None
    if run.fits(growth.rates, growth.steps_to_bound):
        return HEALTHY, "it has a bound, and memory will last until it is full"
    if growth.evenness > run.policy.steady_evenness and growth.age >= run.policy.least_age_steps:
        return REPORT, "it has a bound, but memory runs out before that is reached"
    return WAIT, "its bound may not fit in memory, but its rate is not yet clear"


def wrong_by_nature(growth: Growth, run: Run) -> Ruling:
    return (REPORT, "no program means to keep this") if growth.is_mistake else None


def replaced_each_step(growth: Growth, run: Run) -> Ruling:
    return (HEALTHY, "it is replaced by larger values, as when batches get longer") if growth.is_replaced else None


def emptied_before(growth: Growth, run: Run) -> Ruling:
    if growth.is_below_earlier_peak and run.fits(growth.rates, run.policy.grace_steps):
        return HEALTHY, "it has been emptied before, at about this size"
    return None


def ends_with_epoch(growth: Growth, run: Run) -> Ruling:
    if growth.ends_with_epoch and run.fits(growth.rates, run.progress.left_in_epoch or 0):
        return HEALTHY, "it is released at the epoch's end, and memory will last until then"
    return None


def levelling_off(growth: Growth, run: Run) -> Ruling:
    return (WAIT, "it is levelling off") if growth.evenness < run.policy.levelling_evenness else None


def runs_out_soon(growth: Growth, run: Run) -> Ruling:
    """Within its first epoch it only has to last until the epoch's end, which may empty it."""
    left, horizon = run.progress.left_in_epoch, run.policy.horizon_factor * growth.age
    if left is not None and not run.progress.ends_between(growth.since, growth.seen_at):
        horizon = min(left, run.policy.epoch_horizon_factor * growth.age)
    return None if run.fits(growth.rates, horizon) else (REPORT, "memory will not last")


def run_has_ended(growth: Growth, run: Run) -> Ruling:
    if not run.closing:
        return None
    if growth.age < run.policy.least_age_steps:
        return WAIT, "it began too near the run's end to judge"
    if run.is_still_rising(growth.signal, growth.since):
        return REPORT, "it was still growing when the run ended"
    return HEALTHY, "it had stopped growing when the run ended"


def slowing(growth: Growth, run: Run) -> Ruling:
    return (WAIT, "it is slowing down") if growth.evenness < run.policy.steady_evenness else None


def outlived_epochs(growth: Growth, run: Run) -> Ruling:
    """The signal may vouch for the first of the epochs, which ended before the first snapshot."""
    policy, ends = run.policy, run.progress.ends_between
    began = min(growth.since, run.trends[growth.signal].since if growth.signal in run.trends else growth.since)
    seen_enough = ends(growth.since, growth.seen_at) >= policy.epochs - 1
    if seen_enough and ends(began, growth.seen_at) >= policy.epochs and growth.seen_at - began >= policy.epochs_steps:
        return REPORT, f"it has outlived {policy.epochs} epochs"
    return None


def ran_long(growth: Growth, run: Run) -> Ruling:
    policy, progress = run.policy, run.progress
    has_epochs = progress.epoch_length is not None or bool(progress.epoch_ends)
    may_be_emptied = has_epochs and progress.ends_between(growth.since, growth.seen_at) < policy.epochs - 1
    patience = growth.patience or (policy.very_long_steps if may_be_emptied else policy.long_steps)
    if growth.age >= patience:
        return REPORT, f"it has grown for over {patience:,} steps"
    epochs = f"{policy.epochs} epochs or " if has_epochs else ""
    return WAIT, f"it may be a buffer that is still filling, until it has grown for {epochs}{patience:,} steps"


RULES = (
    *(bounded, wrong_by_nature, replaced_each_step, emptied_before, ends_with_epoch, levelling_off),
    *(runs_out_soon, run_has_ended, slowing, outlived_epochs, ran_long),
)


def decide(growth: Growth, run: Run, candidate: Candidate) -> Verdict:
    rule, (decision, reason) = next((rule, ruling) for rule in RULES if (ruling := rule(growth, run)))
    return Verdict(decision, rule.__name__, reason, candidate)


def awaits_confirmation(growth: Growth, run: Run, candidate: Candidate) -> bool:
    """Whether it would be reported if a search now found that it has gone on. Only then is one urgent."""
    return growth.seen_at < run.step and decide(growth._replace(seen_at=run.step), run, candidate).reports


def withheld(verdict: Verdict, rule: str, reason: str) -> Verdict:
    """A verdict to report that lacks its proof."""
    return verdict._replace(decision=WAIT, rule=rule, reason=reason) if verdict.reports else verdict
