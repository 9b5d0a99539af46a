"""Compares each census with the last, and keeps the suspects up to date."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from leakguard.inspect import graphs
from leakguard.inspect.graphs import Layer
from leakguard.inspect.heap import sizes
from leakguard.inspect.heap.census import GRAPHS, Branch, Census, bytes_in
from leakguard.inspect.heap.edges import ITEMS
from leakguard.inspect.heap.roots import UNREACHED, Path
from leakguard.model.holder import Point, Shape, Suspect
from leakguard.probes import graph
from leakguard.probes.clock import Clock

_MOST_SUSPECTS = 200
_MOST_HEADS = 32
_MOST_VIEWS = 12
_TO_FIND_CYCLES = 3  # censuses
_LEAST_BYTES_PER_STEP = 128


class _Seen(NamedTuple):
    """A branch, without the user's objects."""

    step: int = 0
    items: float = 0
    own_size: float = 0
    capacity: float = 0
    total: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, branch: Branch, step: int) -> _Seen:
        return cls(step, branch.items, _size(branch.own), branch.capacity, tuple(branch.total.items()))

    def point(self, shape: Shape) -> Point:
        total = dict(self.total)
        return Point(self.step, self.items if shape is Shape.MORE else _size(total), total, self.capacity)


class Docket:
    def __init__(self, clock: Clock) -> None:
        self.suspects: dict[tuple[Path, bool], Suspect] = {}
        """By path, and whether it is the path's graph that grows."""
        self._clock = clock
        self._last: dict[Path, _Seen] = {}
        self._heads: dict[Path, tuple[int, graph.Witness]] = {}
        self._views_left = self._wide_updates = 0

    def update(self, census: Census, with_unreached: bool) -> list[Suspect]:
        """Returns the new suspects."""
        known = set(self.suspects)
        self._views_left = _MOST_VIEWS
        self._wide_updates += with_unreached
        for suspect in self.suspects.values():
            if suspect.shape is not Shape.CHAIN and (with_unreached or not suspect.unreached):
                self._follow_up(suspect, census)
        covered = self._open_new(census)
        for suspect in sorted(self.suspects.values(), key=lambda each: -each.rate(GRAPHS)):
            self._look_behind(suspect, census)
        self._look_for_chains(census, covered)
        kept = {} if with_unreached else {path: was for path, was in self._last.items() if path.scope == UNREACHED}
        step = self._clock.step
        self._last = kept | {path: _Seen.of(branch, step) for path, branch in census.branches.items()}
        if len(self.suspects) > _MOST_SUSPECTS:
            ranked = sorted(self.suspects.items(), key=lambda entry: (-entry[1].rises, -entry[1].bytes_per_step))
            self.suspects = dict(ranked[: _MOST_SUSPECTS // 2])
        return [suspect for key, suspect in self.suspects.items() if key not in known]

    def forget_census(self) -> None:
        self._last, self._heads = {}, {}

    def growing(self) -> Iterator[Suspect]:
        """Those that have grown, less any whose growth an enclosing one already counts."""
        alive = {key: each for key, each in self.suspects.items() if each.value_rate > 0 and each.evenness > 0}
        for suspect in alive.values():
            outer = (alive.get((path, False)) for path in suspect.path.ancestors())
            if not any(each is not None and each.established and each.evenness > 0.3 for each in outer):
                yield suspect

    def _point(self, branch: Branch, shape: Shape) -> Point:
        return _Seen.of(branch, self._clock.step).point(shape)

    def _follow_up(self, suspect: Suspect, census: Census) -> None:
        suspect.in_scope = suspect.unreached or suspect.path.upto(0) in census.branches
        if branch := census.branches.get(suspect.path):
            suspect.add(self._point(branch, suspect.shape))
        elif suspect.in_scope and census.finished:
            suspect.add(Point(self._clock.step, 0, {}))

    def _open_new(self, census: Census) -> set[Branch]:
        """Open a suspect at the top of each stretch of growth. Returns the branches at or under one."""
        covered: set[Branch] = set()
        for path, branch in census.branches.items():
            if branch.parent in covered:
                covered.add(branch)
            elif shape := self._growth_of(branch, census):
                covered.add(branch)
                known = self.suspects.get((path, False))
                if known is None or (known.shape is Shape.BIGGER and shape is Shape.MORE):
                    points = [self._last[path].point(shape), self._point(branch, shape)]
                    self.suspects[path, False] = Suspect(path, shape, points[0].step, points)
        return covered

    def _growth_of(self, branch: Branch, census: Census) -> Shape | None:
        if branch.path not in self._last:
            return None
        step, items, size, *_ = self._last[branch.path]
        if branch.items > items + 0.5 and branch.path.labels[-1:] != (".base",):
            return Shape.MORE
        grown = _size(branch.own) - size
        path = branch.path
        if entries := census.branches.get(Path(path.root, path.scope, (*path.labels, ITEMS))):
            if entries.items > self._last.get(entries.path, _Seen()).items:
                return None  # a container's own table grows with its entries
        elif base := census.branches.get(Path(path.root, path.scope, (*path.labels, ".base"))):
            grown += _size(base.own) - self._last.get(base.path, _Seen()).own_size
        return Shape.BIGGER if grown > _LEAST_BYTES_PER_STEP * (self._clock.step - step) else None

    def _look_behind(self, suspect: Suspect, census: Census) -> None:
        """Measure the graphs that a container gains in a step, from its newest entries."""
        rate = suspect.rate(GRAPHS)
        settled = suspect.graph is not None and suspect.traces and suspect.created_at is not None
        if rate <= 0 or settled or suspect.latest.step != self._clock.step or self._views_left <= 0:
            return
        holders = [branch for branch in census.below(suspect.path) if branch.heads and branch.own[GRAPHS] > 1][:4]
        each = math.ceil(rate / max(1, len(holders)) - 0.1) or 1
        heads = [head for branch in holders for head in branch.heads[-each:]]
        if view := self._view(heads, census.storages if suspect.unreached else census.reached_storages):
            layer = view.own.scaled(rate / len(heads))
            made = self._clock.nodes_per_step()
            if made and (layer.nodes > made or not view.whole):
                layer = layer.scaled(made * min(1, rate) / layer.nodes)
            suspect.note_graph(view, layer, view.head)

    def _look_for_chains(self, census: Census, covered: set[Branch]) -> None:
        branches = [b for b in census.branches.values() if b.heads and b not in covered and b.path.scope != UNREACHED]
        branches.sort(key=lambda branch: (branch.path, True) not in self.suspects)
        earlier, self._heads = self._heads, {}
        for branch in branches[:_MOST_HEADS]:
            for head in graph.heads_of(branch.heads[-1:], 1):
                self._heads[branch.path] = self._clock.step, head.witness()
                if branch.path in earlier:
                    self._compare_heads(branch, *earlier[branch.path], head.number, census)
        for suspect in self.suspects.values():
            if suspect.shape is Shape.CHAIN:
                suspect.in_scope = suspect.path.upto(0) in census.branches
                if suspect.in_scope and suspect.origin is not None and not suspect.origin.alive():
                    suspect.restart(Point(self._clock.step, 0, {}))

    def _compare_heads(self, branch: Branch, then: int, old: graph.Witness, number: int, census: Census) -> None:
        step, suspect = self._clock.step, self.suspects.get((branch.path, True))
        if not old.alive() or step == then:
            return
        if suspect is not None:
            suspect.note_chain_from(then)
        if number == old.number:
            if suspect is not None:
                suspect.add(suspect.latest._replace(step=step))
            return
        settled = suspect is not None and suspect.traces and suspect.created_at and suspect.outlives_backward
        view = None if settled else self._view(branch.heads, census.reached_storages)
        if suspect is not None and (view is None or not (view.whole or view.link)):
            suspect.add(Point(step, step - suspect.since, {}))  # a walk with fewer touches left has nothing to add
            suspect.origin = suspect.origin or old
            return
        if view is None or (link := view.link or self._unseen_link(view, old, then)) is None:
            return
        if suspect is None:
            suspect = self.suspects[branch.path, True] = Suspect(
                branch.path, Shape.CHAIN, then, [Point(then, 0, {})], 0
            )
        # A chain is measured in steps: a pause between two of its links is part of its period.
        suspect.add(Point(step, step - suspect.since, {}))
        suspect.note_graph(view, link, old)

    def _unseen_link(self, view: graphs.GraphView, old: graph.Witness, then: int) -> Layer | None:
        """A step's share of a chain whose links the walk did not get to, by the numbers of the two heads."""
        number = view.head.number
        if number < old.number or (view.whole and old.number not in view.numbers):
            return None
        # A device's backward thread numbers its nodes by itself, so they seem older than they can be.
        foreign = self._clock.step_of(number) <= then
        if not (foreign or (not view.whole and self._nothing_else_keeps_graphs())):
            return None
        return view.own.scaled((number - old.number) / (self._clock.step - then) / view.own.nodes)

    def _nothing_else_keeps_graphs(self) -> bool:
        """Then a holder's earlier graph can be alive only because its present one, too deep to walk, hangs on it."""
        others = (each for each in self.growing() if each.shape is not Shape.CHAIN)
        kept = any(each.profile and each.profile.cycle if each.unreached else each.keeps_graphs for each in others)
        return self._wide_updates > _TO_FIND_CYCLES and not kept

    def _view(self, heads: list[torch.Tensor], counted: set[int]) -> graphs.GraphView | None:
        self._views_left -= 1
        return graphs.view(heads, self._clock, counted) if self._views_left >= 0 else None


def _size(tally: dict[str, float]) -> float:
    return sum(bytes_in(tally).values()) + sizes.NODE_BYTES * tally.get(GRAPHS, 0)
