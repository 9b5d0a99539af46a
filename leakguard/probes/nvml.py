"""NVIDIA's driver counts all that it gave this process: the allocator's memory, contexts, NCCL and raw cudaMalloc."""

import contextlib
import os
from typing import Any

import torch

from leakguard.fuse import raise_if_users
from leakguard.model.sample import Sample
from leakguard.probes.device import DeviceProbe


def _start() -> Any:
    """Return the pynvml module, initialised. The caller owes it one shutdown."""
    try:
        import pynvml
    except ImportError as error:
        raise_if_users(error)
        raise RuntimeError("NVML is missing: install nvidia-ml-py") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise RuntimeError(f"NVML did not start: {error}") from error
    return pynvml


def _stop(nvml: Any) -> None:
    with contextlib.suppress(nvml.NVMLError):  # Someone else shut it down once too often.
        nvml.nvmlShutdown()


def _find_handle(nvml: Any, index: int) -> Any:
    """Torch and NVML number devices differently, so the UUID identifies one."""
    uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)
    if uuid is None:
        return _find_handle_without_uuid(nvml, index)
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _find_handle_without_uuid(nvml: Any, index: int) -> Any:
    """Torch 2.4 gives no UUID. CUDA lists the fastest devices first, and equal ones in NVML's order."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = visible.split(",")[index].strip() if visible else str(index)
    if not entry.isdigit():
        return nvml.nvmlDeviceGetHandleByUUID(entry)
    handles = [nvml.nvmlDeviceGetHandleByIndex(position) for position in range(nvml.nvmlDeviceGetCount())]
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len(set(map(nvml.nvmlDeviceGetName, handles))) > 1:
        raise RuntimeError(f"NVML cannot tell which GPU is cuda:{index}: set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return handles[int(entry)]


def _reserved_bytes(names: list[str]) -> int:
    stats = (torch.cuda.memory_stats_as_nested_dict(torch.device(name)) for name in names)
    return sum(each["reserved_bytes"]["all"]["current"] for each in stats)


class NvmlProbe:
    """This probe sums `device_driver` over the CUDA devices in use. `read` raises RuntimeError if NVML fails them."""

    per_process: bool
    """This is false where the driver gives no figure for our pid (containers, Windows), so that other jobs count too.

    The first reading settles it: a change of source would look like a leak.
    """

    def __init__(self, device: DeviceProbe) -> None:
        self.per_process = False
        self._device = device
        self._nvml: Any = None
        self._pid = os.getpid()
        self._handles: dict[str, Any] = {}
        self._memory_version: tuple[int, ...] = ()
        self._settled = self._closed = False

    def read(self) -> Sample:
        names = [name for name in self._device.devices() if name.startswith("cuda:")]
        if not names or self._closed or torch.version.hip:
            return {}
        if self._nvml is None:
            self._nvml, self._pid = _start(), os.getpid()
        try:
            handles = [self._handle(name) for name in names]
            if not self._settled:
                self._settle(handles)
            reserved = _reserved_bytes(names)
            sizes = [self._own_bytes(handle) if self.per_process else self._used_bytes(handle) for handle in handles]
        except self._nvml.NVMLError as error:
            raise RuntimeError(f"NVML could not read the memory of {', '.join(names)}: {error}") from error
        if not all(sizes):
            return {}
        # Two signals that are sampled at different steps differ by the allocator's swings, so subtract them here.
        if _reserved_bytes(names) != reserved:  # Another thread allocated during the read.
            return {"device_driver": sum(sizes)}
        return {"device_driver": sum(sizes), "device_outside": sum(sizes) - reserved}

    def _handle(self, name: str) -> Any:
        if name not in self._handles:
            self._handles[name] = _find_handle(self._nvml, int(name.partition(":")[2]))
        return self._handles[name]

    def _settle(self, handles: list[Any]) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            self.per_process = all(self._own_bytes(handle) for handle in handles)
        # Version 1 also counts what the driver reserves for itself, but version 2 fails on old drivers and WSL.
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlDeviceGetMemoryInfo(handles[0], self._nvml.nvmlMemory_v2)
            self._memory_version = (self._nvml.nvmlMemory_v2,)
        self._settled = True

    def _own_bytes(self, handle: Any) -> int:
        """The result is 0 where the driver does not know our pid, or lists it without a size."""
        try:
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except self._nvml.NVMLError_InsufficientSize:  # Many processes started during the call.
            return 0
        return next((process.usedGpuMemory or 0 for process in processes if process.pid == self._pid), 0)

    def _used_bytes(self, handle: Any) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(handle, *self._memory_version).used)

    def absent(self) -> dict[str, str]:
        if torch.backends.mps.is_available():  # DeviceProbe gives the signal there.
            return {}
        if torch.version.hip or not torch.cuda.device_count():
            return {"device_driver": "no NVIDIA GPU"}
        if reason := self._device.absent().get("device_allocated"):  # The devices in use are then unknown.
            return {"device_driver": reason}
        try:
            _stop(_start())
        except RuntimeError as error:
            raise_if_users(error)
            return {"device_driver": str(error)}
        return {}

    def close(self) -> None:
        nvml, self._nvml, self._closed = self._nvml, None, True
        if nvml is not None and self._pid == os.getpid():  # A forked child does not own the parent's session.
            _stop(nvml)
