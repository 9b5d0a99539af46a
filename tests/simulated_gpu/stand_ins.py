"""Builds a stand-in for each NVIDIA library that torch links to.

The functions written in `native/` go into one core library, so that they share their state. A stand-in forwards
those to the core, and gives every other function that torch imports a body that returns success.
"""

from __future__ import annotations

import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

CORE = "libsimulated_gpu.so"
_SOURCES = Path(__file__).with_name("native")
_DRIVER, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"

# The first prefix that matches a function's name gives its library. The file names are those of CUDA 13.
_LIBRARY_BY_PREFIX = {
    "cublasLt": "libcublasLt.so.13",
    "cublas": "libcublas.so.13",
    "cudnn": "libcudnn.so.9",
    "cufft": "libcufft.so.12",
    "cuFile": "libcufile.so.0",
    "cupti": "libcupti.so.13",
    "curand": "libcurand.so.10",
    "cusolver": "libcusolver.so.12",
    "cusparseLt": "libcusparseLt.so.0",
    "cusparse": "libcusparse.so.12",
    "cuda": "libcudart.so.13",
    "__cuda": "libcudart.so.13",
    "cu": _DRIVER,
    "nccl": "libnccl.so.2",
    "pnccl": "libnccl.so.2",
    "nvml": _NVML,
    "nvrtc": "libnvrtc.so.13",
    "nvshmem": "libnvshmem_host.so.3",
}

# These are looked up while the program runs, so no symbol table lists them.
_LOOKED_UP = (
    "cuInit",
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlInitWithFlags",
    "nvmlShutdown",
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
)

_SUCCEEDS = "long {name}(void) {{ return 0; }}\n"
# A jump leaves the arguments where they are, so one form serves every signature. It ties this file to x86-64.
_FORWARDS = """
static void *core_{name} __attribute__((used));
__attribute__((constructor)) static void find_{name}(void) {{
    core_{name} = dlsym(dlopen("{core}", RTLD_NOW), "{name}");
}}
__asm__(".text; .globl {name}; .type {name}, @function; {name}: jmp *core_{name}(%rip)");
"""

Versions = dict[str, str]
"""The symbol version that torch asks of each function, or an empty string."""


def build(torch_libraries: Path, cuda_headers: Path, output: Path) -> None:
    output.mkdir(exist_ok=True)
    # Without -Bsymbolic, a call within the core would go out through a stand-in.
    checks = ("-O1", "-Wall", "-Werror", "-isystem", cuda_headers)
    _compile(output / CORE, *checks, "-Wl,-Bsymbolic", *sorted(_SOURCES.glob("*.c")))
    written = _symbols(output / CORE, "--defined-only")
    wanted = dict.fromkeys([*written, *_LOOKED_UP], "")
    for library in sorted(torch_libraries.glob("*.so")):
        wanted |= _symbols(library, "--undefined-only")
    by_library: dict[str, Versions] = {library: {} for library in _LIBRARY_BY_PREFIX.values()}
    for name, version in wanted.items():
        if (home := _library_of(name)) and not version.startswith("GLIBC"):
            by_library[home][name] = version
    for home, functions in by_library.items():
        _build_stand_in(output / home, functions, written)


def _library_of(function: str) -> str | None:
    return next((library for prefix, library in _LIBRARY_BY_PREFIX.items() if function.startswith(prefix)), None)


def _symbols(library: Path, which: str) -> Versions:
    listing = subprocess.check_output(["nm", "--dynamic", which, library], text=True)
    symbols = (line.split()[-1].partition("@") for line in listing.splitlines())
    return {name: version for name, _, version in symbols}


def _build_stand_in(library: Path, functions: Versions, written: Collection[str]) -> None:
    bodies = [(_FORWARDS if name in written else _SUCCEEDS).format(name=name, core=CORE) for name in functions]
    with tempfile.TemporaryDirectory() as folder:
        source, script = Path(folder, "stand_in.c"), Path(folder, "versions.map")
        source.write_text("#include <dlfcn.h>\n" + "".join(bodies))
        script.write_text(_version_script(functions))
        _compile(library, source, f"-Wl,--version-script={script}")


def _version_script(functions: Versions) -> str:
    """The loader refuses a library that lacks a symbol version which torch was linked against."""
    by_version = defaultdict(list)
    for name, version in functions.items():
        if version:
            by_version[version].append(name)
    nodes = [f"{version} {{ global: {'; '.join(names)}; }};\n" for version, names in by_version.items()]
    return "".join(nodes) or "{ global: *; };\n"


def _compile(library: Path, *arguments: str | Path) -> None:
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, *arguments, "-ldl"]
    subprocess.run(command, check=True)
