"""CUDA source to a CUBIN. This needs no GPU and no driver.

CuPy's own compile path adds -ftz=true, which would flush subnormals, so NVRTC is called directly.
"""

import threading
from contextlib import suppress
from functools import cache
from typing import Any

from kgen.errors import Error
from kgen.runtime.cache import cached

INSTALL_HINT = "Install kgen-cuda with the extra `cuda13`, or `cuda12` for an older driver."
# Contraction is off, or one product could be rounded in one use and not in another.
FLAGS = ("--std=c++17", "--fmad=false")


@cache
def _nvrtc() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(f"NVRTC was not found ({error}). {INSTALL_HINT}") from None
    return nvrtc, f"nvrtc {major}.{minor}"


def arch_name(arch: int) -> str:
    """Hopper's own instructions need the `a`."""
    return f"sm_{arch}{'a' * (arch == 90)}"


def compile_cubin(source: str, arch: int, *more_flags: str) -> tuple[bytes, str]:
    """The CUBIN and the compiler's log."""
    nvrtc, version = _nvrtc()
    flags = [
        flag.encode() for flag in (*FLAGS, "--minimal", f"--gpu-architecture={arch_name(arch)}", *more_flags)
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"{version} could not compile the kernel for sm_{arch}:\n{text}")
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        return bytes(image), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def warm_up() -> None:
    """Loads and starts the compiler beside the caller, who has a kernel to plan and render first."""

    def start() -> None:
        with suppress(Error):  # The caller's own compile will report it.
            compile_cubin("", 80)

    threading.Thread(target=start).start()


def cubin(source: str, arch: int) -> bytes:
    key = (_nvrtc()[1], f"sm_{arch}", *FLAGS, source)
    return cached(key, ".cubin", lambda: compile_cubin(source, arch)[0])
