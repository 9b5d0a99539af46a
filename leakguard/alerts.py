"""How the guard speaks up about itself without harming the run."""

import logging
import warnings

from leakguard.errors import LeakWarning
from leakguard.wording import plain

log = logging.getLogger("leakguard")


def warn(message: str) -> None:
    # No line of the user's is at fault for the warning itself, and one of ours would only be noise under it.
    warnings.warn_explicit(message, LeakWarning, "leakguard", 0)


def caution(message: str) -> None:
    """Warn, and never raise, even where warnings are errors."""
    try:
        warn(message)
    except LeakWarning:
        log.warning(message)


def turned_off(part: str, error: BaseException) -> None:
    """Say that a part of the guard failed and that training goes on without it."""
    log.debug("%s failed", part, exc_info=error)
    caution(plain(f"LeakGuard: {part} is off for this run ({type(error).__name__}: {error}). Training goes on."))
