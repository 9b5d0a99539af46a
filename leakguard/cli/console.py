"""Printing that suits any terminal, locale and pipe."""

from __future__ import annotations

import os
import sys


def fit(text: str) -> str:
    """`text`, with what standard output cannot encode spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str) -> None:
    try:
        print(fit(text), flush=True)
    except BrokenPipeError:  # `| head` has seen enough; Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
