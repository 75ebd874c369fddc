"""Tensor maps, in the form that the copy engine reads."""

import ctypes

from kgen.errors import Error
from kgen.plan.kernel import TensorMap

# Encoding needs an address that is aligned, and never reads it.
_SOME_ADDRESS = 256
_BYTES = 128


class EncodedMap:
    """It is encoded once. Pointing it at another array of the same form costs far less."""

    def __init__(self, described: TensorMap) -> None:
        from cuda.bindings import driver

        size, *strides = described.strides
        swizzle = f"CU_TENSOR_MAP_SWIZZLE_{described.box[0] * size}B"
        status, encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            len(described.lengths),
            _SOME_ADDRESS,
            [driver.cuuint64_t(length) for length in described.lengths],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(length) for length in (*described.box, 1, 1)],
            [driver.cuuint32_t(1)] * len(described.lengths),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status:
            raise Error(f"the driver refused {described}: {status.name}.")
        # The driver wants more alignment than the bindings give.
        self.memory = ctypes.create_string_buffer(2 * _BYTES)
        self.address = ctypes.addressof(self.memory) + -ctypes.addressof(self.memory) % _BYTES
        ctypes.memmove(self.address, encoded.getPtr(), _BYTES)
        self.encoded = driver.CUtensorMap(_ptr=self.address)
        self.offset, self.pointer, self.replace = described.offset, 0, driver.cuTensorMapReplaceAddress

    def point_at(self, pointer: int) -> None:
        if pointer != self.pointer:
            (status,) = self.replace(self.encoded, pointer + self.offset)
            if status:
                raise Error(f"the driver refused a tensor map at {pointer:#x}: {status.name}.")
            self.pointer = pointer
