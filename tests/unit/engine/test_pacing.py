"""When probes are read. The clock is set by hand, so that no test depends on this machine's speed."""

import itertools
import random
import time

import pytest
import torch

from leakguard.engine.pacing import LEAST_GAP, Paced, PacedHeap
from leakguard.engine.sampling_rate import Tempo
from leakguard.model.sample import KIB, MIB
from leakguard.probes import backward
from leakguard.probes.clock import Clock

STEP_SECONDS = 0.01


class Still:
    def read(self):
        return {"host_heap": MIB}


def reads(cost, steps, ageing=1, thresholds=(), growing=False):
    """The batches at which a heap that takes `cost` seconds is read."""
    clock, paced, batches = Clock(), PacedHeap("the heap probe", Still(), "host_heap"), []
    clock.step_seconds = STEP_SECONDS
    paced.obey(thresholds)
    paced.suspect(growing)
    while (batch := max(20, paced.due)) <= steps:
        paced.read(batch)
        paced.cost = cost
        paced.plan(clock, ageing)
        batches.append(batch)
    return batches


def longest_gap(batches):
    return max(after - before for before, after in itertools.pairwise(batches))


@pytest.mark.parametrize("cost", [50e-6, 500e-6, 2e-3])
def test_a_long_run_spends_the_same_small_share_however_dear_the_read(cost):
    assert len(reads(cost, 200_000)) * cost / (200_000 * STEP_SECONDS) < 0.0004


@pytest.mark.parametrize("cost", [50e-6, 2e-3])
def test_a_calm_run_is_read_less_while_it_is_young(cost):
    assert 3 <= len(reads(cost, 500, ageing=3)) < 0.7 * len(reads(cost, 500))


def test_calm_never_makes_an_old_run_slower_to_notice_a_leak():
    assert longest_gap(reads(50e-6, 20_000, ageing=3)) == longest_gap(reads(50e-6, 20_000)) == LEAST_GAP


def test_calm_does_not_delay_a_threshold():
    assert reads(50e-6, 500, ageing=3, thresholds=["host_heap"]) == list(range(20, 501))


@pytest.mark.parametrize(("slow_reads", "is_put_off"), [(4, False), (8, True)])
def test_a_threshold_is_put_off_by_a_dear_probe_and_not_by_a_busy_moment(monkeypatch, slow_reads, is_put_off):
    clock, paced = Clock(), PacedHeap("the heap probe", Still(), "host_heap")
    paced.obey(["host_heap"])
    seconds = [1e-5] * 8 + [0.01] * slow_reads
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", itertools.chain.from_iterable((0, each) for each in seconds).__next__)
        for batch in range(len(seconds)):
            paced.read(40 + batch)
    paced.plan(clock, 1)
    assert (paced.due > paced.read_at + 1) == is_put_off


def test_a_dear_heap_is_read_more_while_something_grows():
    assert len(reads(2e-3, 5000, growing=True)) > 3 * len(reads(2e-3, 5000))


def test_a_probe_with_nothing_to_give_wakes_nobody():
    class Absent:
        read = dict

    paced = Paced("NVML", Absent(), "device_driver")
    assert paced.wakes
    paced.read(20)
    assert not paced.wakes


def test_late_growth_gets_more_reads_unless_they_are_dear():
    assert len(reads(50e-6, 2000, ageing=0.2)) > 1.5 * len(reads(50e-6, 2000))
    assert reads(2e-3, 2000, ageing=0.2) == reads(2e-3, 2000)


@pytest.mark.parametrize(("exact", "steps"), [(True, [1, 2, 3, 4, 4, 4, 4, 4]), (False, [1, 1, 2, 2, 3, 3, 4, 4])])
def test_the_clock_shares_out_the_nodes_of_idle_steps_and_counts_their_turns(monkeypatch, exact, steps):
    clock, leaf, nodes = Clock(), torch.ones(1, requires_grad=True), []
    clock.exact = exact
    for made, passes in [(1, 0), (1, 3), (1, 0), (5, 1)]:
        nodes += [leaf.exp().grad_fn._sequence_nr() for _ in range(made)]
        monkeypatch.setattr(backward, "passes", backward.passes + passes)
        clock.tick()
    clock.catch_up()
    assert [clock.step_of(node) for node in nodes] == steps
    assert (clock.step, clock.turns, clock.nodes_per_step()) == (4, 2, 2)


def ages(value_at):
    """By step, the age that the run is paced by."""
    tempo, found = Tempo(), {}
    for step in range(20, 1000, 4):
        tempo.note(step, "host_heap", value_at(step))
        found[step] = step * tempo.ageing(step)
    return found


def calm_steps(value_at):
    return [step for step, age in ages(value_at).items() if age > step]


@pytest.mark.parametrize(
    "value_at",
    [lambda step: MIB, lambda step: 32 * step, lambda step: MIB * (step % 12)],
    ids=["flat", "a list of floats", "sawtooth"],
)
def test_memory_that_goes_nowhere_is_soon_calm(value_at):
    assert set(range(56, 1000, 4)) <= set(calm_steps(value_at))


def test_noise_is_mostly_calm():
    noise = random.Random(0)
    assert len(calm_steps(lambda step: noise.uniform(0, 100 * MIB))) > 150


@pytest.mark.parametrize("rate", [KIB, MIB])
def test_a_leak_ends_the_calm_soon_and_for_good(rate):
    assert 300 <= calm_steps(lambda step: rate * max(0, step - 300))[-1] <= 330


def test_calm_returns_after_one_jump():
    steps = calm_steps(lambda step: 100 * MIB * (step >= 300))
    assert 300 not in steps and 400 in steps


def test_a_leak_that_begins_late_makes_the_run_young_again():
    found = ages(lambda step: MIB * max(0, step - 800))
    assert found[796] > 796 and found[808] < 100 and found[996] < 300


def test_one_jump_makes_it_young_only_for_a_moment():
    found = ages(lambda step: 100 * MIB * (step >= 800))
    assert found[800] < 100 and found[824] == 824
