"""A path that has grown from one census to the next, and its figures over time."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from leakguard.inspect.graphs import GraphView, Layer
from leakguard.inspect.heap.census import GRAPHS, OPAQUE, bytes_in
from leakguard.inspect.heap.roots import UNREACHED, Path
from leakguard.inspect.source.hints import Profile
from leakguard.model.finding import Site
from leakguard.probes.clock import Clock
from leakguard.probes.graph import Witness

_MOST_POINTS = 16
_ABOVE_EARLIER_PEAK = 4
_FEW_EPOCHS = range(3, 32)


class Shape(enum.Enum):
    """How a holder grows."""

    MORE = enum.auto()
    """It gets more entries."""
    BIGGER = enum.auto()
    """Its entries get bigger."""
    CHAIN = enum.auto()
    """The graph behind it gets longer."""


class Point(NamedTuple):
    step: int
    value: float
    """Entries, bytes or steps of graph, by shape."""
    tally: dict[str, float]
    capacity: float = 0


@dataclass(eq=False)
class Suspect:
    path: Path
    shape: Shape
    since: int
    points: list[Point]
    rises: int = 1
    usual_peak: float | None = None
    """If it has been seen to shrink: the value up to which that is expected again."""
    in_scope: bool = True
    graph: GraphView | None = None
    graph_per_step: Layer | None = None
    origin: Witness | None = None
    """An early node of its graphs."""
    spent: bool = False
    """A backward pass has freed some of its graphs."""
    spent_at: float | None = None
    """Its value when that was first seen, since it last shrank."""
    profile: Profile | None = None
    traces: int = 0
    stored_at: Site | None = None
    """As traced; the profile has what the source suggests."""
    created_at: Site | None = None

    @property
    def unreached(self) -> bool:
        return self.path.scope == UNREACHED

    @property
    def established(self) -> bool:
        """Three censuses have each found more."""
        return self.rises >= 2 and len(self.points) >= 2

    @property
    def latest(self) -> Point:
        return self.points[-1]

    def add(self, point: Point) -> None:
        first, last = self.points[0], self.latest
        if point.step == last.step:
            if point.value >= last.value:
                return
            self.points = self.points[:-1] or self.points
        if point.value < last.value - 0.5 * (last.value - first.value):
            self.restart(point)
            return
        self.rises += point.value > last.value
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            del self.points[1:-8:2]

    def restart(self, point: Point) -> None:
        low = min(point.value, self.points[0].value)
        self.usual_peak = max(self.usual_peak or 0, low + _ABOVE_EARLIER_PEAK * (self.latest.value - low))
        self.since, self.points, self.rises = point.step, [point], 0
        self.origin = self.spent_at = None

    def note_chain_from(self, step: int) -> None:
        """A node of that step is alive. If the chain was cut, perhaps long before, a new one counts from there."""
        if self.origin is None:
            self.since, self.points = step, [Point(step, 0, {})]

    def note_graph(self, view: GraphView, per_step: Layer, origin: Witness) -> None:
        self.graph, self.graph_per_step, self.origin = view, per_step, self.origin or origin
        if view.spent and self.spent_at is None:
            self.spent, self.spent_at = True, self.latest.value

    @property
    def outlives_backward(self) -> bool:
        """It has grown since. A graph built over many steps is spent too, just before it is dropped."""
        return self.spent_at is not None and self.latest.value > self.spent_at

    def rise(self, key: str) -> float:
        return self.latest.tally.get(key, 0) - self.points[0].tally.get(key, 0)

    def rate(self, key: str) -> float:
        """Per step, of one count or place in the tally."""
        return self.rise(key) / max(1, self.latest.step - self.points[0].step)

    @property
    def value_rate(self) -> float:
        return (self.latest.value - self.points[0].value) / max(1, self.latest.step - self.points[0].step)

    @property
    def keeps_graphs(self) -> bool:
        return self.graph_per_step is not None and (self.shape is Shape.CHAIN or self.rise(GRAPHS) > 0)

    @property
    def hides_memory(self) -> bool:
        """It keeps extension objects or nodes whose size cannot be read."""
        return self.rise(OPAQUE) > 0 or (self.keeps_graphs and not (self.graph and self.graph.exact))

    @property
    def nodes_per_step(self) -> float:
        return self.graph_per_step.nodes if self.graph_per_step and self.keeps_graphs else 0.0

    def growth(self) -> dict[str, float]:
        """Bytes a step by place, with what its graphs keep."""
        rates = {place: self.rate(place) for place in bytes_in(self.latest.tally)}
        for place, size in self.graph_per_step.size.items() if self.graph_per_step and self.keeps_graphs else ():
            rates[place] = rates.get(place, 0) + size
        return {place: rate for place, rate in rates.items() if rate >= 1}

    @property
    def bytes_per_step(self) -> float:
        return sum(self.growth().values())

    @property
    def evenness(self) -> float:
        """The later half's rate over the earlier half's."""
        return _evenness(self.points)

    def evenness_by_epochs(self, clock: Clock) -> float | None:
        """If it grows only at epochs' ends. By steps, a few such stairs look as the censuses happened to fall."""
        points = [point._replace(step=clock.epoch_ends(self.points[0].step, point.step)) for point in self.points]
        within = [after.value - before.value for before, after in pairwise(points) if before.step == after.step]
        return _evenness(points) if within and not any(within) and points[-1].step in _FEW_EPOCHS else None


def _evenness(points: list[Point]) -> float:
    first, last = points[0], points[-1]
    if len(points) < 3:
        return float(last.value > first.value)
    middle = min(points[1:-1], key=lambda point: abs(2 * point.step - first.step - last.step))
    early = (middle.value - first.value) / max(1, middle.step - first.step)
    late = (last.value - middle.value) / max(1, last.step - middle.step)
    return late / early if early > 0 else float(late > 0)
