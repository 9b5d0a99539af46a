"""`detach_spent`, `detach_stale` and `clear_ctx`. What is not proved spent is left to `detach_stale`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from leakguard import torch_private
from leakguard.errors import LeakGuardError
from leakguard.probes import graph
from leakguard.torch_private import TensorBase

_MOST_FAILURES = 16  # in a row; each failed proof uses up touches
_STATE = (torch.Tensor, np.ndarray)


def _with_graphs(things: Sequence[Any]) -> Iterator[torch.Tensor]:
    return (thing for thing in things if issubclass(type(thing), torch.Tensor) and graph.has_graph(thing))


def _spent(things: Sequence[Any]) -> Iterator[torch.Tensor]:
    failures = 0
    for tensor in _with_graphs(things):
        if graph.is_spent(tensor):
            failures = 0
            yield tensor
        elif (failures := failures + 1) >= _MOST_FAILURES:
            return


def _detach(tensor: torch.Tensor) -> bool:
    if torch_private.view_base(tensor) is not None:  # torch refuses
        return False
    for _, hooks in torch_private.tensor_hooks(tensor):
        hooks.clear()  # they can never fire again, and may be what keeps the tensor
    TensorBase.detach_(tensor)
    return True


def detach_spent(things: Sequence[Any]) -> bool:
    return sum(map(_detach, _spent(things))) > 0


def detach_stale(things: Sequence[Any]) -> bool:
    """A later backward pass no longer reaches what was behind these tensors."""
    return sum(map(_detach, _with_graphs(things))) > 0


def clear_ctx(things: Sequence[Any]) -> bool:
    """Drop the tensors that spent custom Functions behind these tensors keep as attributes."""
    cleared = False
    for tensor in _spent(things):
        for visit in graph.Walk([tensor], graph.MOST_CLOSED // 2).visits:
            if torch_private.is_python_function(type(visit.node)) and not torch_private.is_compiled(visit.node):
                names = [name for name, value in vars(visit.node).items() if _is_state(value)]
                if names and graph.is_spent(visit.node):
                    _clear(visit.node, names)
                    cleared = True
    return cleared


def _is_state(value: object) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]  # type: ignore[attr-defined]
    return any(issubclass(type(part), _STATE) for part in parts)


def _clear(ctx: torch_private.Node, names: list[str]) -> None:
    function = torch_private.function_class(type(ctx)).__name__
    message = (
        f"LeakGuard's clear_ctx released ctx.{names[0]} of {function} after its backward pass, and that node "
        "is being run again. Pass retain_graph=True to the first pass, or take clear_ctx out of `mitigations`."
    )

    def refuse(gradients: object) -> None:
        raise LeakGuardError(message)

    ctx.register_prehook(refuse)
    for name in names:
        del vars(ctx)[name]
