"""Fakes for what the simulated GPU cannot be: an XPU, Apple's GPU, and an NVML that fails or tells less.

Only code in the `leakguard` package sees the fake torch functions. Torch, Lightning and the test itself get the
real ones, so CPU training runs as usual. A forbidden call fails the test with a BaseException, which the guard's
own error handling cannot swallow.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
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


class _Memory:
    """One device's memory, in bytes. As in a real allocator, `reserved` and `peak` rise with `allocated`."""

    def __init__(self, total: int, allocated: int) -> None:
        self.total = total
        self.reserved = self.peak = 0
        self.allocated = allocated

    @property
    def allocated(self) -> int:
        return self._allocated

    @allocated.setter
    def allocated(self, size: int) -> None:
        self._allocated = size
        self.reserved, self.peak = max(self.reserved, size), max(self.peak, size)


class FakeXpu(_Memory):
    """`torch.xpu`, with one device."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch, total: int = 16 * GIB, *, allocated: int = 0) -> None:
        super().__init__(total, allocated)
        functions: dict[str, Callable[..., Any]] = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: 1,
            "device": contextlib.nullcontext,
            "memory_stats_as_nested_dict": self._stats,
            "get_device_properties": lambda index: SimpleNamespace(total_memory=self.total),
            "get_per_process_memory_fraction": lambda index: 1.0,
            "mem_get_info": lambda index: (self.total - self.reserved, self.total),
            "is_current_stream_capturing": lambda: False,
            "empty_cache": lambda: setattr(self, "reserved", self.allocated),
        }
        for name, fake in functions.items():
            _patch(monkeypatch, torch.xpu, name, fake)
        forbidden = ("init", "synchronize", "current_device", "set_device", "reset_peak_memory_stats")
        _forbid(monkeypatch, torch.xpu, *forbidden)

    def _stats(self, index: int) -> dict[str, Any]:
        in_use = {f"{name}_bytes": _pools(self.allocated, self.peak) for name in ("allocated", "active", "requested")}
        return in_use | {"reserved_bytes": _pools(self.reserved)}


class FakeMps(_Memory):
    """`torch.mps`."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch, total: int = 16 * GIB, *, allocated: int = 0) -> None:
        super().__init__(total, allocated)
        _patch(monkeypatch, torch.backends.mps, "is_available", lambda: True)
        _patch(monkeypatch, torch.mps, "current_allocated_memory", lambda: self.allocated)
        _patch(monkeypatch, torch.mps, "driver_allocated_memory", lambda: self.reserved)
        _patch(monkeypatch, torch.mps, "recommended_max_memory", lambda: self.total)
        _patch(monkeypatch, torch.mps, "empty_cache", lambda: setattr(self, "reserved", self.allocated))
        _forbid(monkeypatch, torch.mps, "synchronize")


class NvmlFaults:
    """Changes the answers of the simulated GPU's NVML, and counts its starts and stops.

    `listing` is how the driver lists this process: "own" pid, the "host" pid of a container, "zero" bytes,
    "none" for a size as on Windows, or "unsupported". Set `error` to an NVML error code to fail every call.
    """

    def __init__(self, monkeypatch: pytest.MonkeyPatch, *, listing: str = "own", v2: bool = True) -> None:
        torch.cuda.init()  # Torch would count its devices through NVML until then.
        self.listing, self.v2 = listing, v2
        self.error: int | None = None
        self.prefix = "GPU"
        self.inits = self.shutdowns = 0
        for name, change in {
            "nvmlInit": self._init,
            "nvmlDeviceGetHandleByUUID": self._by_uuid,
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses": self._processes,
        }.items():
            monkeypatch.setattr(pynvml, name, self._changed(getattr(pynvml, name), change))
        monkeypatch.setattr(pynvml, "nvmlShutdown", self._shutdown)

    def _changed(self, real: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if self.error is not None:
                raise pynvml.NVMLError(self.error)
            if change != self._init and self.inits == self.shutdowns:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            return change(real, *args)

        return call

    def _init(self, real: Callable[..., Any]) -> None:
        real()
        self.inits += 1

    def _shutdown(self) -> None:
        if self.shutdowns >= self.inits:
            pytest.fail("the guard shut NVML down more often than it started it")
        self.shutdowns += 1

    def _by_uuid(self, real: Callable[..., Any], uuid: str) -> Any:
        if not uuid.startswith(self.prefix):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return real("GPU" + uuid.removeprefix(self.prefix))

    def _memory(self, real: Callable[..., Any], handle: Any, version: int | None = None) -> Any:
        if version and not (self.v2 and version == pynvml.nvmlMemory_v2):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        memory = real(handle, version)
        memory.used += 0 if version else DRIVER_RESERVED
        return memory

    def _processes(self, real: Callable[..., Any], handle: Any) -> list[Any]:
        if self.listing == "unsupported":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        processes = real(handle)
        own = next(process for process in processes if process.pid == os.getpid())
        own.pid += 2 if self.listing == "host" else 0
        own.usedGpuMemory = {"zero": 0, "none": None}.get(self.listing, own.usedGpuMemory)
        return processes
