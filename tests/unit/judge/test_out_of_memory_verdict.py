"""From the text of an out-of-memory error to its cause."""

from dataclasses import replace

import pytest
from built import evidence, series_of

from leakguard.inspect.failure import read_message
from leakguard.judge.out_of_memory import explain
from leakguard.judge.run import Run
from leakguard.model.evidence import Hoard
from leakguard.model.finding import Finding
from leakguard.model.sample import GIB, MIB, Ceiling, Room

AFTERWARDS = {"device_reserved": 30 * GIB, "device_allocated": 10 * GIB}


def message(free="1.00 GiB", cached="2.00 MiB", allowed=""):
    return (
        f"CUDA out of memory. Tried to allocate 4.00 GiB. GPU 1 has a total capacity of 80.00 GiB of which {free} is "
        f"free. {allowed}Of the allocated memory 10.00 GiB is allocated by PyTorch, and {cached} is reserved by "
        "PyTorch but unallocated."
    )


def explained(text, leaks=(), hoards=(), **mib_per_step):
    history = {name: series_of(lambda step, mib=mib: mib * MIB * step) for name, mib in mib_per_step.items()}
    room = Room(devices=[Ceiling(name, 80 * GIB, 79 * GIB) for name in ("cuda:0", "cuda:1")])
    run = Run(replace(evidence(step=416, heap=lambda step: 0, history=history), room=room))
    return explain(read_message(text)._replace(hoards=hoards), run, AFTERWARDS, leaks)


def leak_on(place, rate=MIB):
    return Finding("tensor-hoard", "device_allocated", "tensors pile up", place, holder=place, growth={place: rate})


@pytest.mark.parametrize(("cached", "cause"), [("3.99 GiB", "step-too-large"), ("4.00 GiB", "fragmentation")])
def test_only_the_cache_that_the_error_gives_can_be_fragmentation(cached, cause):
    assert explained(message(cached=cached)).cause == cause


@pytest.mark.parametrize(("mib", "cause"), [(7, "step-too-large"), (8, "unknown")])
@pytest.mark.parametrize("signal", ["device_allocated", "device_outside"])
def test_growth_explains_a_death_if_the_allocation_would_have_fitted_without_it(signal, mib, cause):
    assert explained(message(), **{signal: mib}).cause == cause


@pytest.mark.parametrize(
    ("gib", "entries", "is_known", "blamed"),
    [(4, 1, True, True), (2, 1, True, False), (6, 1, False, False), (6, 500, False, True), (4, 500, False, False)],
)
def test_a_holder_counted_at_the_death_is_blamed_though_no_trend_shows_it(gib, entries, is_known, blamed):
    """The request is 3 GiB short, and 10 GiB are in use."""
    hoards, leaks = [Hoard("cuda:1", {"cuda:1": gib * GIB}, entries)], [leak_on("cuda:1")] * is_known
    found = explained(message(), leaks, hoards, device_allocated=0)
    assert (found.holder, found.cause) == (("cuda:1", "tensor-hoard") if blamed else (None, "step-too-large"))


def test_free_memory_beyond_the_runs_own_fraction_is_no_room():
    failure = read_message(message(free="60.00 GiB", cached="1.00 GiB", allowed="14.00 GiB allowed; "))
    assert (failure.device, failure.free_bytes) == ("cuda:1", 3 * GIB)


def test_a_leak_is_blamed_only_on_the_device_that_ran_out():
    elsewhere = [leak_on("cuda:0", GIB), leak_on("host", GIB)]
    assert explained(message(), elsewhere, device_allocated=50).cause == "step-too-large"
    assert explained(message(), [*elsewhere, leak_on("cuda:1")], device_allocated=50).holder == "cuda:1"


@pytest.mark.parametrize(
    ("text", "library"),
    [
        ("Triton Error [CUDA]: out of memory", "Triton"),
        ("NCCL error: unhandled cuda error. Last error:\nCuda failure 2 'out of memory'", "NCCL"),
        ("NCCL error: unhandled cuda error. Last error:\nFailed to CUDA calloc 10485760 bytes", "NCCL"),
    ],
)
def test_a_library_that_cannot_use_torchs_cache_is_named(text, library):
    finding = explained(text)
    assert finding.signal == "device_allocated" and f"out of memory in {library}" in finding.title
    assert finding.notes[0] == f"torch keeps 20.0 GiB reserved but free, which {library} cannot use"
    assert ("the job must be restarted" in str(finding)) == (library == "NCCL")
    assert ("the allocation that failed was 10.0 MiB" in finding.notes) == ("calloc" in text)
