"""This module matches the keys that people type to the names we know, and says what is wrong and where."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeGuard, TypeVar

from leakguard.errors import ConfigError
from leakguard.wording import plain

T = TypeVar("T")


class Key(str):
    """A key from a file remembers its path and line, for messages."""

    where: str


@dataclass(frozen=True)
class Tagged:
    """This stands in for a value under a foreign tag, which no setting accepts."""

    tag: str

    def __str__(self) -> str:
        return f"a value tagged {self.tag}"


class Table(dict[str, object]):
    """A mapping from a file keeps its repeated keys and its tag, which are errors only in LeakGuard's own section."""

    def __init__(self, pairs: list[tuple[Key, object]], where: str = "", foreign_tag: Tagged | None = None) -> None:
        super().__init__(pairs)
        self.pairs, self.where, self.foreign_tag = pairs, where, foreign_tag


def fold(word: object) -> str:
    """Turn `Warmup-Steps` into `warmup_steps`, and full-width letters into plain ones."""
    text = unicodedata.normalize("NFKC", word if isinstance(word, str) else str(word))
    return re.sub(r"[-\s]", "_", text.strip().casefold())


def nearest(word: object, names: Iterable[str]) -> str | None:
    by_folded = {fold(name): name for name in names}
    close = difflib.get_close_matches(fold(word)[:80], by_folded, n=1)
    return by_folded[close[0]] if close else None


def advice(word: object, names: Collection[str]) -> str:
    close = nearest(word, names)
    choices = ", ".join(names)
    return f"did you mean '{close}'? Choose from {choices}" if close else f"choose from {choices}"


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def shown(value: object, depth: int = 2) -> str:
    """Write a value for a message, cut short however large or circular it is."""
    if isinstance(value, list | tuple | dict):
        if depth == 0:
            return "..."
        more = ["..."] if len(value) > 4 else []
        if isinstance(value, list | tuple):
            return "[" + ", ".join([shown(item, depth - 1) for item in value[:4]] + more) + "]"
        items = [f"{shown(key, 0)}: {shown(item, depth - 1)}" for key, item in islice(value.items(), 4)]
        return "{" + ", ".join(items + more) + "}"
    text = "null" if value is None else str(value)
    text = text if len(text) <= 80 else text[:77] + "..."
    return f"'{text}'" if isinstance(value, str) else text


def complaint(place: object, message: str) -> ConfigError:
    """The error starts with the file and line of `place`, if that is a key or mapping from a file."""
    where = place.where if isinstance(place, Key | Table) else None
    return ConfigError(plain(f"{where}: {message}" if where else message))


def unresolved(error: Exception) -> str:
    """Say why a lazy container, such as Hydra's, could not give a value."""
    return "cannot be resolved: " + (str(error).partition("\n")[0] or type(error).__name__)


@dataclass(frozen=True)
class Entry:
    """An entry has its key as it was typed, and a path such as `thresholds.host_rss.limit`."""

    key: str
    path: str
    value: Any

    def refused(self, reason: object) -> ConfigError:
        return complaint(self.key, f"{self.path} is {shown(self.value)}: {reason}")

    def read(self, reader: Callable[[Any], T]) -> T:
        try:
            return reader(self.value)
        except ConfigError:
            raise
        except ValueError as error:
            raise self.refused(error) from None


def keys_of(mapping: Mapping[Any, Any]) -> list[Any]:
    """List every key, repeats included, without resolving any value."""
    return [key for key, _ in mapping.pairs] if isinstance(mapping, Table) else list(mapping)


def entry(mapping: Mapping[Any, Any], key: Any, path: str) -> Entry:
    try:
        return Entry(key, path, mapping[key])
    except Exception as error:  # OmegaConf resolves on look-up, and its errors cannot be named without importing it.
        raise complaint(key, f"{path} {unresolved(error)}") from error


def entries(mapping: Mapping[Any, Any], names: Collection[str], parent: str = "") -> dict[str, Entry]:
    """Sort the entries under the names in `names`. Any other key, or one given twice, is an error."""
    if isinstance(mapping, Table) and mapping.foreign_tag:
        raise complaint(mapping, f"settings cannot be tagged {mapping.foreign_tag.tag}; remove the tag")
    found: dict[str, Entry] = {}
    for key in keys_of(mapping):
        name = fold(key)
        path = f"{parent}.{name}" if parent else name
        if name in found:
            raise duplicate(mapping, name, path)
        given = entry(mapping, key, path)
        if name not in names:
            # YAML reads {growth: 10,000} as two keys, `growth` and `000`.
            hint = "write numbers without commas" if name[:1].isdigit() else advice(key, names)
            inside = f" in {parent}" if parent else ""
            raise complaint(key, f"unknown key {shown(key)}{inside}, set to {shown(given.value)}: {hint}")
        found[name] = given
    return found


def named(mapping: Mapping[Any, Any], name: str) -> Entry | None:
    keys = [key for key in keys_of(mapping) if fold(key) == name]
    if len(keys) > 1:
        raise duplicate(mapping, name, name)
    return entry(mapping, keys[0], name) if keys else None


def duplicate(mapping: Mapping[Any, Any], name: str, path: str) -> ConfigError:
    first, second, *_ = (key for key in keys_of(mapping) if fold(key) == name)
    if isinstance(mapping, Table):
        before, after, *_ = (shown(value) for key, value in mapping.pairs if fold(key) == name)
        return complaint(second, f"duplicate key {path}, set to {after} here and to {before} at {first.where}")
    return complaint(second, f"duplicate key {path}, given as {shown(first)} and as {shown(second)}")
