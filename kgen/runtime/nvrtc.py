"""CUDA source to a CUBIN, PTX or SASS. This needs no GPU and no driver.

CuPy's own compile path adds -ftz=true, which would flush subnormals, so NVRTC is called directly.
"""

import subprocess
import tempfile
import threading
from contextlib import suppress
from functools import cache
from typing import Any, Literal

from kgen.errors import Error
from kgen.runtime.cache import cached

INSTALL_HINT = "Install kgen-cuda with the extra `cuda13`, or `cuda12` for an older driver."
# Contraction is off, or one product could be rounded in one use and not in another.
FLAGS = ("--std=c++17", "--fmad=false")


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(f"NVRTC was not found ({error}). {INSTALL_HINT}") from None
    return nvrtc


def version() -> tuple[int, ...]:
    return tuple(_nvrtc().nvrtcVersion()[1:])


def arch_name(arch: int) -> str:
    """Hopper's own instructions need the `a`."""
    return f"sm_{arch}{'a' * (arch == 90)}"


def check_support(arch: int) -> None:
    known = _nvrtc().nvrtcGetSupportedArchs()[1]
    if arch in known:
        return
    if arch > min(known):
        remedy = (
            "Upgrade `nvidia-cuda-nvrtc` with pip."
            if version()[0] > 12
            else ("Upgrade `nvidia-cuda-nvrtc-cu12` with pip, or install kgen-cuda with the extra `cuda13`.")
        )
    elif version()[0] > 12:
        remedy = "In a fresh environment, install kgen-cuda with the extra `cuda12` in place of `cuda13`."
    else:
        remedy = "Use a newer GPU, or the CPU."
    raise Error(f"NVRTC {'.'.join(map(str, version()))} does not know sm_{arch}. {remedy}")


def _compile(source: str, arch: int, form: Literal["CUBIN", "PTX"], *more_flags: str) -> tuple[bytes, str]:
    check_support(arch)
    nvrtc = _nvrtc()
    flags = [
        flag.encode() for flag in (*FLAGS, "--minimal", f"--gpu-architecture={arch_name(arch)}", *more_flags)
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC could not compile the kernel for sm_{arch}:\n{log}")
        return fetch(form), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, arch: int, *more_flags: str) -> tuple[bytes, str]:
    """The CUBIN and the compiler's log."""
    return _compile(source, arch, "CUBIN", *more_flags)


@cache
def warm_up() -> None:
    """Loads and starts the compiler beside the caller, who has a kernel to plan and render first."""

    def start() -> None:
        with suppress(Error):  # The caller's own compile will report it.
            compile_cubin("", 80)

    with suppress(RuntimeError):  # No thread is to be had, as under `ulimit -v`.
        threading.Thread(target=start).start()


def _key(source: str, arch: int) -> tuple[str, ...]:
    return f"nvrtc {version()}", arch_name(arch), *FLAGS, source


def cubin(source: str, arch: int) -> bytes:
    return cached(_key(source, arch), ".cubin", lambda: compile_cubin(source, arch)[0])


def assembler_log(source: str, arch: int) -> str:
    """It has each kernel's registers, shared memory and spills."""

    def build() -> bytes:
        return compile_cubin(source, arch, "--ptxas-options=-v")[1].encode()

    return cached(_key(source, arch), ".log", build).decode()


def ptx(source: str, arch: int) -> str:
    return _compile(source, arch, "PTX")[0].rstrip(b"\0").decode()


def disassembler() -> str:
    with suppress(ImportError):
        from cuda.pathfinder import find_nvidia_binary_utility

        if path := find_nvidia_binary_utility("nvdisasm"):
            return str(path)
    raise Error("nvdisasm was not found. To read SASS, install `nvidia-cuda-nvdisasm` with pip.")


def sass(source: str, arch: int) -> str:
    with tempfile.NamedTemporaryFile(prefix="kgen-", buffering=0) as file:
        file.write(cubin(source, arch))
        done = subprocess.run([disassembler(), "-c", file.name], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"nvdisasm could not read the kernel: {done.stderr}")
    return done.stdout
