"""The state in which the guard looks at the user's objects."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from leakguard import torch_private


@contextlib.contextmanager
def hands_off() -> Iterator[None]:
    """No `__torch_function__` runs, and no collection changes what is being counted."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch_private.without_overrides():
            yield
    finally:
        if collecting:
            gc.enable()
