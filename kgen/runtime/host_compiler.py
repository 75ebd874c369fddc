"""Builds the emulator, and kernels for it, with the host's C++ compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from kgen.errors import Error
from kgen.resources import TEMPLATES
from kgen.runtime.cache import cached

_EMULATOR = TEMPLATES / "emulator"
_FLAGS = ("-std=c++17", "-fPIC", "-w", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off")
_CHECKS = "thread,alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent"
_KERNEL_FLAGS = ("-O1", "-g1", "-fno-math-errno", "-fno-stack-protector", f"-fsanitize={_CHECKS}")
# A kernel finds the emulator's hooks when it is loaded. Some compilers copy structs with plain libc
# calls, which must be seen too.
_WRAPPED = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"
_KERNEL_LINK = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib", _WRAPPED)
KERNEL_FILE = "kernel.cu"


@cache
def compiler() -> tuple[tuple[str, ...], str]:
    """The command, and its version."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            version = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
            return tuple(command), version.stdout
    problem = f"`{named[0]}` was not found" if named else "none was found"
    raise Error(
        f"NumPy arrays run in the emulator, which needs a C++ compiler, and {problem}. "
        "Install g++ or clang++ (on Debian or Ubuntu: `apt install g++`), or set CXX."
    )


@cache
def _emulator_sources() -> tuple[str, ...]:
    return tuple(path.read_text("utf-8") for path in sorted(_EMULATOR.iterdir()))


def build_runtime() -> Path:
    return _build({"main.cpp": '#include "runtime.cpp"\n'}, ("-O2",), ("-ldl",))


def build_kernels(source: str, entries: Sequence[str]) -> Path:
    exports = "".join(f"KGEN_EXPORT({entry})\n" for entry in entries)
    main = f'#include "cuda.h"\n#include "{KERNEL_FILE}"\n{exports}'
    return _build({"main.cpp": main, KERNEL_FILE: source}, _KERNEL_FLAGS, _KERNEL_LINK)


def _build(files: dict[str, str], flags: Sequence[str], link: Sequence[str]) -> Path:
    command, version = compiler()

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, "utf-8")
            # Linking is a step of its own, so that the sanitizers' real runtimes stay out.
            for arguments in (
                [*_FLAGS, *flags, "-I", str(_EMULATOR), "-c", "main.cpp"],
                ["-shared", "main.o", "-o", "main.so", *link],
            ):
                done = subprocess.run(
                    [*command, *arguments], cwd=folder, capture_output=True, text=True, check=False
                )
                if done.returncode:
                    raise Error(f"{command[0]} could not build for the emulator:\n{done.stderr}")
            return Path(folder, "main.so").read_bytes()

    return cached(
        (version, *command, *_FLAGS, *flags, *link, *_emulator_sources(), *files.values()), ".so", build
    )
