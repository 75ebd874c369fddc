"""Runs a kernel's CUDA source on the CPU, checking every access that it makes."""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int64, c_uint64, c_void_p
from dataclasses import astuple
from functools import cache, lru_cache
from itertools import chain

import numpy as np

from kgen.dtypes import Array
from kgen.errors import Error, KernelFault
from kgen.runtime.arrays import aligned_empty, layout_of
from kgen.runtime.executable import Executable, Step
from kgen.runtime.host_compiler import KERNEL_FILE, build, kernel_files, load
from kgen.tile.operands import TensorMap

_CHECKS = "thread,alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent"
_FLAGS = ("-O1", "-g1", "-fno-math-errno", "-fno-stack-protector", f"-fsanitize={_CHECKS}")
# A kernel finds the emulator's hooks when it is loaded. Some compilers copy structs with plain libc
# calls, which must be seen too.
_WRAPPED = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"
_LINK = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib", _WRAPPED)
_INPUT, _OUTPUT, _SCRATCH, _ZEROED = range(4)
_MAX_RANK = 64
# The emulator is one machine, with one set of fibers.
_running = threading.Lock()


class _Region(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("begin", "end", "item_size", "elements", "role", "rank")),
        *((name, c_int64 * _MAX_RANK) for name in ("lengths", "strides")),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("arguments", ctypes.POINTER(c_uint64)),
        *((name, c_int64) for name in ("blocks", "threads", "cluster", "shared_bytes", "starts_early")),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        ("what", c_char_p),
        *((name, c_int64) for name in ("launch", "block", "thread", "code", "region", "offset", "is_write")),
        ("lacks_memory", c_int64),
    )


@cache
def _runtime() -> ctypes.CDLL:
    files = {"main.cpp": '#include "emulator.cpp"\n'}
    return load(*build(files, ("-O2", "-fexceptions"), ("-ldl",)), ctypes.RTLD_GLOBAL)


def build_kernels(source: str, entries: Sequence[str]) -> tuple[str, bytes]:
    return build(kernel_files("cuda.h", source, entries), _FLAGS, _LINK)


@lru_cache(maxsize=4096)
def _library(source: str, entries: tuple[str, ...]) -> ctypes.CDLL:
    _runtime()
    return load(*build_kernels(source, entries))


def emulate(
    executable: Executable, inputs: Sequence[Array], outs: Sequence[Array | None], seed: int = 0
) -> list[Array]:
    """`seed` picks the order in which blocks and threads run."""
    outputs = [
        aligned_empty(*form) if out is None else out
        for out, form in zip(outs, executable.outputs.values(), strict=True)
    ]
    if not executable.steps:
        return outputs
    zeroed = {name: aligned_empty((size,), np.dtype(np.uint8)) for name, size in executable.zeroed.items()}
    for array in zeroed.values():
        array.fill(0)
    groups = {
        _INPUT: dict(zip(executable.inputs, inputs, strict=True)),
        _OUTPUT: dict(zip(executable.outputs, outputs, strict=True)),
        _SCRATCH: {
            name: aligned_empty((size,), np.dtype(np.uint8)) for name, size in executable.scratch.items()
        },
        _ZEROED: zeroed,
    }
    arrays = {name: array for group in groups.values() for name, array in group.items()}
    # An output in an input's memory starts with values, so it need not be written in full.
    updated = {id(out) for out in outputs if any(layout_of(x) == layout_of(out) for x in inputs)}
    regions = [
        _region(array, _SCRATCH if role == _OUTPUT and id(array) in updated else role)
        for role, group in groups.items()
        for array in group.values()
    ]
    library = _library(executable.source, executable.entries)
    launches = [_launch(library, step, arrays) for step in executable.steps]
    fault = _Fault()
    with _running:
        _runtime().kgen_run(
            ctypes.byref(c_void_p.in_dll(library, "kgen_module")),
            (_Launch * len(launches))(*launches),
            len(launches),
            (_Region * len(regions))(*regions),
            len(regions),
            seed % 2**31,
            ctypes.byref(fault),
        )
    if fault.lacks_memory:
        threads = max(step.threads * step.cluster for step in executable.steps)
        raise Error(
            f"the emulator ran out of memory, with a stack for each of {threads:,} threads and a record of "
            "each element written. If `ulimit -v` is set, raise it."
        )
    if fault.what:
        raise KernelFault(_report(fault, executable, list(arrays), regions))
    for name, array in zeroed.items():
        if array.any():
            raise KernelFault(f"the kernel did not leave its {name} as zeros for the next launch.")
    return outputs


def _region(array: Array, role: int) -> _Region:
    layout = layout_of(array)
    assert layout is not None
    region = _Region(*layout.span, array.itemsize, array.size, role)
    if not layout.may_overlap_itself and region.end - region.begin > array.nbytes:
        region.rank = len(layout.moves)
        for i, (stride, length) in enumerate(reversed(layout.moves)):
            region.strides[i], region.lengths[i] = stride, length
    return region


def _refusal(described: TensorMap, address: int) -> str | None:
    """Why the driver would not encode a tensor map."""
    size, *strides = described.strides
    most_lines = 1024 if described.corners else 256
    rules = {
        "its array must start at a multiple of 16 bytes": address % 16 == 0,
        "its elements must have 1, 2 or 4 bytes": size in (1, 2, 4),
        "it must have four dimensions": bool(described.corners) or len(described.lengths) == 4,
        "its lengths must be from 1 to 2**32": all(0 < n <= 2**32 for n in described.lengths),
        "its strides must be multiples of 16 below 2**40": all(s in range(0, 2**40, 16) for s in strides),
        "its box must be 32, 64 or 128 bytes wide": described.box[0] * size in (32, 64, 128),
        f"its box must have from 1 to {most_lines} lines": 0 < described.box[1] <= most_lines,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def _boxed_array(described: TensorMap, array: Array) -> ctypes.Array[c_int64]:
    """As `templates/host/matrices.h` declares it."""
    address = array.ctypes.data + described.offset
    if rule := _refusal(described, address):
        raise KernelFault(f"the driver would refuse {described}: {rule}.")
    corners = astuple(described.corners) if described.corners else ((),) * 3
    arrays = (
        (described.lengths, 5),
        (described.strides, 5),
        (described.box, 2),
        *((own, 3) for own in corners),
    )
    numbers = chain(*((*values, *[0] * (room - len(values))) for values, room in arrays))
    return (c_int64 * 23)(address, len(described.lengths), *numbers)


def _launch(library: ctypes.CDLL, step: Step, arrays: Mapping[str, Array]) -> _Launch:
    maps = [_boxed_array(described, arrays[described.buffer]) for described in step.maps]
    slots = [*(arrays[name].ctypes.data for name in step.buffers), *map(ctypes.addressof, maps), *step.slots]
    entry = ctypes.cast(library[f"launch_{step.entry}"], c_void_p)
    arguments = (c_uint64 * len(slots))(*slots)
    launch = _Launch(
        entry, arguments, step.blocks, step.threads, step.cluster, step.shared_bytes, step.starts_early
    )
    launch.maps = maps  # They must live as long as their addresses do.
    return launch


def _report(fault: _Fault, executable: Executable, names: Sequence[str], regions: Sequence[_Region]) -> str:
    what = str(fault.what.decode())
    if fault.launch < 0:
        return f"{what}: nothing wrote {fault.offset} of the elements of `{names[fault.region]}`."
    if fault.region >= 0:
        region = regions[fault.region]
        what += (
            f" ({'writing' if fault.is_write else 'reading'} byte {fault.offset} of `{names[fault.region]}`,"
            f" which spans {region.end - region.begin})"
        )
    lines = executable.source.split("\n")
    shown = "".join(
        f"\n  line {n}: {lines[n - 1].strip()}"
        for n in _source_lines(executable.source, executable.entries, fault.code)
    )
    entry = executable.steps[fault.launch].entry
    return f"{what}, in thread {fault.thread} of block {fault.block} of {entry}.{shown}"


@lru_cache(maxsize=256)
def _source_lines(source: str, entries: tuple[str, ...], code: int) -> list[int]:
    """The line of the kernel that a place in its library came from, then those of what it called."""
    if not shutil.which("addr2line"):
        return []
    with tempfile.NamedTemporaryFile(prefix="kgen-", buffering=0) as library:
        library.write(build_kernels(source, entries)[1])
        command = ["addr2line", "-i", "-e", library.name, hex(code)]
        found = subprocess.run(command, capture_output=True, text=True, check=False)
    return [int(line) for line in reversed(re.findall(rf"{re.escape(KERNEL_FILE)}:(\d+)", found.stdout))]
