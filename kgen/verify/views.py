"""The ways in which an array can lie in memory."""

import mmap
import sys
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from kgen.dtypes import Array
from kgen.runtime.arrays import aligned_empty

POISON = 0x7B
_FAR = 2**31 + 2**20
_FAR_ROWS = 12
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


@dataclass(frozen=True)
class View:
    """The default is dense, aligned and in C order."""

    # The dimensions from outermost to innermost, where that is not C order.
    order: tuple[int, ...] = ()
    reverse: tuple[int, ...] = ()
    broadcast: tuple[int, ...] = ()
    # A dimension, counted from the innermost, that has `gap` unused elements after each of its steps.
    padded: int = 0
    gap: int = 0
    # Unused elements before the first.
    offset: int = 0
    # One short dimension spans more than 2**31 elements, of which only a few pages are touched.
    # Up to a length of 4, a single stride does.
    far: bool = False

    def __repr__(self) -> str:
        changed = (
            f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default
        )
        return f"View({', '.join(changed)})"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array of this layout, in memory that holds poison."""
        strides, span, far = [0] * len(shape), 1, False
        order = [d for d in reversed(self.order or range(len(shape))) if d not in self.broadcast]
        for depth, d in enumerate(order):
            strides[d] = span + self.gap * (depth == self.padded)
            if self.far and depth == len(order) - 1 and 2 <= shape[d] <= _FAR_ROWS:
                strides[d], far = max(_FAR // ((shape[d] + 3) // 4), span), True
            span = strides[d] * (max(shape[d], 1) - far) + span * far
        if 0 in shape and not self.gap:
            strides = [0] * len(shape)  # As NumPy makes an empty array.
        size = (self.offset + span) * dtype.itemsize
        if far:
            memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        else:
            memory = aligned_empty((size,), np.dtype(np.uint8))
            memory.fill(POISON)
        array: Array = np.ndarray(
            shape, dtype, memory, self.offset * dtype.itemsize, [s * dtype.itemsize for s in strides]
        )
        return np.flip(array, self.reverse) if self.reverse else array

    def holding(self, values: Array) -> Array:
        """Along a broadcast dimension, that is the first of the values."""
        array = self.empty(values.shape, values.dtype)
        first = (*(slice(1 if d in self.broadcast else None) for d in range(values.ndim)), ...)
        array[first] = values[first]
        return array


def memory_of(array: Array) -> Array:
    """The bytes of the allocation that a view looks into."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ravel("K").view(np.uint8)
