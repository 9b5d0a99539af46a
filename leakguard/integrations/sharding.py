"""How much larger a sharded model is once it is gathered to be saved."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from leakguard.inspect.heap import sizes


def saved_bytes(model: Any, tensors: Iterable[torch.Tensor], is_gathered: bool) -> float:
    """The bytes of a model's or an optimiser's tensors in a checkpoint: this rank's shards, or all of them."""
    plain, spread = [], 0
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for tensor in tensors:
        if isinstance(tensor, dtensor):  # It has the shape of the whole.
            part: Any = tensor
            spread += (part if is_gathered else part.to_local()).numel() * part.element_size()
        else:
            plain.append(tensor)
    return spread + sizes.stored_bytes(plain) * (_shards(model) if is_gathered else 1)


def _shards(model: Any) -> int:
    """The ranks over which FSDP's wrapper splits each parameter. A hybrid strategy counts one copy's ranks only."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, torch.nn.Module):
        return 1
    wrappers = (each for each in model.modules() if isinstance(each, fsdp.FullyShardedDataParallel))
    return max((w.world_size for w in wrappers if w.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD), default=1)
