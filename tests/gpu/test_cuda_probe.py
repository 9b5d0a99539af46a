"""The device probe, against torch's own CUDA allocator."""

import os
import signal
from unittest import mock

import pytest
import torch
from devices import SimulatedGpu, device_block, on_simulated_gpu, raw_malloc, split_segment
from fake_hardware import NvmlFaults
from isolation import isolated

from leakguard.model.sample import GIB, MIB, Ceiling
from leakguard.probes.device import DeviceProbe, empty_cache
from leakguard.probes.nvml import NvmlProbe

CONTEXT = SimulatedGpu.CONTEXT_BYTES


def assert_silent(probe):
    assert (probe.read(), probe.allocated(), probe.devices(), probe.ceilings()) == ({}, None, [], [])
    assert NvmlProbe(probe).read() == {}
    empty_cache()


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@on_simulated_gpu
@isolated
def test_signals_are_offered_before_cuda_starts_and_appear_once_it_has():
    gpu, probe = SimulatedGpu(), DeviceProbe()
    assert_silent(probe)
    assert probe.absent() == NvmlProbe(probe).absent() == {}
    assert not torch.cuda.is_initialized()
    nvml = NvmlFaults(pytest.MonkeyPatch())
    assert (probe.allocated(), NvmlProbe(probe).absent(), gpu.contexts()) == (None, {}, [])
    assert nvml.inits == nvml.shutdowns == 1
    kept = device_block(MIB)
    assert probe.allocated() == kept.nbytes


@on_simulated_gpu
@isolated
def test_cuda_gives_every_allocator_signal_without_a_wait_or_a_reset():
    gpu = SimulatedGpu(8 * GIB)
    device_block(5 * GIB)
    device_block(6 * GIB)  # This fits only after a retry.
    torch.cuda.empty_cache()
    _kept = split_segment(4 * GIB, live=3 * GIB), pinned(8 * MIB)
    probe, waits = DeviceProbe(), gpu.synchronisations()
    probe.read(), probe.ceilings(), NvmlProbe(probe).read()
    assert probe.read() == {
        "device_allocated": 3 * GIB,
        "device_reserved": 4 * GIB,
        "device_peak": 6 * GIB,
        "device_fragmentation": 0.25,
        "device_split": GIB,
        "device_retries": 1,
        "host_pinned": 8 * MIB,
    }
    assert gpu.synchronisations() == waits


@pytest.mark.gpu
@isolated
def test_pinned_memory_includes_the_cache_only_where_torch_miscounts_bytes_in_use():
    _kept = device_block(MIB), pinned(8 * MIB)
    pinned(64 * MIB)
    assert DeviceProbe().read()["host_pinned"] == (8 if torch.__version__ >= "2.13" else 72) * MIB
    torch.__version__ = "2.9.1"
    assert DeviceProbe().read()["host_pinned"] == 72 * MIB


@on_simulated_gpu
@isolated
def test_a_device_that_comes_into_use_joins_the_sum_and_idle_ones_are_untouched():
    gpu, probe = SimulatedGpu(count=3), DeviceProbe()
    kept = [device_block(GIB)]
    assert probe.devices() == ["cuda:0"]
    kept.append(device_block(2 * GIB, "cuda:2"))
    assert [probe.allocated() for _ in range(40)][::39] == [GIB, 3 * GIB]
    assert probe.devices() == [ceiling.name for ceiling in probe.ceilings()] == ["cuda:0", "cuda:2"]
    assert gpu.contexts() == [0, 2]


@pytest.mark.gpu
@isolated
def test_an_emptied_device_reads_as_zero():
    probe = DeviceProbe()
    device_block(GIB)
    probe.read()
    torch.cuda.empty_cache()
    assert {probe.read()["device_reserved"] for _ in range(40)} == {0}


@pytest.mark.gpu
@isolated
def test_fragmentation_is_left_out_with_expandable_segments():
    made_before = DeviceProbe()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64, expandable_segments: True"
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    _kept = device_block(GIB)
    assert "device_fragmentation" not in made_before.read()
    assert list(DeviceProbe().absent()) == ["device_fragmentation"]


@pytest.mark.gpu
@isolated
def test_the_async_backend_gives_only_what_it_counts():
    _kept = device_block(GIB)
    torch.cuda.get_allocator_backend = lambda: "cudaMallocAsync"  # The real one is chosen when torch is loaded.
    assert set(DeviceProbe().read()) == {"device_allocated", "device_reserved", "device_peak", "host_pinned"}
    assert set(DeviceProbe().absent()) == {"device_fragmentation", "device_retries"}


@on_simulated_gpu
@isolated
def test_a_pluggable_allocator_gives_absent_signals():
    allocator = torch.cuda.CUDAPluggableAllocator(SimulatedGpu.LIBRARY, "pluggable_malloc", "pluggable_free")
    torch.cuda.change_current_allocator(allocator)
    _kept, probe = device_block(GIB), DeviceProbe()
    assert_silent(probe)
    assert "pluggable" in probe.absent()["device_allocated"]
    assert "pluggable" in NvmlProbe(probe).absent()["device_driver"]


@pytest.mark.gpu
@isolated
def test_a_real_failure_of_the_allocator_is_raised():
    def broken(index):
        raise RuntimeError("CUDA error: unknown error")

    device_block(MIB)
    torch.cuda.memory_stats_as_nested_dict = broken
    with pytest.raises(RuntimeError, match="unknown error"):
        DeviceProbe().read()


@on_simulated_gpu
@isolated
def test_old_torch_does_without_pinned_memory_and_the_fraction():
    SimulatedGpu(16 * GIB)
    del torch.cuda.host_memory_stats_as_nested_dict, torch.cuda.get_per_process_memory_fraction
    _kept, probe = device_block(GIB), DeviceProbe()
    assert "host_pinned" not in probe.read()
    assert probe.absent() == {"host_pinned": "needs torch 2.7"}
    assert probe.ceilings() == [Ceiling("cuda:0", 16 * GIB, GIB + CONTEXT)]


@on_simulated_gpu
@pytest.mark.parametrize(
    ("fraction", "others_gib", "capacity_gib", "headroom_gib"), [(1.0, 2, 16, 12), (0.5, 2, 8, 7), (0.5, 10, 8, 4)]
)
@isolated
def test_headroom_is_what_tensors_could_still_get(fraction, others_gib, capacity_gib, headroom_gib):
    SimulatedGpu(16 * GIB).give_to_other_jobs(others_gib * GIB)
    torch.cuda.set_per_process_memory_fraction(fraction)
    _kept = device_block(GIB)
    device_block(3 * GIB)
    raw_malloc(GIB - CONTEXT)
    (ceiling,) = DeviceProbe().ceilings()
    assert (ceiling.capacity, ceiling.headroom) == (capacity_gib * GIB, headroom_gib * GIB)


@on_simulated_gpu
@isolated
def test_empty_cache_runs_on_a_device_in_use_and_makes_no_other_context():
    gpu = SimulatedGpu(count=2)
    kept = device_block(GIB, "cuda:1")
    device_block(3 * GIB, "cuda:1")
    empty_cache()
    assert (torch.cuda.memory_reserved(1), torch.cuda.current_device(), gpu.contexts()) == (kept.nbytes, 0, [1])


@pytest.mark.gpu
@isolated
def test_empty_cache_does_nothing_during_capture():
    counter, calls = device_block(1), []
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.empty_cache = lambda: calls.append("empty_cache")
        counter += 1
        empty_cache()
    assert calls == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "reading"), [("memory_stats_as_nested_dict", "allocated"), ("mem_get_info", "ceilings")]
)
@isolated
def test_a_signal_handlers_error_is_not_taken_for_the_devices(call, reading):
    def handler(number, frame):
        raise RuntimeError("pre-empted")

    _kept, probe = device_block(MIB), DeviceProbe()
    signal.signal(signal.SIGUSR1, handler)
    interrupted = mock.patch.object(torch.cuda, call, lambda index: signal.raise_signal(signal.SIGUSR1))
    with interrupted, pytest.raises(RuntimeError, match="pre-empted"):
        getattr(probe, reading)()
