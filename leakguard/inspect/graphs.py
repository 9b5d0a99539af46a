"""What lies behind a holder's tensors: one step's graph, or a chain of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from leakguard import torch_private
from leakguard.inspect.heap import sizes
from leakguard.inspect.heap.census import STORED, Census, bytes_in
from leakguard.inspect.heap.roots import Path, Root
from leakguard.inspect.usercode import class_attribute
from leakguard.probes import graph
from leakguard.probes.clock import Clock

_KEPT_FOR_PROOFS = 250
_STATE = (torch.Tensor, np.ndarray, list, tuple, dict, SimpleNamespace)
_WRITES_IN_PLACE = ("Copy", "IndexPut", "IndexCopy", "IndexAdd", "MaskedScatter")


@dataclass(frozen=True)
class CtxState:
    """A Function that keeps tensors as a plain attribute."""

    function: type
    attribute: str
    size: float


@dataclass(frozen=True)
class Layer:
    """The nodes of one step, and what they keep."""

    nodes: float
    size: dict[str, float]
    ctx: CtxState | None

    def scaled(self, factor: float) -> Layer:
        return Layer(self.nodes * factor, {place: size * factor for place, size in self.size.items()}, self.ctx)

    def with_nodes(self, nodes: float) -> Layer:
        host = self.size.get(sizes.HOST, 0) + sizes.NODE_BYTES * (nodes - self.nodes)
        return Layer(nodes, {**self.size, sizes.HOST: host}, self.ctx)


@dataclass(frozen=True)
class GraphView:
    head: graph.Witness
    own: Layer
    """Made in the same step as the heads."""
    link: Layer | None
    """Per step, what the heads keep of earlier steps, if they reach two steps back or more."""
    spent: bool
    """A backward pass has freed some of it."""
    whole: bool
    exact: bool
    """Whether its sizes can be trusted: it was walked whole, and every node shows what it saves."""
    numbers: frozenset[int]
    landings: frozenset[int]
    """The nodes through which one step's graph hangs on an earlier one's."""
    own_landings: frozenset[int]
    """Those that look like earlier values of the holder itself: it carries the chain, and does not just hang on it."""

    @property
    def written_in_place(self) -> bool:
        return self.head.name.rpartition("::")[2].startswith(_WRITES_IN_PLACE)


def allowance() -> int:
    """A share of the touches that are left, so that there are always some for the next look."""
    return max(16, min(300, (graph.touches_left() - _KEPT_FOR_PROOFS) // 4))


def view(tensors: Sequence[torch.Tensor], clock: Clock, counted: set[int]) -> GraphView | None:
    """`counted` are the storages that variables hold, and that a graph therefore adds nothing to."""
    hops: dict[int, int] = {}  # by node number: the step boundaries crossed to get there

    def within_reach(visit: graph.Visit) -> bool:
        above = visit.parent_number
        crossed = above is not None and clock.step_of(above) != clock.step_of(visit.number)
        hops[visit.number] = hops.get(above, 0) + crossed  # type: ignore[arg-type]
        return hops[visit.number] < 2

    walk = graph.Walk(tensors, allowance(), within_reach)
    if not walk.heads:
        return None
    head = max(walk.heads, key=lambda visit: visit.number)
    layers = [[visit for visit in walk.visits if hops[visit.number] == hop] for hop in range(3)]
    landings = [c for visit in walk.visits for c in visit.children if hops[c.number] > hops[visit.number]]
    names = {visit.node.name() for visit in walk.heads}
    link = None
    if layers[2]:
        steps = {clock.step_of(visit.number) for visit in layers[1]}
        period = max(1, clock.step_of(head.number) - max(steps))
        link = _layer(layers[1], counted).scaled(1 / (len(steps) * period))
        if walk.cut_short:  # only a graph the size of a whole step's gets there
            link = link.with_nodes(max(link.nodes, clock.nodes_per_step() / period))
    return GraphView(
        head=head.witness(),
        own=_layer(layers[0], counted),
        link=link,
        spent=any(visit.saved()[0] for visit in walk.visits),
        whole=not walk.cut_short,
        exact=not walk.cut_short and all(torch_private.shows_saved(visit.node) for visit in walk.visits),
        numbers=frozenset(hops),
        landings=frozenset(visit.number for visit in landings),
        own_landings=frozenset(visit.number for visit in landings if visit.node.name() in names),
    )


def _layer(visits: list[graph.Visit], counted: set[int]) -> Layer:
    size: dict[str, float] = defaultdict(float, {sizes.HOST: sizes.NODE_BYTES * len(visits)})
    seen, ctx = set(counted), None
    for visit in visits:
        for block in (block for tensor in visit.saved()[1] for block in sizes.blocks(tensor)):
            if block.identity not in seen:
                seen.add(block.identity)
                size[block.place] += block.size
        if torch_private.is_python_function(type(visit.node)):
            for state, tally in _ctx_attributes(visit.node, seen):
                for place, amount in bytes_in(tally).items():
                    size[place] += amount
                ctx = state if ctx is None or state.size > ctx.size else ctx
    return Layer(len(visits), {place: amount for place, amount in size.items() if amount}, ctx)


def _is_state(cls: type) -> bool:
    return issubclass(cls, _STATE) or "__dataclass_fields__" in class_attribute(cls, "__dict__")


def _ctx_attributes(ctx: torch_private.Node, seen: set[int]) -> list[tuple[CtxState, dict[str, float]]]:
    """Tensors and arrays that a ctx holds directly or in containers; any other object is someone else's."""
    values = {n: v for n, v in vars(ctx).items() if _is_state(type(v)) and isinstance(n, str)}
    census = Census(seconds=0.02)
    census.storages = seen
    census.count(Root(Path(name), [value]) for name, value in values.items())
    function = torch_private.function_class(type(ctx))
    tallies = {name: census.branches[Path(name)].total for name in values}
    return [(CtxState(function, name, tally[STORED]), tally) for name, tally in tallies.items() if tally[STORED]]
