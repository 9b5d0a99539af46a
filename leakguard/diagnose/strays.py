"""Finds containers that grow inside libraries, such as a logger's handlers, and a name for each."""

from __future__ import annotations

import collections
import gc
import linecache
from collections.abc import Container
from typing import Any

from leakguard.diagnose import survey
from leakguard.diagnose.layout import Kind
from leakguard.diagnose.paths import Search
from leakguard.diagnose.roots import Path
from leakguard.diagnose.usercode import is_user_file

_CONTAINERS: tuple[Any, ...] = (list, dict, set, collections.deque)
_LEAST_LENGTH = 2
_LEAST_GAIN = 2
_MOST_AT_ONCE = 12
_SEARCH_SECONDS = 0.4


class Strays:
    def __init__(self) -> None:
        self.compared = 0
        """The steps between the first scan and the latest."""
        self.unnamed: list[int] = []
        """The ids of containers that have grown."""
        self._first: dict[int, int] = {}
        self._first_step: int | None = None
        self._dealt_with: set[int] = set()

    def scan(self, step: int, reached: Container[int]) -> None:
        lengths = _lengths(reached)
        if self._first_step is None:
            self._first, self._first_step = lengths, step
            return
        self.compared = step - self._first_step
        gains = {key: size - self._first.setdefault(key, size) for key, size in lengths.items()}
        self._first = {key: self._first[key] for key in lengths}
        grown = [key for key, gain in gains.items() if gain >= _LEAST_GAIN and key not in self._dealt_with]
        self.unnamed = sorted(grown, key=gains.__getitem__, reverse=True)[:_MOST_AT_ONCE]

    def name(self) -> list[Path]:
        wanted, self.unnamed = self.unnamed, []
        self._dealt_with.update(wanted)
        routes = Search(wanted, None, _SEARCH_SECONDS).routes
        # Any module that imports a logger leads to all of them; the one that defines it gives the natural name.
        for home in {route.home for route in routes.values() if route.home != route.path.root}:
            at_home = [key for key, route in routes.items() if route.home == home]
            routes |= Search(at_home, None, _SEARCH_SECONDS / 20, only=home).routes
        return sorted({route.path for route in routes.values() if route.path.labels}, key=str)


def _lengths(reached: Container[int]) -> dict[int, int]:
    """By id, of the mutable containers that belong neither to the user nor to the guard."""
    groups = survey.by_type()
    own: list[Any] = [is_user_file, *(thing for kind, _, things in groups if kind is Kind.OWN for thing in things)]
    skipped = {id(linecache.cache)}
    for _ in range(2):  # through an instance's `__dict__`, where it has one
        own = [part for part in gc.get_referents(*own) if type(part) in _CONTAINERS and id(part) not in reached]
        skipped.update(map(id, own))
    # A dict of strings, numbers and arrays is not tracked by the collector; its owner is.
    owners = [thing for kind, _, things in groups if kind in (Kind.INSTANCE, Kind.CACHE) for thing in things]
    owners += [
        d
        for _, base, dicts in groups
        if base is dict
        for d in dicts
        if dict.__len__(d) < 500 and dict.__contains__(d, "__name__")
    ]
    untracked = [part for part in gc.get_referents(*owners) if type(part) is dict and not gc.is_tracked(part)]
    containers: list[tuple[Any, list[Any]]] = [(dict, untracked), *((base, things) for _, base, things in groups)]
    return {
        id(thing): length
        for base, things in containers
        if any(base is each for each in _CONTAINERS)
        for thing in things
        if (length := base.__len__(thing)) >= _LEAST_LENGTH and id(thing) not in reached and id(thing) not in skipped
    }
