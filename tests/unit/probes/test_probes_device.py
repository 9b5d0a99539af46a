"""The device and NVML probes, against fakes of the hardware's API."""

from __future__ import annotations

import sys

import pynvml
import pytest
import torch
from fake_hardware import DRIVER_RESERVED, FakeCuda, FakeMps, FakeNvml, FakeXpu

from leakguard.model.sample import GIB, MIB, Ceiling
from leakguard.probes.device import DeviceProbe, empty_cache, is_out_of_memory
from leakguard.probes.nvml import NvmlProbe


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch, total=16 * GIB, allocated=GIB, count=3)


def assert_silent(probe):
    assert (probe.read(), probe.allocated(), probe.devices(), probe.ceilings()) == ({}, None, [], [])
    assert NvmlProbe(probe).read() == {}
    empty_cache()


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.xpu.is_available() or torch.backends.mps.is_available(), reason="has a GPU"
)
def test_a_machine_without_an_accelerator_gives_nothing_and_says_why():
    probe = DeviceProbe()
    assert_silent(probe)
    assert probe.absent()["device_allocated"] == "no accelerator"
    assert NvmlProbe(probe).absent() == {"device_driver": "no NVIDIA GPU"}


def test_signals_are_offered_before_cuda_starts_and_appear_once_it_has(monkeypatch):
    cuda = FakeCuda(monkeypatch, initialized=False)
    nvml, probe = FakeNvml(monkeypatch, cuda), DeviceProbe()
    assert_silent(probe)
    assert nvml.inits == 0
    assert probe.absent() == NvmlProbe(probe).absent() == {}
    assert nvml.inits == nvml.shutdowns
    cuda.initialized = True
    assert probe.allocated() is None
    cuda.allocated = MIB
    assert probe.allocated() == MIB


def test_cuda_gives_every_allocator_signal(cuda):
    cuda.allocated = 3 * GIB
    cuda.allocated, cuda.reserved, cuda.inactive_split, cuda.retries = 2 * GIB, 4 * GIB, GIB, 5
    cuda.pinned = 8 * MIB
    assert DeviceProbe().read() == {
        "device_allocated": 2 * GIB,
        "device_reserved": 4 * GIB,
        "device_peak": 3 * GIB,
        "device_fragmentation": 0.25,
        "device_retries": 5,
        "host_pinned": 8 * MIB,
    }


@pytest.mark.parametrize(("version", "mib"), [("2.13.0+cu130", 8), ("2.9.1", 72)])
def test_pinned_memory_includes_the_cache_only_where_torch_miscounts_bytes_in_use(cuda, monkeypatch, version, mib):
    monkeypatch.setattr(torch, "__version__", version)
    cuda.pinned, cuda.pinned_cached = 8 * MIB, 64 * MIB
    assert DeviceProbe().read()["host_pinned"] == mib * MIB


def test_a_device_that_comes_into_use_joins_the_sum_and_idle_ones_are_untouched(cuda):
    probe = DeviceProbe()
    assert probe.devices() == ["cuda:0"]
    cuda.gpus[2].allocated = 2 * GIB
    assert [probe.allocated() for _ in range(40)][::39] == [GIB, 3 * GIB]
    assert probe.devices() == [ceiling.name for ceiling in probe.ceilings()] == ["cuda:0", "cuda:2"]


def test_an_emptied_device_reads_as_zero(cuda):
    probe = DeviceProbe()
    probe.read()
    cuda.allocated = cuda.reserved = 0
    assert {probe.read()["device_reserved"] for _ in range(40)} == {0}


def test_fragmentation_is_left_out_with_expandable_segments(cuda, monkeypatch):
    cuda.expandable = True
    assert "device_fragmentation" not in DeviceProbe().read()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True")
    assert list(DeviceProbe().absent()) == ["device_fragmentation"]


def test_the_async_backend_gives_only_what_it_counts(cuda):
    cuda.backend = "cudaMallocAsync"
    assert set(DeviceProbe().read()) == {"device_allocated", "device_reserved", "device_peak", "host_pinned"}
    assert set(DeviceProbe().absent()) == {"device_fragmentation", "device_retries"}


def test_a_pluggable_allocator_gives_absent_signals(cuda):
    cuda.backend = "pluggable"
    probe = DeviceProbe()
    assert_silent(probe)
    assert "pluggable" in probe.absent()["device_allocated"]
    assert "pluggable" in NvmlProbe(probe).absent()["device_driver"]


def test_a_real_failure_of_the_allocator_is_raised(cuda, monkeypatch):
    def broken(index):
        raise RuntimeError("CUDA error: unknown error")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", broken)
    with pytest.raises(RuntimeError, match="unknown error"):
        DeviceProbe().read()


def test_old_torch_does_without_pinned_memory_and_the_fraction(cuda, monkeypatch):
    monkeypatch.delattr(torch.cuda, "host_memory_stats_as_nested_dict")
    monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
    probe = DeviceProbe()
    assert "host_pinned" not in probe.read()
    assert probe.absent() == {"host_pinned": "needs torch 2.7"}
    assert probe.ceilings() == [Ceiling("cuda:0", 16 * GIB, GIB)]


@pytest.mark.parametrize(
    ("fraction", "others_gib", "capacity_gib", "headroom_gib"), [(1.0, 2, 16, 12), (0.5, 2, 8, 7), (0.5, 10, 8, 4)]
)
def test_headroom_is_what_tensors_could_still_get(cuda, fraction, others_gib, capacity_gib, headroom_gib):
    cuda.reserved, cuda.outside, cuda.other_processes, cuda.fraction = 4 * GIB, GIB, others_gib * GIB, fraction
    (ceiling,) = DeviceProbe().ceilings()
    assert (ceiling.capacity, ceiling.headroom) == (capacity_gib * GIB, headroom_gib * GIB)


def test_empty_cache_runs_on_a_device_in_use_and_never_during_capture(monkeypatch):
    cuda = FakeCuda(monkeypatch, count=2)
    gpu = cuda.gpus[1]
    gpu.allocated, gpu.reserved, cuda.capturing = GIB, 4 * GIB, True
    empty_cache()
    assert gpu.reserved == 4 * GIB
    cuda.capturing = False
    empty_cache()
    assert (gpu.reserved, cuda.current) == (GIB, 0)


def test_xpu_gives_its_three_counters(monkeypatch):
    xpu, probe = FakeXpu(monkeypatch, total=8 * GIB, allocated=GIB), DeviceProbe()
    xpu.reserved = 2 * GIB
    assert probe.read() == {"device_allocated": GIB, "device_reserved": 2 * GIB, "device_peak": GIB}
    assert probe.ceilings() == [Ceiling("xpu:0", 8 * GIB, GIB)]
    assert NvmlProbe(probe).read() == {}
    empty_cache()
    assert xpu.reserved == GIB


def test_mps_gives_allocated_and_driver_memory_once_used(monkeypatch):
    mps, probe = FakeMps(monkeypatch, total=8 * GIB), DeviceProbe()
    assert_silent(probe)
    mps.allocated, mps.reserved = GIB, 2 * GIB
    assert probe.read() == {"device_allocated": GIB, "device_driver": 2 * GIB}
    assert probe.ceilings() == [Ceiling("mps:0", 8 * GIB, GIB)]
    assert NvmlProbe(probe).read() == NvmlProbe(probe).absent() == {}
    empty_cache()
    assert mps.reserved == GIB


@pytest.mark.parametrize("fake", [FakeCuda, FakeXpu, FakeMps])
def test_cpu_training_runs_beside_the_fakes(monkeypatch, fake):
    fake(monkeypatch, allocated=GIB)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    torch.optim.Adam(model.parameters()).step()
    assert DeviceProbe().allocated() == GIB


def test_a_real_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.cuda.OutOfMemoryError("Tried to allocate 2.00 GiB"), True),
        (MemoryError(), True),
        (RuntimeError("std::bad_alloc"), True),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB)"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), False),
        (RuntimeError("the replay buffer is out of memory slots"), False),
        (ValueError("CUDA error: out of memory"), False),
        (KeyboardInterrupt(), False),
    ],
)
def test_only_failed_allocations_are_out_of_memory(error, expected):
    assert is_out_of_memory(error) is expected


# NVML


@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_driver_memory_is_this_process_on_the_devices_in_use(cuda, monkeypatch, prefix):
    FakeNvml(monkeypatch, cuda).prefix = prefix
    cuda.outside, cuda.other_processes, cuda.gpus[1].other_processes, cuda.gpus[2].allocated = MIB, GIB, GIB, 2 * GIB
    probe = NvmlProbe(DeviceProbe())
    assert probe.read() == {"device_driver": 3 * GIB + MIB}
    assert probe.per_process


@pytest.mark.parametrize("listing", ["host", "zero", "none", "unsupported"])
@pytest.mark.parametrize("v2", [True, False])
def test_without_a_figure_for_our_pid_the_whole_device_counts_for_good(cuda, monkeypatch, listing, v2):
    nvml, probe = FakeNvml(monkeypatch, cuda, listing=listing, v2=v2), NvmlProbe(DeviceProbe())
    cuda.other_processes = 2 * GIB
    first = probe.read()
    nvml.listing, nvml.v2 = "own", True
    assert first == probe.read() == {"device_driver": 3 * GIB + (0 if v2 else DRIVER_RESERVED)}
    assert not probe.per_process


def test_losing_the_figure_for_our_pid_leaves_a_gap_not_a_jump(cuda, monkeypatch):
    nvml, probe = FakeNvml(monkeypatch, cuda), NvmlProbe(DeviceProbe())
    probe.read()
    nvml.listing = "host"
    assert probe.read() == {}


@pytest.mark.parametrize("visible", ["2,1", "GPU-00000002-1111-2222-3333-444444444444"])
def test_without_a_uuid_the_visible_devices_name_the_gpu(cuda, monkeypatch, visible):
    FakeNvml(monkeypatch, cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cuda.has_uuid, cuda.gpus[2].outside = False, 5 * GIB
    assert NvmlProbe(DeviceProbe()).read() == {"device_driver": 5 * GIB}


def test_without_a_uuid_mixed_gpus_are_not_guessed_at(cuda, monkeypatch):
    FakeNvml(monkeypatch, cuda).names[1] = "Faster GPU"
    cuda.has_uuid = False
    with pytest.raises(RuntimeError, match="set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        NvmlProbe(DeviceProbe()).read()


def test_nvml_is_started_once_and_shut_down_once(cuda, monkeypatch):
    nvml, probe = FakeNvml(monkeypatch, cuda), NvmlProbe(DeviceProbe())
    for call in (probe.read, probe.read, probe.close, probe.close, probe.read):
        call()
    assert (nvml.inits, nvml.shutdowns) == (1, 1)


def test_a_missing_driver_is_an_error_once_cuda_is_in_use(cuda, monkeypatch):
    FakeNvml(monkeypatch, cuda).error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    probe = NvmlProbe(DeviceProbe())
    with pytest.raises(RuntimeError, match="NVML did not start: NVML Shared Library Not Found"):
        probe.read()
    assert probe.absent() == {"device_driver": "NVML did not start: NVML Shared Library Not Found"}
    probe.close()


def test_a_missing_package_is_named(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(RuntimeError, match="install nvidia-ml-py"):
        NvmlProbe(DeviceProbe()).read()


def test_a_driver_that_fails_later_is_an_error_and_is_still_shut_down(cuda, monkeypatch):
    nvml, probe = FakeNvml(monkeypatch, cuda), NvmlProbe(DeviceProbe())
    probe.read()
    nvml.error = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(RuntimeError, match="NVML could not read the memory of cuda:0: GPU is lost"):
        probe.read()
    probe.close()
    assert nvml.shutdowns == 1


def test_rocm_has_no_nvml_and_no_error(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    probe = NvmlProbe(DeviceProbe())
    assert (probe.read(), probe.absent()) == ({}, {"device_driver": "no NVIDIA GPU"})
