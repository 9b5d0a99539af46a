"""One pass over the collector's objects, for what a census from the user's roots did not reach."""

from __future__ import annotations

import collections
import gc
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from leakguard import torch_private
from leakguard.diagnose.edges import grad_of
from leakguard.diagnose.layout import Kind, kind_of
from leakguard.diagnose.roots import UNREACHED, Path, Root
from leakguard.diagnose.usercode import class_attribute, is_user_class, is_user_file
from leakguard.probes.graph import has_graph

WITH_GRAD_GRAPH, WITH_GRAPH, PLAIN = "tensor with a graph in .grad", "tensor with a graph", "tensor"
CTX = " ctx"
_MOST_BLOCKS = 5_000_000
_LEAST_LENGTH = 4
_CONTAINERS = (list, dict, set, collections.deque)


def heap_is_too_large() -> bool:
    """Listing or collecting every object cannot be interrupted, and would then take seconds."""
    return sys.getallocatedblocks() > _MOST_BLOCKS


class Survey:
    """Holds the user's objects, so it must not outlive the hook call."""

    def __init__(self, reached: dict[int, Any]) -> None:
        self._by_type: dict[int, list[Any]] = collections.defaultdict(list)
        by_type = self._by_type
        for thing in gc.get_objects():
            by_type[id(type(thing))].append(thing)
        self._reached = reached
        self._kinds = {key: kind_of(type(things[0])) for key, things in by_type.items()}

    def unreached(self) -> tuple[list[Root], list[Root]]:
        """The user's objects, then tensors, by type: an object is the better name for a tensor that it holds."""
        objects: dict[str, list[Any]] = collections.defaultdict(list)
        tensors: dict[str, list[Any]] = {WITH_GRAD_GRAPH: [], WITH_GRAPH: [], PLAIN: []}
        for key, things in self._by_type.items():
            cls, kind = type(things[0]), self._kinds[key][0]
            if kind is Kind.TENSOR:
                for tensor in self._new(things):
                    tensors[tensor_group(tensor)].append(tensor)
            elif cls is FunctionType:
                for function in self._new(f for f in things if f.__closure__ and is_user_file(f.__code__.co_filename)):
                    objects[function.__name__].append(function)
            elif torch_private.is_python_function(cls):
                objects[torch_private.function_class(cls).__name__ + CTX] += self._new(things)
            elif kind is Kind.EXCEPTION or (kind not in (Kind.CLASS, Kind.OWN) and is_user_class(cls)):
                objects[class_attribute(cls, "__name__")] += self._new(things)
        return _as_roots(objects), _as_roots(tensors)

    def container_lengths(self) -> dict[int, int]:
        """By id, of the mutable containers that belong neither to the user nor to the guard."""
        holders, own = [], []
        for key, things in self._by_type.items():
            kind = self._kinds[key][0]
            if kind is Kind.OWN:
                own += things
            elif kind in (Kind.INSTANCE, Kind.CACHE):
                holders += things
        skipped: set[int] = set()
        for _ in range(2):  # through an instance's `__dict__`, where it has one
            own = [p for p in gc.get_referents(*own) if type(p) in _CONTAINERS and id(p) not in self._reached]
            skipped.update(map(id, own))
        # A dict of strings, numbers and arrays is not listed by the collector; its owner is.
        dicts = [each for each in self._by_type[id(dict)] if len(each) < 2000]
        untracked = [p for p in gc.get_referents(*holders, *dicts) if type(p) is dict and not gc.is_tracked(p)]
        groups = [(self._kinds[key][1], things) for key, things in self._by_type.items()]
        return {
            id(thing): length
            for base, things in [*groups, (dict, untracked)]
            if base in _CONTAINERS
            for thing in things
            if (length := base.__len__(thing)) >= _LEAST_LENGTH  # type: ignore[attr-defined]
            and id(thing) not in self._reached
            and id(thing) not in skipped
        }

    def _new(self, things: Iterable[Any]) -> list[Any]:
        return [thing for thing in things if id(thing) not in self._reached]


def tensor_group(tensor: Any) -> str:
    if has_graph(tensor):
        return WITH_GRAPH
    grad = grad_of(tensor)
    return WITH_GRAD_GRAPH if grad is not None and has_graph(grad) else PLAIN


def _as_roots(groups: dict[str, list[Any]]) -> list[Root]:
    return [Root(Path(name, UNREACHED), things) for name, things in groups.items() if things]
