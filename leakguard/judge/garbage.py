"""Tells garbage from a leak by collecting it, and owns up when the collector was not keeping up."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leakguard.engine.sampler import Sampler
from leakguard.inspect.heap import unreachable
from leakguard.inspect.heap.sizes import HOST
from leakguard.model.evidence import Lead, Situation
from leakguard.model.finding import Finding, fingerprint
from leakguard.model.sample import GIB, MIB
from leakguard.wording import size

_LEAST_OLD_TENSORS = 48 * MIB
_LEAST_ON_CTX = MIB  # a cycle that is a mistake whatever its size
_LEAST_SPAN = 1000


@dataclass(frozen=True)
class Collection:
    step: int = -1
    freed: float = 0
    freed_old: float = 0
    """The part that had outlived the frequent, young collections."""
    freed_on_device: float = 0
    nodes: float = 0
    nodes_left: float = 0
    files: float = 0


def collect(step: int, sampler: Sampler) -> Collection:
    if unreachable.heap_is_too_large():
        return Collection(step)
    before = sampler.in_use()
    gc.collect(1)
    middle = sampler.in_use()
    gc.collect()
    after = sampler.in_use()
    return Collection(
        step,
        freed=before.bytes - after.bytes,
        freed_old=middle.bytes - after.bytes,
        freed_on_device=before.device - after.device,
        nodes=before.nodes - after.nodes,
        nodes_left=after.nodes,
        files=before.files - after.files,
    )


def outlived(lead: Lead, collections: Sequence[Collection], now: Situation) -> bool:
    """Whether growth with no holder was mostly still there after the collections."""
    trend = now.trends[lead.signal]
    during = [each for each in collections if each.step >= trend.since]
    if not during or (steps := during[-1].step - trend.since) < 0.25 * trend.steps:
        return False
    if lead.signal == "autograd_nodes":
        # The collector may have got there first, since the last sample.
        return sum(each.nodes for each in during) < 0.4 * trend.rate * steps < during[-1].nodes_left
    if lead.signal == "open_files":
        return sum(each.files for each in during) < 0.4 * trend.rate * steps
    if sum(each.freed for each in during) < 0.4 * (lead.finding.bytes_per_step or 0) * steps:
        return True
    # There is garbage too. What counts then is how the level moves from one collection to another.
    span = during[-1].step - during[0].step
    early, late = (now.history[lead.signal].since(each.step + 1)[1] for each in (during[0], during[-1]))
    return span >= _LEAST_SPAN and bool(late) and min(late) - min(early) >= 0.8 * trend.rate * span


def backlog(collection: Collection, leads: Sequence[Lead], now: Situation) -> list[Lead]:
    """A lead if there was too much garbage: of tensors, whose size the collector cannot see, or of anything."""
    lead = max(leads, key=lambda each: (each.target is not None, each.finding.bytes_per_step or 0))
    device = next((place for place in lead.finding.growth if place != HOST), HOST)
    room = now.room.headroom(device if collection.freed_on_device > 0.5 * collection.freed else HOST)
    on_ctx = lead.finding.cause == "ctx-state"
    pile = max(collection.freed, lead.held_bytes if on_ctx else 0)
    of_tensors = lead.keeps_tensors and collection.freed_old >= _LEAST_OLD_TENSORS
    if not ((on_ctx and pile >= _LEAST_ON_CTX) or of_tensors) and collection.freed < min(GIB, 0.1 * room):
        return []
    finding = lead.finding
    if finding.holder is None:
        title = "reference cycles pile up faster than the garbage collector frees them"
        fix = "break the cycle, or call gc.collect() every few steps"
        identity = fingerprint("garbage")
        finding = Finding("reference-cycle", finding.signal, title, identity, growth=finding.growth, fix=fix)
    note = f"{size(pile)} had piled up since the garbage collector last got to it"
    return [replace(lead, finding=replace(finding, notes=(note,)), due=True, maybe_garbage=False, wants_trace=False)]
