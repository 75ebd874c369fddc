"""What kgen finds on this machine, and what to install for the rest."""

import os
from collections.abc import Callable, Iterator

from kgen.errors import Error
from kgen.explain.report import size_text
from kgen.runtime import cache, cpu, gpu, host_compiler, nvrtc
from kgen.runtime.libraries import load_cupy


def _gpus() -> str:
    devices = range(load_cupy().cuda.runtime.getDeviceCount())
    found = ((gpu.describe(device), gpu.properties(device)[0]) for device in devices)
    return "; ".join(
        f"{g['name'].decode()}, sm_{arch}, {size_text(g['totalGlobalMem'])}" for g, arch in found
    )


def _driver() -> str:
    if not gpu.has_gpu():
        raise Error("It is found through the GPU.")
    cupy = load_cupy()
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    if nvrtc.version()[0] > major:
        raise Error(
            f"The driver is for CUDA {major}.{minor}, and NVRTC is newer. Install the extra `cuda{major}`."
        )
    return f"CUDA {major}.{minor}, through CuPy {cupy.__version__}"


def _nvrtc() -> str:
    for device in range(load_cupy().cuda.runtime.getDeviceCount() if gpu.has_gpu() else 0):
        nvrtc.check_support(gpu.properties(device)[0])
    return ".".join(map(str, nvrtc.version()))


def _compiler() -> str:
    version = host_compiler.compiler()[1].partition("\n")[0]
    return version + (", with OpenMP" if cpu.has_openmp() else ", without OpenMP, so ops use one core")


def _cache() -> str:
    try:
        sizes = [status.st_size for status, _ in cache.entries()]
        if not os.access(cache.cache_directory(), os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        raise Error(
            f"{cache.cache_directory()} cannot be used ({error.strerror or error}), so every process "
            "compiles afresh. Set KGEN_CACHE_DIR to a folder that only you can write to."
        ) from None
    used, limit = size_text(sum(sizes)), size_text(cache.most_bytes())
    return f"{cache.cache_directory()}: {len(sizes)} entries, {used} of {limit}"


_EXAMINATIONS: dict[str, Callable[[], str]] = {
    "GPU": _gpus,
    "driver": _driver,
    "NVRTC": _nvrtc,
    "nvdisasm": nvrtc.disassembler,
    "C++ compiler": _compiler,
    "cache": _cache,
}


def findings() -> Iterator[tuple[str, bool, str]]:
    """Each part, whether it works, and what it is or what to do about it."""
    for part, examine in _EXAMINATIONS.items():
        try:
            yield part, True, examine()
        except Error as error:
            yield part, False, str(error)
