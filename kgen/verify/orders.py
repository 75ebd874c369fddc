"""Orderings along the last dimension: NumPy's answers, and their bounds."""

import math

import numpy as np

from kgen.dtypes import Array, DType
from kgen.ir.functions import FUNCTIONS
from kgen.verify.intervals import Interval, anything, call, cast, interval, point, select


def order_of(x: Array, mask: Array, descending: bool) -> Array:
    """The selected elements' indices first, in a stable order in which NaN is the largest."""
    if descending:
        return np.asarray(x.shape[-1] - 1 - np.lexsort((x[..., ::-1], mask[..., ::-1]))[..., ::-1])
    return np.lexsort((x, ~mask))


def first_ranks(values: Array, wanted: int) -> Array:
    """Cut or padded to `wanted` places."""
    missing = np.zeros((*values.shape[:-1], max(wanted - values.shape[-1], 0)), values.dtype)
    return np.concatenate([values[..., :wanted], missing], -1)


def _at(values: Array, places: Array) -> Array:
    return np.take_along_axis(
        first_ranks(values, max(values.shape[-1], 1)), np.maximum(places, 0)[..., None], -1
    )[..., 0]


def index_of_mode(x: Array, mask: Array) -> Array:
    order = order_of(x, mask, descending=False)
    values, places = np.take_along_axis(x, order, -1), np.arange(x.shape[-1])
    before = np.roll(values, 1, -1)
    starts = np.maximum.accumulate(
        np.where((values == before) | ((values != values) & (before != before)), 0, places), -1
    )
    lengths = np.where(places < mask.sum(-1, keepdims=True), places - starts, -1)
    return _at(order, _at(starts, first_ranks(lengths, max(x.shape[-1], 1)).argmax(-1)))


def middles(x: Array, mask: Array) -> tuple[Array, Array]:
    """The two middle values, which are one if the count is odd, and both NaN if any value is."""
    values, count = np.take_along_axis(x, order_of(x, mask, descending=False), -1), mask.sum(-1)
    last = _at(values, count - 1)
    lower, upper = (
        np.where(last != last, last, _at(values, rank)) for rank in ((count - 1) // 2, count // 2)
    )
    return lower, upper


def ordered(how: str, x: Array, mask: Array, descending: bool, wanted: int) -> Array:
    if how == "starts":
        return np.asarray((x[..., None] < np.arange(wanted)).sum(-2))
    if how in ("sort", "argsort"):
        order = order_of(x, mask, descending)
        return first_ranks(order if how == "argsort" else np.take_along_axis(x, order, -1), wanted)
    if how == "median":
        lower, upper = (middle.astype(np.float64) for middle in middles(x, mask))
        return np.where(lower == upper, lower, (lower + upper) / 2)
    return index_of_mode(x, mask) if how == "argmode" else _at(x, index_of_mode(x, mask))


def rank_ranges(x: Interval, mask: Interval, descending: bool) -> tuple[Array, Array]:
    """The first and the last rank that each element may have. An empty range where nothing is known."""
    ends = [x.low, np.where(x.maybe_nan, np.nan, x.high) if x.is_float else x.high]
    # Each element opens at one end and closes at the other. A stable order of those settles ties too.
    events = np.stack(ends[:: -1 if descending else 1], -1).reshape(*x.low.shape[:-1], 2 * x.low.shape[-1])
    order = order_of(events, np.repeat(mask.low, 2, -1), descending)
    closes, places = order % 2, np.argsort(order, -1)
    closed, opened = (np.take_along_axis(np.cumsum(kind, -1), places, -1) for kind in (closes, 1 - closes))
    known = mask.low & mask.is_point.all(-1, keepdims=True)
    return np.where(known, closed[..., 0::2], 0), np.where(known, opened[..., 1::2] - 1, -1)


def contenders(first: Array, last: Array, wanted: int) -> Array:
    """For each of the first ranks, how many elements may have it."""
    rows = np.arange(math.prod(first.shape[:-1])).reshape(*first.shape[:-1], 1)

    def tally(ranks: Array) -> Array:
        cells = (rows * (wanted + 1) + np.minimum(ranks, wanted))[first <= last]
        return np.bincount(cells, minlength=rows.size * (wanted + 1)).reshape(*rows.shape[:-1], wanted + 1)

    return np.cumsum(tally(first) - tally(last + 1), -1)[..., :wanted]


def order_bounds(
    how: str, x: Interval, mask: Interval, descending: bool, wanted: int, dtype: DType
) -> Interval:
    chosen = mask.low
    settled = ((x.is_point | (x.low == x.high) & ~x.maybe_nan) | ~chosen).all(-1)
    # Raising one value never lowers any rank's, so the ends of the intervals bound each rank.
    monotonic = (x.is_point | ~x.maybe_nan | ~chosen).all(-1)
    if how == "median":
        (low_a, low_b), (high_a, high_b) = middles(x.low, chosen), middles(x.high, chosen)
        lower, upper = cast(interval(low_a, high_a), dtype), cast(interval(low_b, high_b), dtype)
        mean = call(
            FUNCTIONS["multiply"],
            [call(FUNCTIONS["add"], [lower, upper], dtype), point(np.array(0.5))],
            dtype,
        )
        same = (lower.low == upper.low) & (lower.high == upper.high) & (settled | (chosen.sum(-1) % 2 == 1))
        found, known = select(same, lower, mean), settled | (monotonic & np.isfinite(mean.magnitude))
    elif how == "sort":
        found, known = (
            interval(*(ordered(how, end, chosen, descending, wanted) for end in (x.low, x.high))),
            monotonic,
        )
    else:
        found, known = point(ordered(how, x.low, chosen, descending, wanted)), settled
    known = known & mask.is_point.all(-1)
    if how in ("sort", "argsort"):
        known = known[..., None]
    if how == "argsort" and not known.all():
        known = known | (contenders(*rank_ranges(x, mask, descending), wanted) == 1)
    if found.is_float:
        # The two zeros are one value, so either may stand for it.
        found = interval(
            np.where(found.low == 0, -0.0, found.low),
            np.where(found.high == 0, 0.0, found.high),
            found.maybe_nan,
        )
    unknown = (
        interval(np.array(0), np.array(max(x.low.shape[-1] - 1, 0)))
        if how.startswith("arg")
        else anything(dtype)
    )
    return select(known, found, unknown)
