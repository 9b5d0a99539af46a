"""`assert_no_leak`: keeps a leak fixed in a test suite."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from leakguard.config import ConfigSource, Settings, load_config
from leakguard.diagnose.usercode import adopt_package
from leakguard.errors import ConfigError
from leakguard.integrations.loop import Watch
from leakguard.report.outputs import Destination

if TYPE_CHECKING:
    from typing_extensions import Unpack


def assert_no_leak(
    step_fn: Callable[[], object], config: ConfigSource = None, *, steps: int = 200, **settings: Unpack[Settings]
) -> None:
    __tracebackhide__ = True
    chosen = load_config(config, **settings).model_copy(update={"action": "raise"})
    with Watch(chosen, Destination(), lambda: {"step_fn": step_fn}) as guard:
        for _ in range(steps):
            step_fn()
            guard.step()
