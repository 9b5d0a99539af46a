"""The variables from which holders are named, and the way back from a name to its objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from leakguard.inspect.heap import edges
from leakguard.inspect.heap.frames import scope_name, user_frames, variables
from leakguard.inspect.heap.layout import Layouts
from leakguard.inspect.usercode import is_user_module, module_globals

Named = Callable[[], Mapping[str, object]]
"""Gives the objects that a framework knows by role: `model`, `optimizer`, `dataset`."""

UNREACHED = "<unreached>"
"""The scope of objects that no variable reaches."""

_REPEATS = re.compile(r"((?:\.\w+|\.<[\w ]+>|\[\])+?)\1{2,}")


class Path(NamedTuple):
    root: str
    scope: str | None = None
    labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.root + _REPEATS.sub(r"\1\1...", "".join(self.labels))

    def upto(self, length: int) -> Path:
        return Path(self.root, self.scope, self.labels[:length])

    @property
    def is_linked(self) -> bool:
        """Whether it ends in a chain of objects, each of which refers to the next."""
        return str(self).endswith("...") and self.labels[-1] != edges.ITEMS

    def before_links(self) -> Path:
        """The path to a chain's first object."""
        return self.upto(self.labels.index(self.labels[-1])) if self.is_linked else self

    def ancestors(self) -> Iterator[Path]:
        return (self.upto(length) for length in range(len(self.labels)))


@dataclass
class Root:
    """Holds the user's objects, so it must not outlive the hook call."""

    path: Path
    objects: list[Any]
    code: CodeType | None = None
    """The function whose local this is."""
    file: str | None = None
    """The file whose global this is."""


@dataclass
class Roots:
    named: Named = dict
    adopted: list[Path] = field(default_factory=list)
    """Containers inside libraries that were seen to grow. The root of each is a module's name."""

    def collect(self) -> list[Root]:
        """In order of preference: of two equally short names for an object, the first is used."""
        found: dict[Path, Root] = {}
        for root in self._all():
            if root.path in found:
                found[root.path].objects += root.objects
            else:
                found[root.path] = root
        return list(found.values())

    def find(self, path: Path) -> Root | None:
        wanted = path.upto(0)
        return next((root for root in self._all() if root.path == wanted), None)

    def _all(self) -> Iterator[Root]:
        for name, value in self.named().items():
            yield Root(Path(name), [value])
        namespaces: dict[int, dict[str, Any]] = {}
        for frame in user_frames():
            namespaces[id(frame.f_globals)] = frame.f_globals
            for name, value in variables(frame).items():
                yield Root(Path(name, scope_name(frame.f_code)), [value], code=frame.f_code)
        for name, module in list(sys.modules.items()):
            if is_user_module(name):
                namespaces[id(module_globals(module))] = module_globals(module)
        for namespace in namespaces.values():
            yield from _globals(namespace)
        for path in self.adopted:
            start = module_globals(sys.modules.get(path.root)).get(path.labels[0][1:])
            yield Root(Path(str(path)), follow([start], path.labels[1:])[-1])


def _globals(namespace: dict[str, Any]) -> Iterator[Root]:
    module, file = namespace.get("__name__"), namespace.get("__file__")
    scope = module if isinstance(module, str) and module not in ("__main__", "__mp_main__") else None
    for name, value in list(namespace.items()):
        if isinstance(name, str) and not name.startswith("__"):
            yield Root(Path(name, scope), [value], file=file if isinstance(file, str) else None)


def follow(objects: list[Any], labels: tuple[str, ...], most: int = 2048) -> list[list[Any]]:
    """The objects at each level of a path, from its root's onwards."""
    layouts, levels = Layouts(), [objects]
    for label in labels:
        levels.append(edges.children(levels[-1], label, layouts, max(8, most // max(1, len(levels[-1])))))
    return levels
