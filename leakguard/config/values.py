"""These functions read switches, choices, lists and paths. Each raises ValueError with what would work instead."""

import os
import re
from collections.abc import Collection, Set

from leakguard.config.entries import advice, fold, is_list, shown, unresolved

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_FINGERPRINT = re.compile(r"[0-9a-fA-F]{12}")


def is_unset(value: object) -> bool:
    """Python programmers write `None` for null, and YAML reads that as text."""
    return value is None or (isinstance(value, str) and fold(value) in ("", "none", "null"))


def switch(value: object) -> bool:
    word = fold(value) if isinstance(value, str | int) else None
    if word in ("0", "1"):
        return word == "1"
    if word not in _SWITCHES:
        raise ValueError(advice(word or "", ("true", "false")))
    return _SWITCHES[word]


def choice(value: object, names: Collection[str]) -> str:
    word = fold(value) if isinstance(value, str) else ""
    if word not in names:
        raise ValueError(advice(word, names))
    return word


def choices(value: object, names: Collection[str]) -> tuple[str, ...]:
    if is_unset(value):
        raise ValueError("write [] for none, or leave the key out for the default")
    chosen = []
    for item in _items(value):
        try:
            chosen.append(choice(item, names))
        except ValueError as error:
            raise ValueError(f"{shown(item)} is unknown: {error}") from None
    return tuple(dict.fromkeys(chosen))


def patterns(value: object) -> tuple[str, ...]:
    return tuple(_pattern(item) for item in _items(value) if not is_unset(item))


def folder(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
        if is_unset(value) or fold(value) in _SWITCHES:
            value = os.path.join(os.curdir, value)  # It must still be a folder when it is read back as text.
    if not isinstance(value, str) or fold(value) in _SWITCHES:
        raise ValueError("expected the path of a folder, or null")
    if any(character < " " for character in value):
        raise ValueError("the path has a control character; put a path with backslashes in single quotes")
    return os.path.expanduser(literal(value))


def literal(text: str) -> str:
    """Return free text, unless taking it as it stands would be a silent misreading."""
    if "${" in text:
        raise ValueError("${...} is not resolved here; write the value out, or pass Hydra's composed config")
    if text.startswith(("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")):
        raise ValueError("the quotes are curly; type straight ones")
    return text


def _items(value: object) -> list[object]:
    if isinstance(value, Set):
        return sorted(value, key=str)
    if not is_list(value):
        return [value]
    try:
        return [item for item in value if item is not None]
    except Exception as error:  # Hydra's lists resolve as they are read.
        raise ValueError(f"it {unresolved(error)}") from error


def _pattern(item: object) -> str:
    if isinstance(item, int) and 10**11 <= item < 10**12:
        return str(item)  # Another YAML parser took this fingerprint for a number, and lost no digit.
    if not isinstance(item, str):
        raise ValueError(f"expected holder patterns or fingerprints as text, not {shown(item)}; put each in quotes")
    text = literal(item.strip())
    return text.lower() if _FINGERPRINT.fullmatch(text) else text
