"""Thin layers that feed the guard from a framework or a loop. No other package knows a framework."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Lets `leakguard.integrations.transformers` be reached after a bare `import leakguard`."""
    if name != "transformers":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
