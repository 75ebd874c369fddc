"""Built-in scans along the last dimension: NumPy's answers, and their bounds. These are all inclusive."""

import numpy as np

from kgen.dtypes import FLOAT64, Array, DType
from kgen.verify.intervals import Interval, anything, cast, either, interval, point, select, ulp

_ACCUMULATORS = {
    "sum": np.add, "prod": np.multiply, "logsumexp": np.logaddexp,
    "min": np.minimum, "max": np.maximum, "all": np.logical_and, "any": np.logical_or,
}  # fmt: skip
_IDENTITIES = {
    "sum": 0,
    "prod": 1,
    "logsumexp": -np.inf,
    "min": np.inf,
    "max": -np.inf,
    "all": True,
    "any": False,
}


def scanned(how: str, x: Array, mask: Array, start: Array | None) -> Array:
    """`start` is the identity of an extreme of integers."""
    return np.asarray(_ACCUMULATORS[how].accumulate(np.where(mask, x, _identity(how, x, start)), -1))


def _identity(how: str, like: Array, start: Array | None) -> Array:
    return np.array(_IDENTITIES[how]).astype(like.dtype) if start is None else start.reshape(())


def _ever(flags: Array) -> Array:
    return np.logical_or.accumulate(flags, -1)


def scan_bounds(how: str, x: Interval, mask: Interval, dtype: DType, start: Array | None = None) -> Interval:
    x = either(mask, x, point(_identity(how, x.low, start)))
    low, high = (_ACCUMULATORS[how].accumulate(end, -1) for end in (x.low, x.high))
    nan = _ever(x.maybe_nan)
    if how in ("min", "max", "any", "all"):
        zeros = (np.where(low == 0, -0.0, low), np.where(high == 0, 0.0, high)) if x.is_float else (low, high)
        return interval(*zeros, nan)
    if not dtype.is_float:
        trusted = ~_ever(~x.is_point) | ((how == "sum") & (np.cumsum(x.magnitude, -1) < 2.0**62))
        return select(trusted, interval(low, high), anything(dtype))
    sizes = np.where(np.isfinite(x.magnitude), x.magnitude, 0)
    slack = np.arange(1, sizes.shape[-1] + 1) * 2.0**-dtype.precision * (3 if dtype is FLOAT64 else 1.25)
    if how == "sum":
        total = np.cumsum(sizes, -1)
        quantum = ulp(sizes.sum(-1, keepdims=True), dtype)
        exact = ~_ever((np.fmod(sizes, quantum) != 0) | (x.low != x.high))
        error, trusted = np.where(exact, 0, slack * total), total < dtype.limits[1] / 2
    elif how == "logsumexp":
        error = slack * (
            4 + np.maximum.accumulate(np.where(np.isfinite(low), np.abs(low), 0), -1) * (dtype is FLOAT64)
        )
        error, trusted = error + ulp(low, dtype) + ulp(high, dtype), np.array(True)
    else:
        # Any stretch of factors may be multiplied first, and none may overflow.
        least = np.where((x.low <= 0) & (x.high >= 0), 1, np.minimum(np.abs(x.low), np.abs(x.high)))
        logarithms = np.cumsum(np.log2(np.where(np.isfinite(least), least, 1)), -1)
        widest = np.maximum.accumulate(np.abs(logarithms), -1)
        growth = np.cumprod(np.where(least < sizes, sizes / least, 1), -1)
        spans_zero = _ever((x.low <= 0) & (x.high >= 0) & (sizes > 0))
        error = np.where(np.isfinite(low), np.abs(low), 0) * (growth * (1 + slack) - 1)
        room = np.log2(float(dtype.limits[1])) - 8 - np.log2(growth)
        in_range = 2 * widest < room
        # A stretch may underflow instead. What it loses is then multiplied by a stretch on either side.
        rise = np.maximum.accumulate(logarithms - np.minimum.accumulate(np.minimum(logarithms, 0), -1), -1)
        lost = 2 * np.arange(1, sizes.shape[-1] + 1) * growth * 4**rise * dtype.tiniest
        only_falls = (2 * rise < room) & ~_ever(np.isinf(x.magnitude))
        high, error = low, error + np.where(in_range, 0, lost)
        trusted = (in_range | only_falls) & ~spans_zero
    # An infinity may meet its opposite, or a zero, in only some of the values that are allowed.
    unsure = _ever(np.isinf(x.magnitude) & ~x.is_point) | (np.isnan(low) != np.isnan(high))
    low, high = low - error, high + error
    result = cast(interval(np.where(low == 0, -0.0, low), np.where(high == 0, 0.0, high), nan), dtype)
    return select(
        _ever(np.isnan(x.low)), point(np.array(np.nan)), select(trusted & ~unsure, result, anything(dtype))
    )
