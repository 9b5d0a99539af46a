"""Judging the few, far-apart reads of DataLoader workers."""

import pytest

from leakguard.inspect.source.loaders import Candidate, Loaders
from leakguard.judge import workers
from leakguard.judge.trend import find_trends
from leakguard.model.evidence import Situation
from leakguard.model.sample import GIB, MIB, Ceiling, Room
from leakguard.model.series import Series
from leakguard.probes.clock import Clock

STEPS = (20, 64, 80, 96, 112, 160, 192, 224)


def is_due(private, anon, steps_to_fill, now):
    history, clock = {"worker_memory": Series(), "worker_anon": Series()}, Clock()
    for step in STEPS:
        history["worker_memory"].add(step, private(step) * MIB)
        history["worker_anon"].add(step, anon(step) * MIB)
    for clock.step in range(120, now, 120):
        clock.end_epoch()
    clock.step = now
    loaders = Loaders(Candidate("dataset.cache", None, None, steps_to_fill), persistent=True)
    situation = Situation(clock, find_trends(history), history, Room([Ceiling("RAM", 16 * GIB, GIB)]))
    (lead,) = workers.leads(loaders, situation)
    return lead.due


@pytest.mark.parametrize(("steps_to_fill", "due"), [(125_000, True), (1000, False)])
def test_pages_copied_once_do_not_hide_a_cache_that_will_not_fit(steps_to_fill, due):
    assert is_due(lambda step: 0.4 * step + 20 * (step > 30), lambda step: 0.4 * step, steps_to_fill, 230) == due


def test_growth_does_not_age_while_workers_go_unread():
    assert not is_due(lambda step: 0.4 * step, lambda step: 0.4 * step, None, 5000)
