"""YAML text as a tree, built straight from the parser's events.

No YAML constructor runs, so no tag executes anything, and a scalar stays the text that was typed until
the setting it belongs to says what it is: `012345678901` may be a fingerprint, and `off` a switch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from leakguard.config.tree import Key, Table, Tagged
from leakguard.errors import ConfigError
from leakguard.wording import plain

MAX_DEPTH = 64
MAX_ALIASED = 1_000_000
"""How many characters, roughly, aliases may add to a file."""

_NODE_WEIGHT = 10
_CORE = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!"} | {
    _CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge", "python/tuple")
}
_QUOTE_IT = "put text that has [ ] or starts with * in quotes"


def parse(text: str, path: str) -> object:
    """The file's one document: a `Table`, list, string or `Tagged`, or `None` if it is empty."""
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(text), path).document()
    except ConfigError:
        raise
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"{path}:{line}: not YAML text: it has the control character {text[error.position]}"
    except MarkedYAMLError as error:
        message = _syntax_message(error, text.split("\n"), path)
    except (AssertionError, ValueError, OverflowError) as error:  # ruamel's answer to `%YAML 1.9` or "\UFFFFFFFF"
        message = f"{path}: not valid YAML: {error}"
    raise ConfigError(plain(message))


def _syntax_message(error: MarkedYAMLError, lines: list[str], path: str) -> str:
    number = min(error.problem_mark.line, len(lines) - 1)
    line = lines[number]
    message = f"{path}:{number + 1}: not valid YAML: {error.problem}"
    if line.strip():
        message += f" in '{line.strip()[:80]}'"
    if error.context and error.context_mark and error.context_mark.line != number:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "\t" in line:
        return f"{message}; use spaces, not tabs"
    return f"{message}; {_QUOTE_IT}" if "[]" in line or "*" in line else message


class _Builder:
    def __init__(self, stream: Iterator[Any], path: str) -> None:
        self._stream = stream
        self._path = path
        self._anchors: dict[str, tuple[object, int] | None] = {}  # value and weight; None while still open
        self._weight = 0  # of everything so far, were its aliases written out
        self._aliased = 0

    def document(self) -> object:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent) and (node := self._node(event, 0)) is not None:
                if found is not None:
                    raise self._refused(event, "a second YAML document starts here; keep the settings in one")
                found = node
        return found

    def _node(self, event: Any, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise self._refused(event, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, events.AliasEvent):
            return self._alias(event)
        before = self._weight
        if event.anchor:
            self._anchors[event.anchor] = None
        node = self._value(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - before
        return node

    def _value(self, event: Any, depth: int) -> object:
        self._weight += _NODE_WEIGHT
        foreign_tag = None if event.tag in _PLAIN_TAGS else event.tag.replace(_CORE, "!!")
        if isinstance(event, events.MappingStartEvent):
            return Table(self._pairs(depth + 1), self._where(event), foreign_tag)
        node: object
        if isinstance(event, events.SequenceStartEvent):
            node = [self._node(child, depth + 1) for child in self._children()]
        else:
            self._weight += len(event.value)
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = None if is_null else event.value
        return Tagged(foreign_tag) if foreign_tag else node

    def _pairs(self, depth: int) -> list[tuple[Key, object]]:
        pairs: list[tuple[Key, object]] = []
        merged: list[Table] = []
        for event in self._children():
            name = self._node(event, depth)
            key = Key(name if isinstance(name, str) else "?")
            key.where = self._where(event)
            value = self._node(next(self._stream), depth)
            sources = value if isinstance(value, list) else [value]
            tables = [source for source in sources if isinstance(source, Table) and not source.foreign_tag]
            if key == "<<" and len(tables) == len(sources):
                merged += tables
            else:
                pairs.append((key, value))
        taken: set[str] = {key for key, _ in pairs}
        for table in merged:  # a mapping's own keys win, then those of the earlier source
            pairs += [pair for pair in table.pairs if pair[0] not in taken]
            taken.update(table)
        return pairs

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            raise self._refused(event, f"*{event.anchor[:80]} is an alias with no anchor; {_QUOTE_IT}")
        if (anchored := self._anchors[event.anchor]) is None:
            raise self._refused(event, f"the alias *{event.anchor[:80]} is recursive")
        node, weight = anchored
        self._weight += weight
        self._aliased += weight
        if self._aliased > MAX_ALIASED:
            raise self._refused(event, "aliases expand to too much data for a settings file")
        return node

    def _where(self, event: Any) -> str:
        return f"{self._path}:{event.start_mark.line + 1}"

    def _refused(self, event: Any, reason: str) -> ConfigError:
        return ConfigError(plain(f"{self._where(event)}: {reason}"))
