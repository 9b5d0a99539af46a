"""What a YAML file is read into: mappings, lists and uninterpreted text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


class Key(str):
    """A key that remembers its file and line, for messages."""

    where: str


@dataclass(frozen=True)
class Tagged:
    """Stands in for a value under a foreign tag, which no setting accepts."""

    tag: str

    def __str__(self) -> str:
        return f"a value tagged {self.tag}"


class Table(Mapping[str, object]):
    """A mapping that keeps repeated keys and its tag: they are errors only in LeakGuard's own section."""

    def __init__(self, pairs: list[tuple[Key, object]], where: str, foreign_tag: str | None = None) -> None:
        self.pairs = pairs
        self.where = where
        self.foreign_tag = foreign_tag
        self._values: dict[str, object] = dict(pairs)

    def __getitem__(self, key: str) -> object:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
