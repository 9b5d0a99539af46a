"""Replacing an attribute for a while, where a library offers no hook."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """If someone has wrapped `value` meanwhile, it stays in their chain."""
    was_own, original = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)
