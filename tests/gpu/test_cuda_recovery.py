"""`recover_from_oom` tells cuBLAS's workspaces from memory that an attempt left on the device."""

import pytest
import torch
from devices import device_block
from isolation import isolated

import leakguard
from leakguard.model.sample import MIB
from runs import leak_warnings

pytestmark = pytest.mark.gpu


def fail_after(work):
    with leak_warnings() as shown, leakguard.recover_from_oom() as attempt:
        work()
        device_block(2**46)
    assert attempt.failed
    return attempt, shown


def learner():
    layer = torch.nn.Linear(64, 64, device="cuda")
    return lambda: layer(torch.randn(32, 64, device="cuda")).sum().backward()


@isolated
def test_first_use_workspaces_are_not_unreturned_memory():
    attempt, shown = fail_after(learner())
    assert shown == []
    assert attempt.unreturned_bytes < 16 * MIB


@pytest.mark.parametrize("is_first_use", [True, False])
@isolated
def test_a_kept_tensor_as_large_as_a_workspace_is_named(is_first_use):
    learn, kept = learner(), []
    if not is_first_use:
        learn()
    attempt, shown = fail_after(lambda: (learn(), kept.append(device_block(32 * MIB))))
    assert "kept[] 32.0 MiB" in shown[0]
    assert attempt.unreturned_bytes == pytest.approx(32 * MIB, abs=8 * MIB)


@isolated
def test_memory_that_no_tensor_holds_is_not_excused_twice():
    fail_after(learner())
    attempt, shown = fail_after(lambda: torch.cuda.caching_allocator_alloc(32 * MIB))
    assert attempt.unreturned_bytes == pytest.approx(32 * MIB, abs=4 * MIB)
    assert len(shown) == 1
