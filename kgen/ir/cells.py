"""The cells that a scatter's entries can be added to in any order, with the same result."""

from dataclasses import dataclass
from typing import Literal

from kgen.dtypes import BOOL, FLOAT32, INT8, INT32, DType
from kgen.ir.nodes import Scatter
from kgen.ir.ranges import Range, within

CELL_BYTES = 8
# The words of an exact sum of float32s: ten of 32 bits, and one for what is not finite.
_EXACT_WORDS = 11


@dataclass(frozen=True)
class Cell:
    """A sum or a maximum of values that `dtype` holds. Minima, `any` and `all` are made of maxima."""

    how: Literal["sum", "max"]
    dtype: DType

    @property
    def shared_bytes(self) -> int:
        if self.how == "max":
            return max(self.dtype.size, 4)
        return 4 * (_EXACT_WORDS if self.dtype.is_float else 1 if self.dtype is INT8 else 2)

    def planes(self, is_cpu: bool, atomic: bool) -> int:
        """Its words of eight bytes in memory. The CPU adds floats as doubles, and compensates a float64."""
        if self.how == "max" or not self.dtype.is_float:
            return 1
        return self.dtype.size // FLOAT32.size if is_cpu else 1 if atomic else _EXACT_WORDS


FLAG = Cell("max", INT32)


def cells_of(node: Scatter, span: Range) -> tuple[Cell, ...]:
    """Its own, and then one that says whether a bin is empty, if it needs that. `span` is its operand's."""
    dtype = node.dtype
    if node.how == "sum":
        return (Cell("sum", INT8 if dtype.is_int and within(span, INT8.limits) else dtype),)
    if node.how not in ("min", "max", "any", "all"):
        return ()
    is_narrow = dtype is BOOL or (dtype.kind == "signed" and within(span, INT32.limits))
    # An untouched cell is no float, but it is the least integer.
    return Cell("max", INT32 if is_narrow else dtype), *[FLAG] * bool(node.empty and not dtype.is_float)
