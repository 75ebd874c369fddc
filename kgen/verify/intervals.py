"""For each element, the values that correct arithmetic can give.

Rounding is monotonic, so a correctly rounded operation on exact operands has one right answer, and
its interval is a point. Intervals open up at sums, fused multiply-adds and approximate functions.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np

from kgen.dtypes import BOOL, FLOAT32, FLOAT64, Array, DType, convert
from kgen.ir.functions import FUNCTIONS, Function, Rule

Flags = Array | np.bool_ | bool

# NumPy's own float64 functions, which stand in for the truth, may be off by this many ulps.
_TWIN_ULPS = 4
_MONOTONIC_ON_INTEGERS = ("add", "subtract", "multiply", "negative", "abs", "sign", "invert")


@dataclass(frozen=True)
class Interval:
    """Floats are held as float64, with -0 below 0. Where only NaN is possible, both ends are NaN."""

    low: Array
    high: Array
    maybe_nan: Array

    @property
    def is_float(self) -> bool:
        return self.low.dtype.kind == "f"

    @cached_property
    def is_point(self) -> Array:
        if not self.is_float:
            return np.asarray(self.low == self.high)
        same = (self.low == self.high) & (np.signbit(self.low) == np.signbit(self.high))
        return np.asarray((same & ~self.maybe_nan) | np.isnan(self.low))

    @property
    def magnitude(self) -> Array:
        return np.asarray(
            np.maximum(np.abs(self.low.astype(np.float64)), np.abs(self.high.astype(np.float64)))
        )

    def map(self, function: Callable[[Array], Array]) -> "Interval":
        return Interval(function(self.low), function(self.high), function(self.maybe_nan))

    def contains(self, values: Array) -> Array:
        return np.asarray(
            ((self.low <= values) & (values <= self.high)) | ((values != values) & self.maybe_nan)
        )

    def samples(self, turns: Iterable[float] = ()) -> list[Array]:
        """The ends, and the `turns` between them. A function that only turns there is extreme at one."""
        if self.is_point.all():
            return [self.low]
        found = [self.low, self.high]
        for turn in turns:
            between = (self.low <= turn) & (turn <= self.high) & ~self.is_point
            if turn == 0 and self.is_float:
                between &= np.signbit(self.low) if np.signbit(turn) else ~np.signbit(self.high)
            if between.any():
                found.append(np.where(between, np.array(turn).astype(self.low.dtype), self.low))
        return [*found, np.where(self.maybe_nan, np.nan, self.low)] if self.maybe_nan.any() else found


def interval(low: Array | Flags, high: Array | Flags, maybe_nan: Flags = False) -> Interval:
    ends = [
        end if end.dtype.kind in "biu" else end.astype(np.float64) for end in map(np.asarray, (low, high))
    ]
    return Interval(*np.broadcast_arrays(*ends, maybe_nan | (ends[0] != ends[0])))


def point(values: Array) -> Interval:
    return interval(values, values)


def anything(dtype: DType) -> Interval:
    low, high = (-np.inf, np.inf) if dtype.is_float else dtype.limits
    return interval(np.array(low, dtype.numpy), np.array(high, dtype.numpy), dtype.is_float)


def spanning(values: Sequence[Array]) -> Interval:
    def least(a: Array, b: Array) -> Array:
        return np.where((a != a) | (b < a) | ((a == b) & np.signbit(b)), b, a)

    def most(a: Array, b: Array) -> Array:
        return np.where((a != a) | (b > a) | ((a == b) & np.signbit(a)), b, a)

    return interval(
        reduce(least, values), reduce(most, values), reduce(np.logical_or, (v != v for v in values))
    )


def union(a: Interval, b: Interval) -> Interval:
    both = spanning([a.low, a.high, b.low, b.high])
    return interval(both.low, both.high, a.maybe_nan | b.maybe_nan)


def select(condition: Flags, a: Interval, b: Interval) -> Interval:
    return interval(*(np.where(condition, x, y) for x, y in zip(_parts(a), _parts(b), strict=True)))


def either(condition: Interval, a: Interval, b: Interval) -> Interval:
    chosen = select(condition.low, a, b)
    return chosen if condition.is_point.all() else select(condition.is_point, chosen, union(a, b))


def _parts(value: Interval) -> tuple[Array, Array, Array]:
    return value.low, value.high, value.maybe_nan


def ulp(values: Array, dtype: DType) -> Array:
    """The gap between a float type's numbers near each value. 0 at an infinity."""
    gap = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - dtype.precision), dtype.tiniest)
    return np.where(np.isfinite(values), np.where(values == 0, dtype.tiniest, gap), 0)


def widened(value: Interval, below: Array | float, above: Array | float) -> Interval:
    """Further out by these amounts, but never across zero."""
    low = np.where(np.signbit(value.low), value.low - below, np.maximum(value.low - below, 0.0))
    high = np.where(np.signbit(value.high), np.minimum(value.high + above, -0.0), value.high + above)
    return interval(low, high, value.maybe_nan)


def cast(value: Interval, to: DType) -> Interval:
    if to is BOOL:
        return compare("not_equal", value, point(np.zeros((), value.low.dtype)))
    result = spanning([convert(sample, to).astype(to.computed.numpy) for sample in value.samples()])
    if value.is_float or to.is_float:
        return result
    wraps = (value.low < to.limits[0]) | (value.high > to.limits[1]) if value.low.dtype != bool else np.False_
    whole = interval(*(np.array(end, to.computed.numpy) for end in to.limits))
    return select(wraps & ~value.is_point, whole, result)


def compare(name: str, a: Interval, b: Interval) -> Interval:
    result = _corners(FUNCTIONS[name].numpy, [a, b])
    if name not in ("equal", "not_equal"):
        return result
    meet = (a.low <= b.high) & (b.low <= a.high)
    return select(meet, union(result, point(np.array(name == "equal"))), result)


def _corners(
    function: Callable[..., Array], args: Sequence[Interval], turns: Sequence[float] = ()
) -> Interval:
    return spanning(
        [np.asarray(function(*corner)) for corner in product(*(arg.samples(turns) for arg in args))]
    )


def call(function: Function, args: Sequence[Interval], dtype: DType) -> Interval:
    name = function.name
    if name == "where":
        return either(*args)
    if function.rule is Rule.COMPARISON:
        return compare(name, *args)
    if function.rule is Rule.BITS:
        return _on_bits(function, args[0], dtype)
    if function.rule is Rule.DRAW:
        return _drawn(function, *args)
    if name == "copysign":
        # Nothing promises the sign of a NaN.
        args = [args[0], select(args[1].maybe_nan, interval(np.array(-1.0), np.array(1.0)), args[1])]
    if dtype is BOOL or function.rule is Rule.CHOICE:
        return _corners(function.numpy, args, [0.0] if function.rule is Rule.PREDICATE else [])
    exact = reduce(np.logical_and, (arg.is_point for arg in args))
    if dtype.is_float:
        return _float_call(function, args, dtype, exact)
    small = reduce(np.logical_and, (arg.magnitude < 2**31 for arg in args)) & (dtype.kind == "signed")
    divides = name == "floor_divide" and args[1].low > 0
    trusted = exact | (small & (name in _MONOTONIC_ON_INTEGERS or divides))
    return select(trusted, _corners(function.numpy, args, [0]), anything(dtype))


def _drawn(function: Function, seed: Interval, index: Interval) -> Interval:
    """A seed that rounding decides may give any number of the distribution."""
    ends = FUNCTIONS[f"to_{function.name}"].numpy(np.array([0, 2**32 - 1]))
    truth = select(
        seed.is_point & index.is_point, point(function.numpy(seed.low, index.low)), interval(*ends)
    )
    return _approximate(function, truth, seed, FLOAT32)


def _on_bits(function: Function, x: Interval, dtype: DType) -> Interval:
    ends = [np.asarray(function.numpy(end)) for end in (x.low, x.high)]
    if function.name == "bitwise_count":
        return select(x.is_point, point(ends[0]), interval(np.array(0), np.array(64)))
    # Floats of one sign are in the order of their bits.
    low, high = (x.low, x.high) if x.is_float else ends
    in_order = (np.signbit(low) == np.signbit(high)) & ~np.isnan(low) & ~np.isnan(high) & ~x.maybe_nan
    return select(in_order | (x.is_point & (not x.is_float)), spanning(ends), anything(dtype))


def _float_call(function: Function, args: Sequence[Interval], dtype: DType, exact: Array) -> Interval:
    name, x = function.name, args[0]
    turns = (-0.0, 0.0, *function.turns) if name not in ("add", "subtract") else ()
    if name in ("floor_divide", "remainder"):
        turns = (
            *turns,
            *map(float, dtype.limits),
        )  # At an infinite end they are NaN, and just inside it are not.
    if not function.ulps:
        result = _corners(
            lambda *values: function.numpy(*(v.astype(dtype.numpy) for v in values)), args, turns
        )
    else:
        result = _corners(function.numpy, args, (*turns, 1.0) if name == "power" else turns)
    width = x.high - x.low
    trusted: Flags = np.True_
    if name in ("sin", "cos"):
        loose = interval(
            np.maximum(result.low - width, -1), np.minimum(result.high + width, 1), result.maybe_nan
        )
        result, trusted = select(exact, result, loose), np.isfinite(width)
    elif name == "tan":
        trusted = (width < 1) & (np.tan(x.low) <= np.tan(x.high))
    elif name == "power":
        trusted = ~np.signbit(x.low) | args[1].is_point
    elif name == "remainder":
        whole = _corners(np.floor_divide, args, turns)
        trusted = (whole.low == whole.high) & (whole.magnitude < 2.0 ** (dtype.precision - 2))
    if name == "logaddexp":
        result = _approximate_logaddexp(function, result, args, dtype)
    elif function.ulps:
        result = select(
            x.magnitude == 0 if name == "exp" else np.array(False),
            result,
            _approximate(function, result, x, dtype),
        )
    return select(exact | trusted, result, anything(dtype))


def _ulps(function: Function, dtype: DType) -> int:
    return function.ulps + _TWIN_ULPS * (dtype is FLOAT64)


def _approximate(function: Function, truth: Interval, x: Interval, dtype: DType) -> Interval:
    ulps: Array | float = _ulps(function, dtype)
    floor: Array | float = 0.0
    if function.name in ("silu", "gelu", "gelu_tanh", "mish"):
        # x multiplies the error of a factor that has become subnormal.
        floor = np.minimum(x.magnitude, 1e3) * ulps * dtype.tiniest
    if function.name == "gelu":
        # In the negative tail, the exponential magnifies the rounding of its argument.
        ulps = ulps + 2 * np.clip(x.low, -40, 0) ** 2 * (1 + (dtype is FLOAT64))
    below, above = (
        np.where((end == 0) & (dtype is FLOAT32), 0, ulps * ulp(end, dtype) + floor)
        for end in (truth.low, truth.high)
    )
    return cast(widened(truth, below, above), dtype)


def _approximate_logaddexp(
    function: Function, truth: Interval, args: Sequence[Interval], dtype: DType
) -> Interval:
    """It adds a logarithm to the larger operand, and where the two cancel the logarithm's error remains."""
    term = np.nan_to_num(np.clip(truth.high - np.maximum(args[0].low, args[1].low), 0, np.log(2)))
    below, above = (
        _ulps(function, dtype) * ulp(np.maximum(np.abs(end), term), dtype) for end in (truth.low, truth.high)
    )
    return cast(interval(truth.low - below, truth.high + above, truth.maybe_nan), dtype)


def unrounded_product(a: Interval, b: Interval, dtype: DType) -> Interval:
    """A product as a fused multiply-add sees it."""
    result = _corners(np.multiply, [a, b], (-0.0, 0.0))
    if dtype is FLOAT32:
        return result
    short = reduce(np.logical_and, (v.is_point & (v.low.astype(np.float32) == v.low) for v in (a, b)))
    largest = float(dtype.limits[1])
    finite = interval(np.minimum(result.low, largest), np.maximum(result.high, -largest), result.maybe_nan)
    loose = interval(
        finite.low - ulp(finite.low, dtype), finite.high + ulp(finite.high, dtype), finite.maybe_nan
    )
    return select(short, result, loose)


def fused_sum(function: Function, args: Sequence[Interval], dtype: DType) -> Interval:
    """An addition with an operand that is more precise than `dtype`."""
    result = _corners(function.numpy, args)
    if dtype is FLOAT64:
        return result
    # Rounding to float64 first could land on a tie that the exact sum is to one side of.
    return cast(widened(result, ulp(result.low, FLOAT64), ulp(result.high, FLOAT64)), dtype)
