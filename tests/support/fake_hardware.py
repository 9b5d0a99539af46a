"""Stand-ins for absent hardware, at the edge of torch's and NVML's public functions.

    cuda = FakeCuda(monkeypatch, total=16 * GIB)
    nvml = FakeNvml(monkeypatch, cuda)
    cuda.allocated += 2 * MIB    # a tensor; `reserved` and `peak` follow
    cuda.outside += 2 * MIB      # a raw cudaMalloc, which only the driver sees

Only code in the `leakguard` package sees the fake torch functions. Torch, Lightning and the test itself get the
real ones, so CPU training runs as usual. A forbidden call fails the test with a BaseException, which the guard's
own error handling cannot swallow.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pynvml
import pytest
import torch

from leakguard.model.sample import GIB, MIB

DRIVER_RESERVED = 300 * MIB
"""What NVML's version 1 adds to `used`."""


def _patch(monkeypatch: pytest.MonkeyPatch, module: Any, name: str, fake: Callable[..., Any]) -> None:
    real = getattr(module, name, None)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        ours = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "leakguard"
        return (fake if ours or real is None else real)(*args, **kwargs)

    monkeypatch.setattr(module, name, dispatch, raising=False)


def _forbid(monkeypatch: pytest.MonkeyPatch, module: Any, *names: str) -> None:
    for name in names:
        _patch(monkeypatch, module, name, lambda *_, name=name, **__: pytest.fail(f"the guard called {name}()"))


def _stat(current: int, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": max(current, peak), "allocated": max(current, peak), "freed": 0}


def _pools(current: int, peak: int = 0) -> dict[str, dict[str, int]]:
    return {"all": _stat(current, peak), "small_pool": _stat(0), "large_pool": _stat(current, peak)}


class FakeGpu:
    """One device's memory, in bytes. As in the real allocator, `reserved` and `peak` rise with `allocated`."""

    def __init__(self, total: int, allocated: int = 0) -> None:
        self.total = total
        self.reserved = self.peak = self.inactive_split = self.retries = 0
        self.outside = 0  # this process's, but not the allocator's
        self.other_processes = 0
        self.fraction = 1.0
        self.has_context = False
        self.allocated = allocated

    @property
    def allocated(self) -> int:
        return self._allocated

    @allocated.setter
    def allocated(self, size: int) -> None:
        self._allocated = size
        self.reserved, self.peak = max(self.reserved, size), max(self.peak, size)
        self.has_context = self.has_context or size > 0

    @property
    def used(self) -> int:
        return self.reserved + self.outside + self.other_processes


class FakeCuda(FakeGpu):
    """`torch.cuda`, initialised unless told otherwise. It is device 0 itself; `gpus[i]` are all of them."""

    kind = "cuda"

    def __init__(
        self,
        monkeypatch: pytest.MonkeyPatch,
        total: int = 16 * GIB,
        *,
        allocated: int = 0,
        count: int = 1,
        initialized: bool = True,
        backend: str = "native",
    ) -> None:
        super().__init__(total, allocated)
        self.gpus: list[FakeGpu] = [self, *(FakeGpu(total) for _ in range(count - 1))]
        self.initialized, self.backend = initialized, backend
        self.pinned = self.pinned_cached = self.current = self.times_emptied = 0
        self.capturing = self.expandable = False
        self.has_uuid = True
        self._pid = os.getpid()
        api = getattr(torch, self.kind)
        for name, fake in self._functions().items():
            _patch(monkeypatch, api, name, fake)
        _forbid(monkeypatch, api, "init", "synchronize", "current_device", "set_device", "reset_peak_memory_stats")

    def _functions(self) -> dict[str, Callable[..., Any]]:
        return {
            "is_available": lambda: True,
            "is_initialized": self._is_initialized,
            "device_count": lambda: len(self.gpus),
            "device": self._device,
            "get_allocator_backend": lambda: self.backend,
            "memory_stats_as_nested_dict": self._stats,
            "host_memory_stats_as_nested_dict": self._host_stats,
            "get_device_properties": self._properties,
            "get_per_process_memory_fraction": lambda index: self._with_context(index).fraction,
            "mem_get_info": self._mem_get_info,
            "is_current_stream_capturing": lambda: self.capturing,
            "empty_cache": self._empty_cache,
        }

    def _is_initialized(self) -> bool:
        return self.initialized and self._pid == os.getpid()

    def _with_context(self, index: int) -> FakeGpu:
        gpu = self.gpus[index]
        if not self._is_initialized() or not (gpu.has_context or gpu.reserved):
            pytest.fail(f"the guard made a context on {self.kind}:{index}")
        return gpu

    @contextlib.contextmanager
    def _device(self, index: int) -> Iterator[None]:
        self._with_context(index)
        previous, self.current = self.current, index
        try:
            yield
        finally:
            self.current = previous

    def _stats(self, index: int) -> dict[str, Any]:
        if not self._is_initialized():
            return {}
        if self.backend == "pluggable":
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        gpu = self.gpus[index]
        gpu.has_context = gpu.has_context or gpu.reserved > 0
        segmented = self.backend == "native" and not self.expandable
        return {
            **{f"{name}_bytes": _pools(gpu.allocated, gpu.peak) for name in ("allocated", "active", "requested")},
            "reserved_bytes": _pools(gpu.reserved),
            "inactive_split_bytes": _pools(gpu.inactive_split if segmented else 0),
            "segment": _pools(-(-gpu.reserved // (20 * MIB)) if segmented else 0),
            "num_alloc_retries": gpu.retries,
            "num_ooms": 0,
        }

    def _host_stats(self) -> dict[str, Any]:
        if not self._is_initialized():
            return {}
        return {"active_bytes": _stat(self.pinned), "allocated_bytes": _stat(self.pinned + self.pinned_cached)}

    def uuid(self, index: int) -> str:
        return f"{index:08x}-1111-2222-3333-444444444444"

    def _properties(self, index: int) -> SimpleNamespace:
        uuid = {"uuid": self.uuid(index)} if self.has_uuid else {}
        return SimpleNamespace(name="Fake GPU", total_memory=self._with_context(index).total, **uuid)

    def _mem_get_info(self, index: int) -> tuple[int, int]:
        gpu = self._with_context(index)
        return max(0, gpu.total - gpu.used), gpu.total

    def _empty_cache(self) -> None:
        self._with_context(self.current)
        if self.capturing:
            pytest.fail("the guard emptied the cache during graph capture")
        self.times_emptied += 1
        for gpu in self.gpus:
            gpu.reserved = gpu.allocated + gpu.inactive_split


class FakeXpu(FakeCuda):
    """`torch.xpu`, which has no choice of backend and no pinned statistics."""

    kind = "xpu"

    def _functions(self) -> dict[str, Callable[..., Any]]:
        functions = super()._functions()
        del functions["get_allocator_backend"], functions["host_memory_stats_as_nested_dict"]
        return functions


class FakeMps(FakeGpu):
    """`torch.mps`."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch, total: int = 16 * GIB, *, allocated: int = 0) -> None:
        super().__init__(total, allocated)
        _patch(monkeypatch, torch.backends.mps, "is_available", lambda: True)
        _patch(monkeypatch, torch.mps, "current_allocated_memory", lambda: self.allocated)
        _patch(monkeypatch, torch.mps, "driver_allocated_memory", lambda: self.reserved + self.outside)
        _patch(monkeypatch, torch.mps, "recommended_max_memory", lambda: self.total)
        _patch(monkeypatch, torch.mps, "empty_cache", lambda: setattr(self, "reserved", self.allocated))
        _forbid(monkeypatch, torch.mps, "synchronize")


class FakeNvml:
    """`pynvml` over a FakeCuda's devices.

    `listing` is how the driver lists this process: "own" pid, the "host" pid of a container, "zero" bytes,
    "none" for a size as on Windows, or "unsupported". Set `error` to an NVML error code to fail every call.
    """

    def __init__(self, monkeypatch: pytest.MonkeyPatch, cuda: FakeCuda, *, listing: str = "own", v2: bool = True):
        self.cuda, self.listing, self.v2 = cuda, listing, v2
        self.error: int | None = None
        self.prefix = "GPU"
        self.names = ["Fake GPU"] * len(cuda.gpus)
        self.inits = self.shutdowns = 0
        monkeypatch.setattr(pynvml, "nvmlInit", self._init)
        monkeypatch.setattr(pynvml, "nvmlShutdown", self._shutdown)
        for name, fake in {
            "GetCount": lambda: len(cuda.gpus),
            "GetName": lambda gpu: self.names[cuda.gpus.index(gpu)],
            "GetHandleByIndex": cuda.gpus.__getitem__,
            "GetHandleByUUID": self._by_uuid,
            "GetMemoryInfo": self._memory,
            "GetComputeRunningProcesses": self._processes,
        }.items():
            monkeypatch.setattr(pynvml, f"nvmlDevice{name}", self._checked(fake))

    def _init(self) -> None:
        if self.error is not None:
            raise pynvml.NVMLError(self.error)
        self.inits += 1

    def _shutdown(self) -> None:
        if self.shutdowns >= self.inits:
            pytest.fail("the guard shut NVML down more often than it started it")
        self.shutdowns += 1

    def _checked(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.error is not None or self.inits == self.shutdowns:
                raise pynvml.NVMLError(self.error or pynvml.NVML_ERROR_UNINITIALIZED)
            return fake(*args, **kwargs)

        return call

    def _by_uuid(self, uuid: str) -> FakeGpu:
        for index, gpu in enumerate(self.cuda.gpus):
            if uuid == f"{self.prefix}-{self.cuda.uuid(index)}":
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _memory(self, gpu: FakeGpu, version: int | None = None) -> Any:
        free = max(0, gpu.total - gpu.used - DRIVER_RESERVED)
        if not version:
            return pynvml.c_nvmlMemory_t(gpu.total, free, gpu.used + DRIVER_RESERVED)
        if not self.v2 or version != pynvml.nvmlMemory_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return pynvml.c_nvmlMemory_v2_t(version, gpu.total, DRIVER_RESERVED, free, gpu.used)

    def _processes(self, gpu: FakeGpu) -> list[SimpleNamespace]:
        if self.listing == "unsupported":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        size = {"zero": 0, "none": None}.get(self.listing, gpu.reserved + gpu.outside)
        return [
            SimpleNamespace(pid=os.getpid() + 1, usedGpuMemory=gpu.other_processes),
            SimpleNamespace(pid=os.getpid() + (2 if self.listing == "host" else 0), usedGpuMemory=size),
        ]
