"""Builds and loads C++ with the host's compiler: the emulator, its kernels, and the CPU's own."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from kgen.errors import Error
from kgen.resources import TEMPLATES
from kgen.runtime.cache import cached, entry_name, read, trusted_directory

_HEADERS = TEMPLATES / "host"
_FLAGS = ("-std=c++17", "-fPIC", "-w", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off")
KERNEL_FILE = "kernel.cu"


@cache
def compiler() -> tuple[tuple[str, ...], str]:
    """The command, and its version."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return tuple(command), _run([*command, "--version"]).stdout
    problem = f"`{named[0]}` was not found" if named else "none was found"
    raise Error(
        f"Running on the CPU or in the emulator needs a C++ compiler, and {problem}. "
        "Install g++ or clang++ (on Debian or Ubuntu: `apt install g++`), or set CXX."
    )


def _run(command: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, input="", capture_output=True, text=True, check=False)


@cache
def macros(*flags: str) -> str:
    """What the compiler defines under these flags, which tells processors apart. Empty if it refuses."""
    done = _run([*compiler()[0], *flags, "-x", "c++", "-dM", "-E", "-"])
    return "" if done.returncode else "\n".join(sorted(done.stdout.splitlines()))


@cache
def _headers() -> tuple[str, ...]:
    return tuple(path.read_text("utf-8") for path in sorted(_HEADERS.iterdir()))


def kernel_files(header: str, source: str, entries: Sequence[str]) -> dict[str, str]:
    exports = "".join(f"KGEN_EXPORT({entry})\n" for entry in entries)
    return {"main.cpp": f'#include "{header}"\n#include "{KERNEL_FILE}"\n{exports}', KERNEL_FILE: source}


def build(files: Mapping[str, str], flags: Sequence[str], link: Sequence[str]) -> tuple[str, bytes]:
    """The name of a shared library in the cache, and its content."""
    command, version = compiler()

    def compile_and_link() -> bytes:
        with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, "utf-8")
            # Linking is a step of its own, so that the sanitizers' real runtimes stay out.
            for arguments in (
                [*_FLAGS, *flags, "-I", str(_HEADERS), "-c", "main.cpp"],
                ["-shared", "main.o", "-o", "main.so", *link],
            ):
                if (done := _run([*command, *arguments], folder)).returncode:
                    raise Error(f"{command[0]} could not build a kernel:\n{done.stderr}")
            return Path(folder, "main.so").read_bytes()

    key = (version, *command, macros(*flags), *_FLAGS, *flags, *link, *_headers(), *files.values())
    try:
        return entry_name(key, ".so"), cached(key, ".so", compile_and_link)
    except OSError as error:
        raise Error(f"cannot build a kernel in {tempfile.gettempdir()}: {error.strerror}.") from None


def load(name: str, content: bytes, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """From the cache if that could keep it. A loader ignores the digest that follows the library there."""
    if read(name) is not None:
        with suppress(OSError):
            return ctypes.CDLL(str(trusted_directory() / name), mode)
    with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
        Path(folder, name).write_bytes(content)
        return ctypes.CDLL(str(Path(folder, name)), mode)
