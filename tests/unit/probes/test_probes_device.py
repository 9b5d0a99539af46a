"""The device probe without CUDA, which tests/gpu covers: no accelerator, fakes of XPU and MPS, and errors."""

from __future__ import annotations

import pytest
import torch
from fake_hardware import FakeMps, FakeXpu

from leakguard.model.sample import GIB, Ceiling
from leakguard.probes.device import DeviceProbe, empty_cache, is_out_of_memory
from leakguard.probes.nvml import NvmlProbe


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
    assert probe.read() == {"device_allocated": GIB, "device_driver": 2 * GIB, "device_outside": GIB}
    assert probe.ceilings() == [Ceiling("mps:0", 8 * GIB, GIB)]
    assert NvmlProbe(probe).read() == NvmlProbe(probe).absent() == {}
    empty_cache()
    assert mps.reserved == GIB


@pytest.mark.parametrize("fake", [FakeXpu, FakeMps])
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
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 'out of memory'"), True),
        (RuntimeError("Last error:\nCuda failure 2 'out of memory'"), True),
        (RuntimeError("Last error:\nFailed to CUDA calloc 10485760 bytes"), True),
        (RuntimeError("Last error:\nCuda failure 'invalid argument'"), False),
        (RuntimeError("Triton Error [CUDA]: invalid argument"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), False),
        (RuntimeError("the replay buffer is out of memory slots"), False),
        (ValueError("CUDA error: out of memory"), False),
        (KeyboardInterrupt(), False),
    ],
)
def test_only_failed_allocations_are_out_of_memory(error, expected):
    assert is_out_of_memory(error) is expected
