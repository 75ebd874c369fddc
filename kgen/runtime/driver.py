"""The driver's functions that CuPy does not offer.

They are called directly. cuda.bindings would first look up every function that it knows of, and
compute-sanitizer reports each that the installed driver lacks as an error in the user's program.
"""

import ctypes
import sys
from ctypes import c_int, c_uint, c_void_p
from functools import cache

from kgen.errors import Error
from kgen.runtime.executable import Step

_PROGRAMMATIC_STREAM_SERIALIZATION = 6


@cache
def load_driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuTensorMapReplaceAddress.argtypes = [c_void_p] * 2
    driver.cuLaunchKernelEx.argtypes = [c_void_p] * 4
    return driver


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class EarlyLaunch:
    """Starts a kernel without waiting for the one before it to finish. Only one thread may use it."""

    def __init__(self, function: int, step: Step) -> None:
        allowed = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        self.config = _Config((step.blocks, 1, 1), (step.threads, 1, 1), step.shared_bytes, 0, allowed, 1)
        self.address, self.function = ctypes.addressof(self.config), function
        self.launch, self.entry = load_driver().cuLaunchKernelEx, step.entry

    def __call__(self, stream: int, parameters: int, extra: int) -> None:
        self.config.stream = stream
        if status := self.launch(self.address, self.function, parameters, extra):
            raise Error(f"the driver could not launch {self.entry}, with CUDA error {status}.")
