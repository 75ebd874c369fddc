"""Intervals for the built-in reductions, along the last dimension, in any order of evaluation."""

from typing import Any

import numpy as np

from kgen.dtypes import FLOAT64, INT64, Array, DType
from kgen.ir.functions import FUNCTIONS
from kgen.verify.intervals import (
    Interval,
    anything,
    call,
    cast,
    either,
    interval,
    point,
    select,
    ulp,
    widened,
)

_NAN = point(np.array(np.nan))


def _constant(value: float, like: Interval) -> Interval:
    return point(np.array(value).astype(like.low.dtype))


def _epsilon(dtype: DType) -> float:
    return 2.0**-dtype.precision


def count(mask: Interval) -> Interval:
    return interval(mask.low.sum(-1), mask.high.sum(-1))


def total(x: Interval, mask: Interval, dtype: DType) -> Interval:
    x = either(mask, x, _constant(0, x))
    if not dtype.is_float:
        trusted = x.is_point.all(-1) | (x.magnitude.sum(-1) < 2.0**62)
        return select(trusted, interval(x.low.sum(-1), x.high.sum(-1)), anything(dtype))
    x = _with_ties_either_way(x, dtype)
    # A term that may be infinite still rounds as its finite end does.
    sizes = np.maximum(*(np.where(np.isfinite(end), np.abs(end), 0) for end in (x.low, x.high)))
    error = np.where(_adds_exactly(x, sizes, dtype), 0, _addition_error(x, sizes, dtype))

    def end(values: Array, sign: int) -> tuple[Array, Array]:
        overflows = np.maximum(sign * values, 0).sum(-1) + error > dtype.limits[1]
        # Scaled, so that this sum overflows only if the true one does.
        scale = np.where(sizes.max(-1, initial=0) > 2.0**900, 2.0**-64, 1)
        bound = ((values * scale[..., None]).sum(-1) + sign * error * scale) / scale
        return np.where(overflows, sign * np.inf, bound), overflows

    (low, sinks), (high, soars) = end(x.low, -1), end(x.high, 1)
    up, down = (x.low == np.inf).any(-1), (x.high == -np.inf).any(-1)
    low = np.where(np.signbit(x.low).any(-1), np.where(low == 0, -0.0, low), np.maximum(low, 0))
    low, high = np.where(up, np.inf, low), np.where(down, -np.inf, high)
    result = cast(interval(low, high, x.maybe_nan.any(-1) | (sinks & soars)), dtype)
    return select(np.isnan(x.low).any(-1) | (up & down), _NAN, result)


def _with_ties_either_way(x: Interval, dtype: DType) -> Interval:
    """A fused product halfway between two subnormals goes to whichever makes the sum even."""

    def upwards(end: Array) -> Array:
        steps = end / dtype.tiniest
        return np.where(np.abs(np.modf(steps)[0]) == 0.5, np.ceil(steps) * dtype.tiniest, end)

    return Interval(-upwards(-x.low), upwards(x.high), x.maybe_nan)


def _addition_error(x: Interval, sizes: Array, dtype: DType) -> Array:
    """Each addition rounds once. The one with k terms under it is at most the k largest, of one sign."""
    epsilon, terms = _epsilon(dtype), np.count_nonzero(sizes, axis=-1)
    units = sizes * epsilon
    one_sign = np.maximum(np.where(x.high > 0, units, 0).sum(-1), np.where(x.low < 0, units, 0).sum(-1))
    largest = np.minimum(np.cumsum(-np.sort(-units, -1), -1), one_sign[..., None])
    first_order = np.where(np.arange(sizes.shape[-1]) < terms[..., None], largest, 0).sum(-1)
    # The rest covers errors of errors, methods that rescale as they go, and this module's own sums.
    error = (first_order + 4 * one_sign) * np.exp(terms * epsilon) + terms * FLOAT64.tiniest
    return np.asarray(error * (2 if dtype is FLOAT64 else 1))


def _adds_exactly(x: Interval, sizes: Array, dtype: DType) -> Array:
    """Whether the terms are multiples of one power of two, and so few of it that no sum rounds."""
    quantum = np.maximum(ulp(sizes.sum(-1), dtype), dtype.tiniest)[..., None]
    whole = np.fmod(sizes, quantum) == 0
    return np.asarray((whole & (x.low == x.high)).all(-1) & np.isfinite(sizes.sum(-1)))


def as_float(x: Interval, dtype: DType) -> Interval:
    """Integers that may be converted one by one, or added up exactly first."""
    if x.is_float:
        return x
    near, exact = cast(x, dtype), x.magnitude <= 2.0**dtype.precision
    return widened(near, np.where(exact, 0, ulp(near.low, dtype)), np.where(exact, 0, ulp(near.high, dtype)))


def mean(x: Interval, mask: Interval, dtype: DType) -> Interval:
    return call(
        FUNCTIONS["divide"], [total(as_float(x, dtype), mask, dtype), cast(count(mask), dtype)], dtype
    )


def product(x: Interval, mask: Interval, dtype: DType) -> Interval:
    x = either(mask, x, _constant(1, x))
    if not dtype.is_float:
        return select(x.is_point.all(-1), point(x.low.prod(-1)), anything(dtype))
    most = x.magnitude
    least = np.where((x.low <= 0) & (x.high >= 0), 0, np.minimum(np.abs(x.low), np.abs(x.high)))
    # In some order, all the large factors come first, or all the small ones.
    growth = np.where((most > 1) & np.isfinite(most), most, 1).prod(-1)
    overflows = growth > dtype.limits[1] / 2
    underflows = np.minimum(least, 1).prod(-1) < dtype.tiniest * 2.0**dtype.precision
    slack = 2 * np.count_nonzero(most != 1, axis=-1) * _epsilon(dtype)
    top, bottom = most.prod(-1) * (1 + slack), least.prod(-1) * (1 - slack)
    negative = np.count_nonzero(x.low < 0, axis=-1) % 2 == 1
    nan = x.maybe_nan.any(-1)
    signed = interval(np.where(negative, -top, bottom), np.where(negative, -bottom, top), nan)
    lost = np.where((most == 0).any(-1), 0, top + most.shape[-1] * (dtype.tiniest * growth))
    result = cast(select(underflows, interval(-lost, lost, nan), signed), dtype)
    unknown = overflows | (underflows & np.isinf(most).any(-1))
    return select(np.isnan(x.low).any(-1), _NAN, select(unknown, anything(dtype), result))


def variance(x: Interval, mask: Interval, ddof: Interval, dtype: DType) -> Interval:
    x, chosen = as_float(x, dtype), mask.low
    n = chosen.sum(-1)
    radius = np.where(chosen, x.high / 2 - x.low / 2, 0)
    centre = np.where(chosen, x.low + radius, 0)
    # Each pass removes the error of the mean before it.
    deviations = centre
    for _ in range(2):
        deviations = np.where(
            chosen, deviations - (deviations / np.maximum(n, 1)[..., None]).sum(-1, keepdims=True), 0
        )
    spread = np.hypot.reduce(deviations, -1, initial=0)
    doubt = np.hypot.reduce(radius + np.where(radius > 0, ulp(centre, FLOAT64), 0), -1, initial=0)
    slack, floor = 4 * (n + 4) * _epsilon(dtype), 4 * n * (n + 1) * dtype.tiniest
    low = np.maximum(np.maximum(spread - doubt, 0) ** 2 * (1 - slack) - floor, 0)
    high = (spread + doubt) ** 2 * (1 + slack) + np.where(spread + doubt > 0, floor, 0)
    constant = (
        np.max(centre, -1, where=chosen, initial=-np.inf) == np.min(centre, -1, where=chosen, initial=np.inf)
    ) & (doubt == 0)
    squares = cast(
        interval(np.where(constant, 0, low), np.where(constant, 0, high), (x.maybe_nan & chosen).any(-1)),
        dtype,
    )
    freedom = call(FUNCTIONS["subtract"], [cast(point(n), dtype), ddof], dtype)
    freedom = call(FUNCTIONS["maximum"], [freedom, _constant(0, freedom)], dtype)
    result = call(FUNCTIONS["divide"], [squares, freedom], dtype)
    trusted = mask.is_point.all(-1) & (constant | (high < dtype.limits[1] / 8))
    spoilt = (chosen & x.is_point & ~np.isfinite(x.low)).any(-1)
    return select(spoilt, _NAN, select(trusted, result, anything(dtype)))


def logsumexp(x: Interval, mask: Interval, dtype: DType) -> Interval:
    x = either(mask, x, _constant(-np.inf, x))

    def end(values: Array, sign: int) -> Array:
        peak = values.max(-1, initial=-np.inf)
        logarithm = np.log(np.exp(values - np.where(np.isfinite(peak), peak, 0)[..., None]).sum(-1))
        value = np.where(np.isfinite(peak), peak + logarithm, peak)
        return np.asarray(value + sign * (4 * (values.shape[-1] + 4) * _epsilon(dtype) + ulp(value, dtype)))

    return cast(interval(end(x.low, -1), end(x.high, 1), x.maybe_nan.any(-1)), dtype)


def _reversed(x: Interval) -> Interval:
    """With the order of values turned around, so that a minimum is a maximum."""
    flip = np.negative if x.is_float else np.invert
    return interval(flip(x.high), flip(x.low), x.maybe_nan)


def _lowest(x: Interval) -> Any:
    dtype = x.low.dtype
    return np.array(-np.inf if x.is_float else False if dtype.kind == "b" else np.iinfo(dtype).min, dtype)


def extreme(x: Interval, mask: Interval, smallest: bool) -> Interval:
    if smallest:
        return _reversed(extreme(_reversed(x), mask, smallest=False))
    numbers = x.low == x.low
    low = np.max(x.low, -1, where=mask.low & numbers, initial=_lowest(x))
    high = np.max(x.high, -1, where=mask.high & numbers, initial=_lowest(x))
    if not x.is_float:
        return interval(low, high)
    # Either zero may stand for both.
    low = np.where(low == 0, np.where((mask.high & (x.low == 0) & np.signbit(x.low)).any(-1), -0.0, 0.0), low)
    high = np.where(
        high == 0, np.where((mask.high & (x.high == 0) & ~np.signbit(x.high)).any(-1), 0.0, -0.0), high
    )
    return select((mask.low & ~numbers).any(-1), _NAN, interval(low, high, (mask.high & x.maybe_nan).any(-1)))


def winners(x: Interval, mask: Interval, smallest: bool) -> Array:
    """Whether each element could be the first NaN, or else the first best."""
    x = _reversed(x) if smallest else x
    is_nan = mask.low & (x.low != x.low)
    sure = mask.low & ~is_nan
    floors = np.where(sure, x.low, _lowest(x))

    def before(running: Array, start: Array | bool) -> Array:
        return np.concatenate([np.full_like(running[..., :1], start), running[..., :-1]], -1)

    matched_earlier = before(np.logical_or.accumulate(sure, -1), False) & (
        before(np.maximum.accumulate(floors, -1), _lowest(x)) >= x.high
    )
    best = (
        (x.high >= floors.max(-1, keepdims=True, initial=_lowest(x)))
        & ~matched_earlier
        & ~is_nan.any(-1, keepdims=True)
    )
    first_nan = x.maybe_nan & ~before(np.logical_or.accumulate(is_nan, -1), False)
    return np.asarray(mask.high & (best | first_nan))


def index_range(possible: Array) -> Interval:
    positions = np.broadcast_to(np.arange(possible.shape[-1], dtype=INT64.numpy), possible.shape)
    high = np.max(positions, -1, where=possible, initial=0)
    return interval(np.minimum(np.min(positions, -1, where=possible, initial=possible.shape[-1]), high), high)
