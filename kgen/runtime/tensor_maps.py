"""Tensor maps, in the form that the copy engine reads."""

import ctypes
from ctypes import c_int, c_uint64, c_void_p

from kgen.errors import Error
from kgen.runtime.driver import load_driver
from kgen.tile.operands import TensorMap

# Encoding needs an address that is aligned, and never reads it.
_SOME_ADDRESS = 256
_BYTES = 128
# The driver's enumerations. Types and swizzles go by their bytes.
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


def _ints(*values: int) -> ctypes.Array[c_int]:
    return (c_int * len(values))(*values)


class EncodedMap:
    """It is encoded once. Pointing it at another array of the same form costs far less."""

    def __init__(self, described: TensorMap) -> None:
        driver, (size, *strides) = load_driver(), described.strides
        # The driver wants more alignment than ctypes gives.
        self.memory = ctypes.create_string_buffer(2 * _BYTES)
        self.address = ctypes.addressof(self.memory) + -ctypes.addressof(self.memory) % _BYTES
        array = (
            c_void_p(self.address),
            _UNSIGNED_TYPES[size],
            len(described.lengths),
            c_void_p(_SOME_ADDRESS),
            (c_uint64 * len(described.lengths))(*described.lengths),
            (c_uint64 * len(strides))(*strides),
        )
        modes = _NOT_INTERLEAVED, _SWIZZLES[described.box[0] * size], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
        if corners := described.corners:
            box = _ints(*corners.lower), _ints(*corners.upper), *described.box
            status = driver.cuTensorMapEncodeIm2col(*array, *box, _ints(1, *corners.steps, 1), *modes)
        else:
            status = driver.cuTensorMapEncodeTiled(
                *array, _ints(*described.box, 1, 1), _ints(1, 1, 1, 1), *modes
            )
        if status:
            raise Error(f"the driver refused {described}, with CUDA error {status}.")
        self.offset, self.pointer, self.replace = described.offset, 0, driver.cuTensorMapReplaceAddress

    def point_at(self, pointer: int) -> None:
        if pointer != self.pointer:
            if status := self.replace(self.address, pointer + self.offset):
                raise Error(f"the driver refused a tensor map at {pointer:#x}, with CUDA error {status}.")
            self.pointer = pointer
