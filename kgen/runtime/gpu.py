"""Launches kernels through CuPy, on its current stream and without waiting for them."""

import ctypes
import math
import struct
import threading
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from kgen.errors import Error
from kgen.runtime.executable import Executable
from kgen.runtime.nvrtc import INSTALL_HINT, cubin_path
from kgen.runtime.tensor_maps import EncodedMap

_SCRATCH_ALIGNMENT = 256
_POOLED_BYTES = 2**16
_MOST_WORKSPACES = 256
_PER_THREAD_STREAM = 2


@cache
def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise Error(f"Running on a GPU needs CuPy ({error}). {INSTALL_HINT}") from None
    try:
        cupy.cuda.runtime.getDevice()
    except RuntimeError as error:
        raise Error(f"CuPy found no GPU ({error}). Install an NVIDIA driver, or use the emulator.") from None
    return cupy


def has_gpu() -> bool:
    try:
        load_cupy()
    except Error:
        return False
    return True


@cache
def properties(device: int) -> tuple[int, int, int]:
    """The architecture, the multiprocessors, and the threads that each of them holds."""
    found = load_cupy().cuda.runtime.getDeviceProperties(device)
    return (
        10 * found["major"] + found["minor"],
        found["multiProcessorCount"],
        found["maxThreadsPerMultiProcessor"],
    )


@lru_cache(maxsize=4096)
def _function(source: str, entry: str, shared_bytes: int, device: int) -> int:
    cupy = load_cupy()
    with cupy.cuda.Device(device):
        kernel = cupy.RawModule(path=str(cubin_path(source, properties(device)[0]))).get_function(entry)
        kernel.max_dynamic_shared_size_bytes = shared_bytes
        function = kernel.kernel
    # Never unloaded: a launch or a graph may still need it, and unloading at exit fails noisily.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    return int(function.ptr)


def _offsets(sizes: Mapping[str, int]) -> tuple[list[int], int]:
    starts, end = [], 0
    for size in sizes.values():
        starts.append(end)
        end += -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    return starts, end


class _Workspace:
    """Memory for the kernels of one stream, which run one after another and so can share it."""

    def __init__(self, cupy: Any, stream: Any, scratch_bytes: int, zeroed_bytes: int) -> None:
        self.scratch_bytes, self.zeroed_bytes = scratch_bytes, zeroed_bytes
        self.scratch = cupy.cuda.alloc(scratch_bytes)
        self.zeroed = cupy.cuda.alloc(zeroed_bytes)
        self.zeroed.memset_async(0, zeroed_bytes, stream)
        self.stream = stream  # While this lives, no other stream can get its handle.


_workspaces: dict[tuple[int, int, int], _Workspace] = {}
# A graph replays its launches at any later time, on any stream, so its memory is never shared or freed.
_captured: list[_Workspace] = []


class _Parameters(threading.local):
    """Parameters in the form that the driver takes: a table of addresses for each launch.

    Only the pointers change from call to call, and each thread fills in its own.
    """

    def __init__(self, executable: Executable, device: int) -> None:
        runtime = load_cupy().cuda.runtime
        runtime.setDevice(runtime.getDevice())  # This gives a new thread the context that the driver needs.
        names = [*executable.inputs, *executable.outputs, *executable.scratch, *executable.zeroed]
        pointers = (ctypes.c_uint64 * len(names))()
        self.memory: list[Any] = []
        launches, maps = [], []
        for step in executable.steps:
            numbers = (ctypes.c_uint64 * len(step.numbers))(*step.slots)
            addresses = [ctypes.addressof(pointers) + 8 * names.index(name) for name in step.buffers]
            encoded = [(names.index(described.buffer), EncodedMap(described)) for described in step.maps]
            maps += encoded
            addresses += [tensor_map.address for _, tensor_map in encoded]
            addresses += [ctypes.addressof(numbers) + 8 * i for i in range(len(numbers))]
            table = (ctypes.c_uint64 * len(addresses))(*addresses)
            self.memory += [numbers, table]
            function = _function(executable.source, step.entry, step.shared_bytes, device)
            launches.append((function, step.blocks, step.threads, step.shared_bytes, ctypes.addressof(table)))
        self.ready = partial(struct.Struct(f"{len(names)}Q").pack_into, pointers, 0), maps, launches


class Launcher:
    """An executable that is ready to run on one GPU, with all but the arrays worked out."""

    def __init__(self, executable: Executable, device: int) -> None:
        self.cupy = cupy = load_cupy()
        self.device, self.parameters = device, _Parameters(executable, device)
        self.outputs = list(executable.outputs.values())
        self.scratch_offsets, self.scratch_bytes = _offsets(executable.scratch)
        self.zeroed_offsets, self.zeroed_bytes = _offsets(executable.zeroed)
        # An allocation costs more than a small kernel takes, so small outputs share one.
        sizes = {
            name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in executable.outputs.items()
        }
        offsets, self.pooled_bytes = _offsets(sizes)
        pools = self.pooled_bytes <= _POOLED_BYTES and all(sizes.values())
        self.pooled = [(*form, offset) for form, offset in zip(self.outputs, offsets, strict=True) if pools]
        self.reserve = cupy.cuda.alloc
        self.is_single = len(executable.steps) == 1
        self.current_device, self.current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
        self.allocate, self.launch = cupy.ndarray, cupy.cuda.driver.launchKernel

    def run(self, inputs: Sequence[Any], outs: Sequence[Any] | None = None) -> Sequence[Any]:
        device, allocate = self.device, self.allocate
        if self.current_device() != device:
            with self.cupy.cuda.Device(device):
                return self.run(inputs, outs)
        if outs is not None:
            outs = [
                allocate(*form) if out is None else out for out, form in zip(outs, self.outputs, strict=True)
            ]
        elif self.pooled:
            memory = self.reserve(self.pooled_bytes)
            outs = [
                allocate(shape, dtype, memory + offset if offset else memory)
                for shape, dtype, offset in self.pooled
            ]
        else:
            outs = [allocate(shape, dtype) for shape, dtype in self.outputs]
        pointers = [array.data.ptr for array in (*inputs, *outs)]
        stream = self.current_stream(device)
        if self.scratch_bytes or self.zeroed_bytes:
            scratch, zeroed = self._workspace(stream)
            pointers += map(scratch.ptr.__add__, self.scratch_offsets)
            pointers += map(zeroed.ptr.__add__, self.zeroed_offsets)
        fill, maps, launches = self.parameters.ready
        fill(*pointers)
        for place, tensor_map in maps:
            tensor_map.point_at(pointers[place])
        for function, blocks, threads, shared_bytes, table in launches:
            self.launch(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream.ptr, table, 0)
        return outs

    def _workspace(self, stream: Any) -> tuple[Any, Any]:
        cupy = self.cupy
        # Another thread's launch could come between two of ours, so those keep their scratch private.
        shared_bytes = self.scratch_bytes if self.is_single else 0
        if stream.is_capturing():
            workspace = _Workspace(cupy, stream, shared_bytes := self.scratch_bytes, self.zeroed_bytes)
            _captured.append(workspace)
        else:
            key = (self.device, stream.ptr, threading.get_ident() if stream.ptr == _PER_THREAD_STREAM else 0)
            old = _workspaces.get(key)
            if old and old.scratch_bytes >= shared_bytes and old.zeroed_bytes >= self.zeroed_bytes:
                workspace = old
            else:
                if len(_workspaces) >= _MOST_WORKSPACES:
                    _workspaces.clear()
                sizes = (old.scratch_bytes, old.zeroed_bytes) if old else (0, 0)
                workspace = _Workspace(
                    cupy, stream, max(sizes[0], shared_bytes), max(sizes[1], self.zeroed_bytes)
                )
                _workspaces[key] = workspace
        return workspace.scratch if shared_bytes else cupy.cuda.alloc(self.scratch_bytes), workspace.zeroed


def upload(array: Any, device: int) -> Any:
    """A small host array on a GPU, ready for any stream to read."""
    cupy = load_cupy()
    with cupy.cuda.Device(device):
        # Its own allocation: a pool would hand it out again while another stream still reads it.
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(array.nbytes, 1)), 0)
        copy = cupy.ndarray(array.shape, array.dtype, memory)
        stream = cupy.cuda.Stream(non_blocking=True)
        copy.set(array, stream)
        stream.synchronize()
    return copy


def may_share_memory(inputs: Sequence[Any], outs: Sequence[Any]) -> bool:
    """A quick test, by the allocations that the arrays are views of."""
    spans = [
        (memory.ptr, memory.ptr + memory.size)
        for memory in (a.data.mem for a in (*outs, *inputs) if a is not None)
    ]
    return any(
        # Memory that CuPy only borrows may have no size, and then nothing can be ruled out.
        (low < other_high and other_low < high) or low == high or other_low == other_high
        for i, (low, high) in enumerate(spans[: len(outs)])
        for other_low, other_high in spans[i + 1 :]
    )
