"""Totals what is held under each path from the roots, in bounded time and memory.

The walk is breadth first and takes all objects of one path shape together. An object counts under the
first, and so the shortest, path to reach it. A large group is sampled and scaled up.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from leakguard.inspect.heap import sizes
from leakguard.inspect.heap.edges import ITEMS, edges
from leakguard.inspect.heap.layout import Kind, Layout, Layouts
from leakguard.inspect.heap.roots import UNREACHED, Path, Root
from leakguard.inspect.heap.sizes import HOST
from leakguard.probes.graph import has_graph

SECONDS = 0.3
_MOST_OBJECTS = 150_000
_MOST_IN_GROUP = 2048
_MOST_LABELS = 32
_HEADS_KEPT = 4
_UNCOUNTED = (Kind.SHARED, Kind.OWN)

Tally = defaultdict[str, float]
"""Bytes by place (`host`, `cuda:0`), and these counts, whose names start with `#`."""
TENSORS, GRAPHS, HANDLES, FRAMES, OPAQUE = "#tensors", "#graphs", "#handles", "#frames", "#opaque"
SHARED = "#shared"  # the handles that are tensors in shared memory
STORED, SHOWN = "#stored", "#shown"  # bytes of tensor and array storage, and the bytes that their views show


def bytes_in(tally: dict[str, float]) -> dict[str, float]:
    return {place: amount for place, amount in tally.items() if place[0] != "#"}


@dataclass(slots=True, eq=False)
class Branch:
    path: Path
    parent: Branch | None
    items: float = 0.0
    capacity: float = 0.0
    own: Tally = field(default_factory=lambda: defaultdict(float))
    total: Tally = field(default_factory=lambda: defaultdict(float))
    """With everything below."""
    heads: list[torch.Tensor] = field(default_factory=list)
    """The last few tensors here that have a graph."""


_Group = list[tuple[Sequence[Any], float]]  # objects, and how many each stands for


class Census:
    """Holds the user's objects, so it must not outlive the hook call."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self.branches: dict[Path, Branch] = {}
        self.roots: dict[Path, Root] = {}
        self.seen: dict[int, Any] = {}
        self.storages: set[int] = set()
        self.reached_storages = self.storages
        """Those that variables hold."""
        self.loaders: list[Any] = []
        self.cycles: dict[Path, Path] = {}
        """For an unreached root: the path that leads from it back to itself."""
        self.finished = True
        self._layouts = Layouts()
        self._queue: deque[tuple[Branch, _Group]] = deque()
        self._unreached: dict[int, Path] = {}
        self._seconds_left = seconds

    def count(self, roots: Iterable[Root]) -> Census:
        """Add what these roots reach and earlier ones did not."""
        known = len(self.branches)
        for root in roots:
            self.roots[root.path] = root
            branch = self.branches[root.path] = Branch(root.path, None, len(root.objects))
            self._queue.append((branch, [(root.objects, 1.0)]))
            if root.path.scope == UNREACHED:
                if not self._unreached:
                    self.reached_storages = set(self.storages)
                self._unreached.update(dict.fromkeys(map(id, root.objects[-64:]), root.path))
        deadline = time.thread_time() + self._seconds_left
        while self._queue and len(self.seen) < _MOST_OBJECTS and time.thread_time() < deadline:
            self._visit(*self._queue.popleft())
        self._seconds_left = deadline - time.thread_time()
        self.finished &= not self._queue
        self._queue.clear()
        for branch in reversed(list(self.branches.values())[known:]):
            _add(branch.total, branch.own)
            if branch.parent is not None:
                _add(branch.parent.total, branch.total)
        return self

    def below(self, path: Path) -> list[Branch]:
        """The branch at `path` and all under it."""
        depth = len(path.labels)
        return [b for p, b in self.branches.items() if p.root == path.root and p.upto(depth) == path]

    def largest(self, most: int = 5) -> list[tuple[Path, dict[str, float]]]:
        """The biggest holders, each named as deeply as most of its memory allows."""
        held = {branch: sum(bytes_in(branch.total).values()) for branch in self.branches.values()}
        heir = {b.parent: b for b, size in held.items() if b.parent and size > 0.8 * held[b.parent]}
        holders = []
        for branch in sorted((b for b in held if b.parent is None), key=held.__getitem__, reverse=True)[:most]:
            tally = bytes_in(branch.total)
            while branch in heir:
                branch = heir[branch]
            holders.append((branch.path, tally))
        return holders

    def _visit(self, branch: Branch, group: _Group) -> None:
        members = self._unseen(branch, group)
        most = max(8, _MOST_IN_GROUP // max(1, len(members)))
        storages: dict[int, tuple[sizes.Block, float]] = {}
        groups: dict[str, tuple[Branch, _Group]] = {}
        for thing, layout, weight in members:
            self._weigh(thing, layout, weight, branch, storages)
            if layout.kind is Kind.ATOM:
                continue
            for edge in edges(thing, layout, most):
                if edge.label not in groups:
                    if len(edge.children) == 1 and edge.label != ITEMS and self._is_trivial(edge.children[0]):
                        continue
                    groups[edge.label] = self._child(branch, edge.label), []
                child, waiting = groups[edge.label]
                child.items += edge.entries * weight
                child.capacity += edge.capacity * weight
                waiting.append((edge.children, edge.weight * weight))
        for block, weight in storages.values():
            branch.own[block.place] += block.size * weight
            branch.own[STORED] += block.size * weight
            branch.own[HANDLES] += block.shared * weight
            branch.own[SHARED] += block.shared * weight
        self.storages.update(storages)
        self._queue.extend(groups.values())

    def _is_trivial(self, thing: object) -> bool:
        """Most attributes are flags and empty hook tables; giving each a branch would double the work."""
        layout = self._layouts.of(thing)
        if layout.kind in (Kind.MAPPING, Kind.SEQUENCE):
            return not layout.user_classes and not layout.base.__len__(thing)
        return layout.kind in _UNCOUNTED or (layout.kind is Kind.ATOM and sizes.own_bytes(thing, layout) < 128)

    def _unseen(self, branch: Branch, group: _Group) -> list[tuple[Any, Layout, float]]:
        entries = [(thing, weight) for things, weight in group for thing in things]
        stride = -(-len(entries) // (2 * _MOST_IN_GROUP)) | 1
        sample = entries[(len(entries) - 1) % stride :: stride]
        # What a sample meets twice is shared, and stands for itself alone.
        times = Counter(id(thing) for thing, _ in sample) if len(sample) > 1 else None
        members = []
        for thing, weight in sample:
            if id(thing) in self.seen:
                if branch.parent is not None and self._unreached.get(id(thing)) == branch.path.upto(0):
                    self.cycles.setdefault(branch.path.upto(0), branch.path)
                continue
            self.seen[id(thing)] = thing
            layout = self._layouts.of(thing)
            if layout.kind not in _UNCOUNTED:
                members.append((thing, layout, 1.0 if times and times[id(thing)] > 1 else weight * stride))
        return members

    def _weigh(
        self, thing: Any, layout: Layout, weight: float, branch: Branch, storages: dict[int, tuple[sizes.Block, float]]
    ) -> None:
        own = branch.own
        own[HOST] += sizes.own_bytes(thing, layout) * weight
        if layout.kind is Kind.TENSOR:
            own[TENSORS] += weight
            for block in sizes.blocks(thing):
                own[SHOWN] += block.used * weight
                if block.identity not in self.storages:
                    storages[block.identity] = block, 1.0 if block.identity in storages else weight
            if has_graph(thing):
                own[GRAPHS] += weight
                branch.heads = [*branch.heads[1 - _HEADS_KEPT :], thing]
        elif layout.kind is Kind.ARRAY:
            owned, shown = sizes.array_use(thing)
            own[STORED] += owned * weight
            own[SHOWN] += shown * weight
        elif layout.kind is Kind.FRAME:
            own[FRAMES] += weight
        elif layout.is_handle:
            own[HANDLES] += weight
        elif layout.hides_memory:
            own[OPAQUE] += weight
        elif issubclass(layout.cls, torch.utils.data.DataLoader):
            self.loaders.append(thing)
        if branch.path.labels[-1:] == (".base",):
            own[SHOWN] = 0  # only the views above are in the user's hands

    def _child(self, branch: Branch, label: str) -> Branch:
        labels = branch.path.labels
        if len(labels) >= _MOST_LABELS:
            return branch
        if labels.count(label) >= (8 if label == ITEMS else 3):
            # A linked structure: fold it onto itself, so that its length shows as a count.
            return self.branches[branch.path.upto(len(labels) - labels[::-1].index(label))]
        path = Path(branch.path.root, branch.path.scope, (*labels, label))
        if path not in self.branches:
            self.branches[path] = Branch(path, branch)
        return self.branches[path]


def _add(tally: Tally, more: Tally) -> None:
    for key, amount in more.items():
        tally[key] += amount
