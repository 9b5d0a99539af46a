"""What an accelerator does, and the same test on the CPU where that has a meaning."""

import contextlib
import resource
import sys
from unittest import mock

import psutil
import pytest
import torch
from devices import device_block, on_each_device, place, raw_malloc
from drawn import Model, curves, keep_loss, loader, slope, told, trainer
from isolation import isolated

import leakguard
from leakguard.model.sample import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and resource limits")


def train(device, steps, each_step, **settings):
    """Returns the findings. `each_step(step, loss)` plants the fault."""
    layer = torch.nn.Linear(64, 64, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with leakguard.watch(**settings) as guard:
        for step in range(steps):
            optimizer.zero_grad()
            loss = layer(torch.randn(32, 64, device=device)).square().mean()
            loss.backward()
            optimizer.step()
            each_step(step, loss)
            guard.step()
    return guard.findings


def cap_memory(device, room):
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    else:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, resource.RLIM_INFINITY))


@on_each_device
@pytest.mark.parametrize("leaks", [True, False])
@isolated
def test_a_real_out_of_memory_error_is_explained_and_let_through(device, leaks):
    kept = []

    def take_memory(step, loss):
        if step == 5:
            cap_memory(device, 1024 * MIB)
        if leaks or step == 100:
            kept.append(torch.empty((8 if leaks else 2048) * MIB, dtype=torch.uint8, device=device))

    with told() as messages, pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
        train(device, 300, take_memory)
    assert ("because of a leak" if leaks else "one step is too large") in messages[-1]
    assert ("held by    kept[]" in messages[-1]) == leaks


@pytest.mark.gpu
@isolated
def test_a_raw_cuda_malloc_leak_is_seen_by_nvml_alone(tmp_path):
    # With a threshold, since in a container NVML gives only the whole device, which the guard does not judge.
    settings = {"log_dir": tmp_path, "action": "log", "thresholds": {"device_driver": {"growth": "400 MiB"}}}
    (finding,) = train("cuda", 300, lambda step, loss: raw_malloc(2 * MIB), **settings)
    drawn = curves(tmp_path)
    assert slope(drawn["leakguard/device_driver_mib"]) == pytest.approx(2, rel=0.2)
    assert slope(drawn["leakguard/device_reserved_mib"]) == pytest.approx(0, abs=0.01)
    assert (finding.cause, finding.signal) == ("native-heap", "device_driver")
    assert finding.growth["cuda:0"] == pytest.approx(2 * MIB, rel=0.2)


@pytest.mark.gpu
@isolated
def test_empty_cache_gives_back_what_is_reserved_and_says_how_much():
    settings = {"mitigations": ["empty_cache"], "thresholds": {"device_reserved": {"growth": "200 MiB"}}}

    def spike(step, loss):
        if step == 50:
            device_block(256 * MIB)

    (finding,) = train("cuda", 200, spike, action="mitigate", **settings)
    assert torch.cuda.memory_reserved() < 200 * MIB
    assert finding.mitigation.applied == ("empty_cache",)
    assert finding.mitigation.freed_bytes == pytest.approx(256 * MIB, rel=0.1)


@on_each_device
@isolated
def test_mixed_precision_is_quiet_and_unchanged_and_its_leak_is_found(device, tmp_path):
    options = {"accelerator": device, "devices": 1, "precision": "16-mixed" if device == "cuda" else "bf16-mixed"}
    weights, holders = [], []
    for habit, enabled in ((None, False), (None, True), (keep_loss, True)):
        torch.manual_seed(0)
        model, guard = Model(habit), leakguard.LeakGuard(action="log", enabled=enabled)
        trainer(tmp_path, guard, **options).fit(model, loader(120))
        weights.append([parameter.tolist() for parameter in model.parameters()])
        holders.append([finding.holder for finding in guard.findings])
    assert weights[0] == weights[1] == weights[2]
    assert holders == [[], [], ["model.kept[]"]]


@contextlib.contextmanager
def no_synchronising(device):
    """On the CPU, the calls that would wait for a GPU raise instead."""
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
                stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=RuntimeError("synchronizing")))
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device=device).item()
        yield


@on_each_device
@isolated
def test_measuring_diagnosing_and_mitigating_never_synchronise(device, tmp_path):
    losses, outputs = [], []

    def leak_twice(step, loss):
        losses.append(loss)
        outputs.append(torch.zeros(2**16, device=device))

    train(device, 2, lambda step, loss: None, enabled=False)  # cuBLAS starts up
    with told() as messages, no_synchronising(device):
        findings = train(device, 300, leak_twice, log_dir=tmp_path, log_every=1, action="mitigate")
    # The guard would turn the error into a warning.
    assert [message for message in messages if "Training goes on" in message] == []
    by_holder = {finding.holder: finding for finding in findings}
    assert by_holder["losses[]"].mitigation.applied == ("detach_spent",)
    assert by_holder["outputs[]"].growth[place(device)] == pytest.approx(2**18, rel=0.1)
