"""What lies around a launch: the target, copies of the arrays that a kernel cannot take, and `out=`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kgen.call import Call, check_fit
from kgen.dtypes import Array
from kgen.pipeline import compile_call
from kgen.runtime import gpu
from kgen.runtime.arrays import HOST, aligned_empty, layout_of
from kgen.runtime.executable import Executable
from kgen.runtime.libraries import library_of
from kgen.target import Target, target_for

# Runs an executable on inputs and on the arrays given as `out=`.
Runner = Callable[[Executable, Sequence[Any], Sequence[Any]], Sequence[Any]]


def target_of(call: Call) -> Target:
    """The GPU that a call's CUDA is planned for."""
    return Target() if call.device == HOST else target_for(*gpu.properties(call.device))


def prepared(call: Call) -> Call:
    """The call itself, or one with copies of the arrays that a kernel cannot use as they are."""
    outs = [layout_of(out) for out in call.outs]
    usable = tuple(
        out if layout and layout.is_addressable else None for out, layout in zip(call.outs, outs, strict=True)
    )
    copies = {}
    for name, array in call.arrays.items():
        layout = None if name in call.constants else layout_of(array)
        if layout and (not layout.is_addressable or any(out and layout.overlaps(out) for out in outs)):
            copies[name] = _host_copy(array) if layout.device == HOST else library_of(array).copy(array)
    if not copies and all(new is old for new, old in zip(usable, call.outs, strict=True)):
        return call
    return replace(call, arrays={**call.arrays, **copies}, outs=usable)


def run(given: Call, target: Target, runner: Runner) -> Sequence[Any]:
    """Runs a call in full, with nothing remembered."""
    call = prepared(given)
    inputs = [_host_copy(array) if name in call.constants else array for name, array in call.arrays.items()]
    return delivered(given, runner(compile_call(call, target), inputs, call.outs))


def delivered(call: Call, outputs: Sequence[Any]) -> list[Any]:
    for out, output in zip(call.outs, outputs, strict=True):
        if out is None or out is output:
            continue
        if isinstance(out, np.ndarray):
            out[...] = output
        else:
            library_of(out).assign(out, output)
    return [output if out is None else out for out, output in zip(call.outs, outputs, strict=True)]


def to_host(array: Any) -> Array:
    return array if isinstance(array, np.ndarray) else library_of(array).to_host(array)


def _host_copy(array: Any) -> Any:
    copy = aligned_empty(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def check_fit_on_host(call: Call) -> None:
    room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if all(out is None for out in call.outs):  # What is given may be mapped from a file.
        check_fit(call.program, call.shapes, room, "this machine has")


def check_fit_on_gpu(call: Call, device: int) -> None:
    check_fit(call.program, call.shapes, gpu.describe(device)["totalGlobalMem"], "the GPU has")
