"""Turns suspects into leads: one for each bug, however many paths it shows under."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import dataclass

from leakguard.inspect.heap.census import HANDLES, OPAQUE, TENSORS, bytes_in
from leakguard.inspect.heap.edges import TRACEBACK
from leakguard.inspect.heap.sizes import HOST
from leakguard.inspect.source import cycles
from leakguard.inspect.source.hints import Profile
from leakguard.judge.causes import Cause, cause_of
from leakguard.judge.unexplained import LEAST_BYTES_PER_STEP
from leakguard.model.evidence import VERY_LONG, Growth, Lead, Situation, Target
from leakguard.model.finding import Finding, Site, fingerprint
from leakguard.model.holder import Shape, Suspect
from leakguard.model.sample import SIGNALS

_WAITING_GRAPH_STEPS = 300
_ODD_GRAPH_STEPS = 128
_HOST_SIGNALS = ("host_heap", "python_blocks", "host_anon", "host_rss", "host_pinned")


@dataclass(frozen=True)
class _Member:
    suspect: Suspect
    profile: Profile
    cause: Cause

    @property
    def identity(self) -> tuple[str | None, ...]:
        return self.profile.owner, self.profile.name, self.cause.kind

    @property
    def stored_at(self) -> Site | None:
        return self.suspect.stored_at or next(iter(self.profile.sites), None)

    @property
    def carries_chain(self) -> bool:
        view = self.suspect.graph
        return self.suspect.shape is Shape.CHAIN and view is not None and (bool(view.own_landings) or not view.link)


def is_heavy(suspect: Suspect) -> bool:
    return suspect.keeps_graphs or suspect.bytes_per_step >= LEAST_BYTES_PER_STEP


def matters(suspect: Suspect) -> bool:
    """Whether it is worth a closer look. A list of floats is not."""
    beyond_bytes = suspect.rise(HANDLES) > 0 or suspect.rise(OPAQUE) > 0 or _in_hooks(suspect)
    return suspect.established and (beyond_bytes or is_heavy(suspect))


def _in_hooks(suspect: Suspect) -> bool:
    return "_hooks" in "".join(suspect.path.labels[-2:]) or suspect.path.root.endswith("_hooks")


def holder_name(suspect: Suspect) -> str | None:
    if suspect.unreached:
        return suspect.profile.holder if suspect.profile else None
    return str(suspect.path).removesuffix(TRACEBACK)


def steps_to_bound(suspect: Suspect, step: int) -> float | None:
    """The steps until it is full, if it shows a bound that it has kept so far."""
    latest, profile = suspect.latest, suspect.profile
    full = None
    if latest.capacity and abs(latest.capacity - suspect.points[0].capacity) < 0.02 * latest.capacity:
        full = latest.capacity if suspect.shape is Shape.MORE else None
    elif profile is not None and profile.fullness and suspect.shape is not Shape.CHAIN:
        full = profile.value / profile.fullness
    if full is None or latest.value > 1.1 * full + 2:
        return None
    return max(0.0, (full - latest.value) / suspect.value_rate - (step - latest.step))


def distinct_graphs(suspects: Iterable[Suspect]) -> list[Suspect]:
    """The suspects that keep graphs, less those whose nodes a larger one has too."""
    distinct: list[Suspect] = []
    seen: set[int] = set()
    for suspect in sorted(suspects, key=lambda each: -each.nodes_per_step):
        if suspect.keeps_graphs and suspect.graph is not None and seen.isdisjoint(suspect.graph.numbers):
            distinct.append(suspect)
            seen |= suspect.graph.numbers
    return distinct


def leads(suspects: Iterable[Suspect], now: Situation, hidden: dict[str, float], collected_at: int) -> list[Lead]:
    """`hidden` is the growth that they do not account for. It goes to the first that could be hiding it."""
    members = [_Member(s, s.profile, cause_of(s, s.profile)) for s in suspects if s.profile and matters(s)]
    members.sort(key=lambda each: (not each.carries_chain, not each.profile.cycle, *_precedence(each.suspect)))
    bugs: list[list[_Member]] = []
    for member in members:
        bug = next((bug for bug in bugs if any(_is_same_bug(other, member) for other in bug)), None)
        if bug is None:
            bugs.append([member])
        else:
            bug.append(member)
    has_graphs = any(each.suspect.keeps_graphs and not each.suspect.unreached for each in members)
    # What graphs save, or large containers' samples pass over, looks unreached too.
    bugs = [bug for bug in bugs if not (bug[0].suspect.unreached and not bug[0].profile.cycle and has_graphs)]
    hider = next((bug for bug in bugs if bug[0].suspect.hides_memory), None)
    return [lead for bug in bugs if (lead := _lead(bug, now, hidden if bug is hider else {}, collected_at))]


def _precedence(suspect: Suspect) -> tuple[float, str]:
    # Of a chain's carriers, the one made first is the state, and the others are made from it.
    chain = suspect.graph if suspect.shape is Shape.CHAIN else None
    return chain.head.number if chain else -round(suspect.bytes_per_step, -2), str(suspect.path)


def _is_same_bug(first: _Member, other: _Member) -> bool:
    a, b = first.suspect, other.suspect
    if a.unreached or b.unreached:
        return a.unreached and b.unreached and (not other.profile.cycle or first.profile.cycle == other.profile.cycle)
    if first.identity == other.identity or (a.stored_at is not None and a.stored_at == b.stored_at):
        return True
    if a.shape is not Shape.CHAIN or a.graph is None or b.graph is None:
        return False
    if b.graph.link is None:  # too deep to see where it leads
        return b.shape is Shape.CHAIN and not b.graph.whole
    if not other.carries_chain:  # it only hangs on a chain
        return True
    return bool(a.graph.own_landings & b.graph.landings and b.graph.own_landings & a.graph.landings)


def _lead(bug: list[_Member], now: Situation, hidden: dict[str, float], collected_at: int) -> Lead | None:
    first = bug[0]
    suspect, cause = first.suspect, first.cause
    # The same graph stands behind every path to it.
    counted = [suspect] + [each.suspect for each in bug[1:] if not (suspect.keeps_graphs and each.suspect.keeps_graphs)]
    growth = dict(hidden)
    for place, rate in (entry for each in counted for entry in each.growth().items()):
        growth[place] = growth.get(place, 0) + rate
    signal = next((s for s in _signals(suspect, growth) if now.confirms(s, suspect.since)), None)
    if signal is None or (cause.kind in ("data", "frames") and sum(growth.values()) < LEAST_BYTES_PER_STEP):
        return None
    stored_at, created_at = _sites(first)
    notes = []
    others = [name for each in bug[1:] if _is_source(each) if (name := holder_name(each.suspect))]
    if others:
        notes.append(f"also held by {', '.join(others[:3])}" + f" and {len(others) - 3} more" * (len(others) > 3))
    if suspect.unreached and not _collector_is_on():
        notes.append("the garbage collector is switched off")
    if (left := steps_to_bound(suspect, now.clock.step)) is not None and not now.fits(growth, left):
        notes.append("it has a bound, but memory runs out before that is reached")
    elif cause.by_nature and first.profile.is_emptied:
        notes.append("the code seems to empty it now and then; if so, the forecast holds only until the next time")
    finding = Finding(
        cause=cause.name,
        signal=signal if signal in SIGNALS else "host_rss",
        title=cause.title,
        fingerprint=fingerprint(*first.identity),
        holder=holder_name(suspect),
        scope=None if suspect.unreached else suspect.path.scope,
        stored_at=stored_at,
        created_at=created_at,
        growth=growth,
        nodes_per_step=suspect.nodes_per_step or None,
        handles_per_step=suspect.rate(HANDLES) if cause.name == "handles" else None,
        fix=cause.fix,
        notes=tuple(notes),
    )
    families = {"host" if place == HOST else "device" for place in growth}
    families |= {"graph"} if suspect.keeps_graphs or first.profile.cycle else set()
    families |= {"files"} if suspect.rise(HANDLES) > 0 else set()
    outlived_collection = (
        suspect.since <= collected_at <= suspect.latest.step and suspect.points[0].step <= collected_at
    )
    return Lead(
        finding,
        due=_is_due(first, signal, growth, now),
        families=frozenset(families),
        holders=tuple(name for each in bug if (name := holder_name(each.suspect))),
        target=Target(
            tuple(
                path
                for each in bug
                if each is first or _is_source(each)
                for path in each.profile.targets
                if not suspect.unreached
            ),
            any(each.suspect.spent for each in bug),
            first.profile.cycle,
            first.profile.name,
        ),
        maybe_garbage=suspect.unreached and _collector_is_on() and not outlived_collection,
        keeps_tensors=any(each.suspect.rise(TENSORS) > 0 for each in bug),
        held_bytes=sum(bytes_in(suspect.latest.tally).values()),
        is_filling=bool(left),
    )


def _collector_is_on() -> bool:
    return gc.isenabled() and gc.get_threshold()[0] > 0


def _is_source(member: _Member) -> bool:
    return member.carries_chain or member.suspect.shape is not Shape.CHAIN


def _signals(suspect: Suspect, growth: dict[str, float]) -> list[str]:
    """The signals in which its growth should show, most telling first."""
    found = ["autograd_nodes"] * suspect.keeps_graphs + ["open_files"] * (suspect.rise(HANDLES) > 0)
    hooks = ["hooks_made"] * _in_hooks(suspect)
    return [*found, *["device_allocated"] * any(place != HOST for place in growth), *_HOST_SIGNALS, *hooks]


def _sites(member: _Member) -> tuple[Site | None, Site | None]:
    suspect = member.suspect
    stored_at, created_at = member.stored_at, suspect.created_at
    if suspect.shape is Shape.CHAIN and suspect.stored_at is None and created_at in member.profile.sites:
        stored_at = created_at
    ctx = (
        suspect.graph.own.ctx if suspect.graph and member.cause.name == "ctx-state" and not suspect.unreached else None
    )
    if ctx is not None:
        created_at = next(iter(cycles.ctx_sites(ctx.function, ctx.attribute)), created_at)
    return stored_at or created_at, created_at


def _is_due(member: _Member, signal: str, rates: dict[str, float], now: Situation) -> bool:
    suspect, profile = member.suspect, member.profile
    if (left := steps_to_bound(suspect, now.clock.step)) is not None and member.cause.name != "view-pins-base":
        return not now.fits(rates, left) and suspect.evenness > 0.8 and suspect.latest.step - suspect.since >= 24
    if member.cause.by_nature:
        return True
    if suspect.shape is Shape.BIGGER and (profile.is_replaced or suspect.unreached):
        return False  # the current batch, in a run whose batches get longer
    if suspect.usual_peak is not None and suspect.latest.value <= suspect.usual_peak and now.fits(rates, 50):
        return False
    if member.cause.ends_with_epoch and now.fits(rates, now.clock.steps_left_in_epoch() or 0):
        return False
    # A chain whose early node is alive has not been cut since the last census.
    unbroken = suspect.shape is Shape.CHAIN and suspect.origin is not None and suspect.origin.alive()
    seen_at = now.clock.step if unbroken or not suspect.in_scope else suspect.latest.step
    by_epochs = suspect.evenness_by_epochs(now.clock)
    evenness = suspect.evenness if by_epochs is None else by_epochs
    return now.has_gone_on(Growth(signal, suspect.since, seen_at, evenness, rates, _long(member, now)))


def _long(member: _Member, now: Situation) -> int | None:
    suspect, clock = member.suspect, now.clock
    if suspect.shape is Shape.CHAIN and suspect.graph is not None:
        # Backward passes that go by it, or through it without freeing it, are not the one that it waits for.
        passed_by = clock.turns > clock.step / 2 and suspect.graph.written_in_place
        return _ODD_GRAPH_STEPS if passed_by or clock.retaining_turns > clock.step / 2 else _WAITING_GRAPH_STEPS
    return VERY_LONG if member.profile.is_emptied or member.profile.fullness == 0 else None
