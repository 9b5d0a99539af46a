"""The NVML probe, through the real nvidia-ml-py."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from devices import SimulatedGpu, device_block, on_simulated_gpu, raw_malloc
from fake_hardware import DRIVER_RESERVED, NvmlFaults
from isolation import isolated

from leakguard.model.sample import GIB, MIB
from leakguard.probes.device import DeviceProbe
from leakguard.probes.nvml import NvmlProbe

CONTEXT = SimulatedGpu.CONTEXT_BYTES


def started(**faults):
    """Three devices, of which the first has a GiB reserved."""
    gpu = SimulatedGpu(count=3)
    device_block(GIB)
    return gpu, NvmlFaults(pytest.MonkeyPatch(), **faults), NvmlProbe(DeviceProbe())


def hide_uuids():
    """Torch 2.4 gives none."""
    torch.cuda.get_device_properties = lambda index: SimpleNamespace()


@on_simulated_gpu
@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
@isolated
def test_driver_memory_is_this_process_on_the_devices_in_use(prefix):
    gpu, nvml, probe = started()
    nvml.prefix = prefix
    raw_malloc(2 * MIB)
    device_block(2 * GIB, "cuda:2")
    gpu.give_to_other_jobs(GIB, 0)
    gpu.give_to_other_jobs(GIB, 1)
    assert probe.read()["device_driver"] == 3 * GIB + 2 * MIB + 2 * CONTEXT
    assert probe.per_process


@on_simulated_gpu
@pytest.mark.parametrize("listing", ["host", "zero", "none", "unsupported"])
@pytest.mark.parametrize("v2", [True, False])
@isolated
def test_without_a_figure_for_our_pid_the_whole_device_counts_for_good(listing, v2):
    gpu, nvml, probe = started(listing=listing, v2=v2)
    gpu.give_to_other_jobs(2 * GIB)
    first = probe.read()
    nvml.listing, nvml.v2 = "own", True
    assert first == probe.read()
    assert first["device_driver"] == 3 * GIB + CONTEXT + (0 if v2 else DRIVER_RESERVED)
    assert not probe.per_process


@on_simulated_gpu
@isolated
def test_losing_the_figure_for_our_pid_leaves_a_gap_not_a_jump():
    _, nvml, probe = started()
    probe.read()
    nvml.listing = "host"
    assert probe.read() == {}


@on_simulated_gpu
@pytest.mark.parametrize("visible", ["2,1", "GPU-11111111-1111-1111-1111-111111111102"])
@isolated
def test_without_a_uuid_the_visible_devices_name_the_gpu(visible):
    gpu, _, probe = started()
    hide_uuids()
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    gpu.give_to_other_jobs(5 * GIB, 2)
    assert probe.read()["device_driver"] == 5 * GIB


@on_simulated_gpu
@isolated
def test_without_a_uuid_mixed_gpus_are_not_guessed_at():
    *_, probe = started()
    hide_uuids()
    os.environ.pop("CUDA_DEVICE_ORDER", None)
    names = iter(["Fast", "Faster", "Fast"])
    pynvml.nvmlDeviceGetName = lambda handle: next(names)
    with pytest.raises(RuntimeError, match="set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        probe.read()


@on_simulated_gpu
@isolated
def test_nvml_is_started_once_and_shut_down_once():
    _, nvml, probe = started()
    for call in (probe.read, probe.read, probe.close, probe.close, probe.read):
        call()
    assert (nvml.inits, nvml.shutdowns) == (1, 1)


@on_simulated_gpu
@isolated
def test_a_missing_driver_is_an_error_once_cuda_is_in_use():
    _, nvml, probe = started()
    nvml.error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    with pytest.raises(RuntimeError, match="NVML did not start: NVML Shared Library Not Found"):
        probe.read()
    assert probe.absent() == {"device_driver": "NVML did not start: NVML Shared Library Not Found"}
    probe.close()


@on_simulated_gpu
@isolated
def test_a_missing_package_is_named():
    *_, probe = started()
    sys.modules["pynvml"] = None
    with pytest.raises(RuntimeError, match="install nvidia-ml-py"):
        probe.read()


@on_simulated_gpu
@isolated
def test_a_driver_that_fails_later_is_an_error_and_is_still_shut_down():
    _, nvml, probe = started()
    probe.read()
    nvml.error = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(RuntimeError, match="NVML could not read the memory of cuda:0: GPU is lost"):
        probe.read()
    probe.close()
    assert nvml.shutdowns == 1


@on_simulated_gpu
@isolated
def test_rocm_has_no_nvml_and_no_error():
    *_, probe = started()
    probe.read()  # Torch could not count its devices after the next line.
    torch.version.hip = "6.2"
    assert (probe.read(), probe.absent()) == ({}, {"device_driver": "no NVIDIA GPU"})


@on_simulated_gpu
@isolated
def test_memory_outside_the_allocator_moves_with_a_raw_malloc_and_not_with_the_cache():
    *_, probe = started()
    readings = [probe.read()]
    for change in (lambda: device_block(4 * GIB), torch.cuda.empty_cache, lambda: raw_malloc(2 * MIB)):
        change()
        readings.append(probe.read())
    assert [each["device_outside"] - CONTEXT for each in readings] == [0, 0, 0, 2 * MIB]


@on_simulated_gpu
@isolated
def test_a_read_during_which_the_cache_grows_gives_no_difference():
    *_, probe = started()
    probe.read()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses
    pynvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: (device_block(4 * GIB), processes(handle))[1]
    assert probe.read() == {"device_driver": 5 * GIB + CONTEXT}
