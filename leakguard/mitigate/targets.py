"""Finds the leaking objects again, cheaply enough to do so every few steps."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from leakguard import torch_private
from leakguard.diagnose import cycles, edges, survey
from leakguard.diagnose.layout import Kind, Layouts
from leakguard.diagnose.roots import Roots
from leakguard.diagnose.situation import Target
from leakguard.probes import graph

_ALL = 100_000


def find(target: Target, roots: Roots, newest: int | None) -> list[Any]:
    """Newest first. With `newest`, only that many entries of each container, or only young objects."""
    if target.cycle is not None:
        young = newest is not None or survey.heap_is_too_large()
        return list(_in_cycles(survey.oldest_first(2 if young else 3), target))[::-1]
    layouts, found = Layouts(), []
    for path in target.paths:
        root = roots.find(path)
        level = root.objects if root else []
        for label in path.labels:
            level = [child for thing in level for child in _last(thing, label, layouts, newest or _ALL)]
        found += level
    return found


def _last(thing: Any, label: str, layouts: Layouts, most: int) -> list[Any]:
    layout = layouts.of(thing)
    if label == edges.ITEMS and layout.base in (list, collections.deque):
        return list(itertools.islice(layout.base.__reversed__(thing), most))
    if label == edges.ITEMS and layout.kind is Kind.MAPPING and dict.__len__(thing) > most:
        return [part for item in list(itertools.islice(reversed(dict.items(thing)), most)) for part in item]
    return edges.children([thing], label, layouts, most)


def _in_cycles(things: list[Any], target: Target) -> Iterator[Any]:
    if target.cycle == cycles.CTX:
        for ctx in (thing for thing in things if torch_private.is_python_function(type(thing))):
            if torch_private.function_class(type(ctx)).__name__ == target.name:
                yield from _tensors_in(list(vars(ctx).values()), Layouts())
        return
    for tensor in (thing for thing in things if issubclass(type(thing), torch.Tensor)):
        if target.cycle == cycles.GRAD_CYCLE:
            yield edges.grad_of(tensor)
        elif target.cycle == cycles.HOOK and any(torch_private.tensor_hooks(tensor)):
            yield tensor
        elif target.cycle == cycles.SAVED_DATA and graph.has_graph(tensor):
            yield from (tensor for head in graph.heads_of([tensor], 1) if f"{target.name}>" in head.node.name())


def _tensors_in(things: list[Any], layouts: Layouts, depth: int = 3) -> Iterator[Any]:
    for thing in things:
        layout = layouts.of(thing)
        if layout.kind is Kind.TENSOR:
            yield thing
        elif depth and layout.kind in (Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE):
            yield from _tensors_in(
                [c for edge in edges.edges(thing, layout, 64) for c in edge.children], layouts, depth - 1
            )
