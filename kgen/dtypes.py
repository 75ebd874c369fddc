"""The 15 element types, their groups, and conversion between them with one rounding."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    size: int
    # The bits in a float's significand.
    precision: int = 0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_foreign_to_numpy:
            import_module("ml_dtypes")  # This gives NumPy the name, and can take most of a second.
        return np.dtype(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def may_be_packed(self) -> bool:
        """Whether weights come in it that are decoded before they are multiplied."""
        return self.is_float8 or (self.is_int and self.size <= 4)

    @property
    def is_int(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow_float(self) -> bool:
        """One that is only stored: it is widened to float32 for arithmetic."""
        return self.is_float and self.size < FLOAT32.size

    @property
    def is_float8(self) -> bool:
        return self.is_float and self.size == 1

    @property
    def has_short_range(self) -> bool:
        """A float in which ordinary float32 values can overflow or vanish."""
        return self is FLOAT16 or self.is_float8

    @property
    def is_foreign_to_numpy(self) -> bool:
        return self is BFLOAT16 or self.is_float8

    @property
    def has_infinity(self) -> bool:
        return self.is_float and self is not FLOAT8_E4M3FN

    @property
    def computed(self) -> "DType":
        """The type that arithmetic on this one works in."""
        if self.is_float:
            return FLOAT64 if self is FLOAT64 else FLOAT32
        return self if self in (BOOL, UINT64) else INT64

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest finite value."""
        if self is BOOL:
            return 0, 1
        if not self.is_float:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        if self.has_infinity:
            largest = 2**self._exponent_limit - 2 ** (self._exponent_limit - self.precision)
        else:  # The last exponent holds numbers too, all but one NaN.
            largest = 2 * (2**self._exponent_limit - 2 ** (self._exponent_limit - self.precision + 1))
        return -largest, largest

    @property
    def exact_integers(self) -> tuple[int, int]:
        """It has every integer from one of these to the other."""
        return (-(2**self.precision), 2**self.precision) if self.is_float else self.limits

    @property
    def _exponent_limit(self) -> int:
        """The last exponent stands for 2 to this power."""
        return 1 << 8 * self.size - self.precision - 1

    @property
    def tiniest(self) -> float:
        """A float's smallest subnormal."""
        return 2.0 ** (3 - self._exponent_limit - self.precision)

    def represents(self, value: Number) -> bool:
        """Whether a float type has this very value."""
        if not math.isfinite(value):
            return self.has_infinity or math.isnan(value)
        step = max(2.0 ** (math.frexp(value)[1] - self.precision), self.tiniest)
        return abs(value) <= self.limits[1] and value % step == 0

    def holds(self, value: Number) -> bool:
        """Whether the value survives a conversion. A float may round, but not overflow."""
        if isinstance(value, float) and not np.isfinite(value):
            return self.is_float and self.represents(value)
        if self.is_float8:
            return abs(value) <= self.limits[1]
        if self.is_float:
            return abs(value) <= FLOAT64.limits[1] and bool(
                np.isfinite(convert(np.array(float(value)), self))
            )
        return value == int(value) and self.limits[0] <= value <= self.limits[1]


BOOL = DType("bool", "bool", 1)
INT8 = DType("int8", "signed", 1)
INT16 = DType("int16", "signed", 2)
INT32 = DType("int32", "signed", 4)
INT64 = DType("int64", "signed", 8)
UINT8 = DType("uint8", "unsigned", 1)
UINT16 = DType("uint16", "unsigned", 2)
UINT32 = DType("uint32", "unsigned", 4)
UINT64 = DType("uint64", "unsigned", 8)
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 1, 4)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 1, 3)
FLOAT16 = DType("float16", "float", 2, 11)
BFLOAT16 = DType("bfloat16", "float", 2, 8)
FLOAT32 = DType("float32", "float", 4, 24)
FLOAT64 = DType("float64", "float", 8, 53)

# A group's first entry is what an unbound type variable takes.
_FLOATS = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)
_FLOAT8S = (FLOAT8_E4M3FN, FLOAT8_E5M2)
_SIGNED = (INT32, INT64, INT8, INT16)
_UNSIGNED = (UINT32, UINT64, UINT8, UINT16)
GROUPS = {
    "floats": _FLOATS,
    "float8s": _FLOAT8S,
    "signed": _SIGNED,
    "unsigned": _UNSIGNED,
    "ints": _SIGNED + _UNSIGNED,
    "numbers": _FLOATS + _SIGNED + _UNSIGNED,
    "any": (*_FLOATS, *_SIGNED, *_UNSIGNED, BOOL, *_FLOAT8S),
}
DTYPES = {dtype.name: dtype for dtype in GROUPS["any"]}


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    return DTYPES[dtype.name]


def unsigned_like(dtype: DType) -> DType:
    return DTYPES[f"uint{8 * dtype.size}"]


def named(dtype: object) -> DType | None:
    """The type that a name or a PyTorch dtype stands for, if kgen has it."""
    return DTYPES.get(str(dtype).removeprefix("torch."))


def convert(values: Array, to: DType) -> Array:
    """A cast by the language's rules: one rounding, wrapping integers, saturating floats."""
    source = from_numpy(values.dtype)
    with np.errstate(all="ignore"):
        if source.is_narrow_float:
            values = values.astype(np.float32)
        if source.is_float and to.is_int:
            return _saturate(values.astype(np.float64), to)
        if to.is_foreign_to_numpy:
            values = _round_to_odd(values)
        if to.is_float8:
            values = np.where(np.isinf(values) & to.has_infinity, values, np.clip(values, *to.limits))
        return values.astype(to.numpy)


def _saturate(values: Array, to: DType) -> Array:
    low, high = to.limits
    above, below = values >= float(high), values <= float(low)
    inside = np.where(above | below | np.isnan(values), 0, values).astype(to.numpy)
    return np.where(above, to.numpy.type(high), np.where(below, to.numpy.type(low), inside))


def _round_to_odd(values: Array) -> Array:
    """To float32 with a sticky last bit, so that a second rounding equals a single one."""
    if from_numpy(values.dtype) in (INT64, UINT64):
        # Fold the bits that float64 would drop into a sticky one.
        sticky = np.where(values & 0x7FF != 0, (values & ~values.dtype.type(0x7FF)) | 0x800, values)
        values = np.where(np.abs(values.astype(np.float64)) >= 2.0**53, sticky, values)
    exact = values.astype(np.float64)
    nearest = exact.astype(np.float32)
    truncated = np.where(np.abs(nearest) > np.abs(exact), np.nextafter(nearest, 0), nearest)
    inexact = (nearest != exact) & ~np.isnan(exact)
    return np.asarray(truncated.view(np.uint32) | inexact).view(np.float32)
