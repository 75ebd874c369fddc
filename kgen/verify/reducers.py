"""Users' reducers: how far rounding can move their results."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from kgen.dtypes import Array, DType
from kgen.ir.nodes import (
    Apply,
    Cast,
    Node,
    Reducer,
    is_call,
    merges_by,
    walk,
)
from kgen.verify import intervals, row_bounds
from kgen.verify.intervals import Interval, anything, either, interval, point, select, spanning, ulp
from kgen.verify.reference import Arguments, Evaluator, Jittered, State, rounds
from kgen.verify.scans import scan_bounds

_TRIALS = 6
_TRIALS_IN_ORDER = 4
# A kernel may stray this many times further than any of the trials did.
_SAFETY = 8

PLAIN = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "min",
    "maximum": "max",
    "logical_and": "all",
    "logical_or": "any",
}


def fold_bounds(
    arguments: Arguments, reducer: Reducer, args: Sequence[Interval], mask: Interval, dtype: DType, scan: bool
) -> Interval:
    """A field that is a plain sum, product, minimum or maximum has proven bounds. Others are sampled."""
    lifted = _rule(arguments, reducer.lift, dict(zip(reducer.args, args, strict=True)))
    nothing = _rule(arguments, reducer.empty, {})
    selects = interval(
        *(np.logical_or.accumulate(end, -1) if scan else end.any(-1) for end in (mask.low, mask.high))
    )
    fields: dict[Node, Interval] = {}
    for i, slot in enumerate(reducer.fields):
        terms = lifted[i].map(lambda part: np.broadcast_to(part, mask.low.shape))
        how = PLAIN.get(merges_by(reducer, i) or "")
        if how is None:
            return _sampled(arguments, reducer, args, mask, dtype, scan)
        if scan:
            start = (
                np.array(slot.dtype.limits[how == "min"], slot.dtype.numpy)
                if how in ("min", "max") and slot.dtype.is_int
                else None
            )
            found = scan_bounds(how, terms, mask, slot.dtype, start)
        elif how in ("sum", "prod"):
            found = (row_bounds.total if how == "sum" else row_bounds.product)(terms, mask, slot.dtype)
        else:
            found = row_bounds.extreme(terms, mask, smallest=how in ("min", "all"))
        fields[slot] = either(selects, found, nothing[i])
    return _rule(arguments, [reducer.finish], fields)[0].map(
        lambda part: np.broadcast_to(part, selects.low.shape)
    )


def _rule(arguments: Arguments, rule: Sequence[Node], slots: dict[Node, Interval]) -> list[Interval]:
    values = dict(slots)
    for node in walk(rule, lambda node: node.uniform):
        if node.uniform:
            values[node] = point(arguments.scalars.array(node, {}))
        elif isinstance(node, Cast):
            values[node] = intervals.cast(values[node.value], node.to)
        elif isinstance(node, Apply):
            values[node] = intervals.call(node.function, [values[arg] for arg in node.args], node.dtype)
    return [values[node] for node in rule]


class _Padded(Evaluator):
    """Combines every state with empty ones too."""

    def _padded(self, reducer: Reducer, state: State) -> State:
        empty = self.rule(reducer.empty, {})
        return super().combine(reducer, empty, super().combine(reducer, state, empty))

    def lift(self, reducer: Reducer, args: Sequence[Array]) -> State:
        return self._padded(reducer, super().lift(reducer, args))

    def combine(self, reducer: Reducer, a: State, b: State) -> State:
        return self._padded(reducer, super().combine(reducer, a, b))


class _Watched(Evaluator):
    """Notes the rows in which `combine` goes so far that another grouping may overflow, or underflow."""

    def __init__(self, arguments: Arguments, watched: Sequence[Node]) -> None:
        super().__init__(arguments, native=True)
        self.watched = watched
        self.grew: Array = np.array(False)
        self.shrank: Array = np.array(False)

    def scalar(self, node: Node, values: Mapping[Node, Array]) -> Array:
        result = super().scalar(node, values)
        if node in self.watched and result.ndim:
            sizes = np.abs(np.broadcast_arrays(*(values[child] for child in node.children)))
            large = (np.abs(result) > node.dtype.limits[1] ** 0.5) & np.isfinite(sizes).all(0)
            small = (np.abs(result) < node.dtype.tiniest**0.5) & (sizes > 0).all(0)
            self.grew, self.shrank = self.grew | large.any(-1), self.shrank | small.any(-1)
        return result


def _roundings(reducer: Reducer) -> list[Node]:
    return [node for node in walk(reducer.combine, lambda node: node.uniform) if rounds(node)]


def _beyond_sampling(
    arguments: Arguments, reducer: Reducer, args: Sequence[Array], mask: Array, scan: bool
) -> Array:
    """The rows near the ends of a float's range, where trials say little about other groupings."""
    roundings = _roundings(reducer)
    watched = _Watched(arguments, roundings)
    (watched.scan if scan else watched.fold)(reducer, args, mask)
    scales = not all(is_call(node, "add", "subtract") for node in roundings)
    unsure = watched.grew
    for slot, field in zip(reducer.fields, watched.lift(reducer, args), strict=True):
        if slot.dtype.is_float and scales:
            # A subnormal is rounded by a large share of itself, and an underflow turns an infinity to NaN.
            tiny = (field != 0) & (np.abs(field) < slot.dtype.tiniest * 2**slot.dtype.precision)
            unsure = unsure | tiny.any(-1) | (watched.shrank & np.isinf(field).any(-1))
    return unsure[..., None] if scan else unsure


def _sampled(
    arguments: Arguments, reducer: Reducer, args: Sequence[Interval], mask: Interval, dtype: DType, scan: bool
) -> Interval:
    random, run = np.random.default_rng(0), Evaluator.scan if scan else Evaluator.fold
    exact = run(Evaluator(arguments), reducer, [arg.low for arg in args], mask.low)
    length, results = (
        mask.low.shape[-1],
        [exact, run(Evaluator(arguments), reducer, [arg.high for arg in args], mask.low)],
    )
    typed = [arg.low.astype(slot.dtype.numpy) for arg, slot in zip(args, reducer.args, strict=True)]
    if dtype.is_float:
        # A kernel also combines with empty states, where a product with 0 turns an infinity into NaN.
        padded = run(_Padded(arguments, native=True), reducer, typed, mask.low)
        results.append(np.where(np.isnan(padded), padded, exact))
    for _ in range(_TRIALS):
        evaluator, order = (
            Jittered(arguments, random),
            np.arange(length) if scan else random.permutation(length),
        )
        drawn = [
            evaluator.typed(np.where(random.random(arg.low.shape) < 0.5, arg.low, arg.high), slot.dtype)[
                ..., order
            ]
            for arg, slot in zip(args, reducer.args, strict=True)
        ]
        results.append(run(evaluator, reducer, drawn, mask.low[..., order]).astype(exact.dtype))
    # Shuffling hides a trend. Along one, the errors of a running mean all push the result the same way.
    in_order = [
        run(Jittered(arguments, random), reducer, typed, mask.low).astype(exact.dtype)
        for _ in range(_TRIALS_IN_ORDER)
    ]
    seen, rounded = spanning([*results, *in_order]), spanning([exact, *in_order])

    def throughout(flags: Iterable[Array]) -> Array:
        return np.asarray(reduce(np.logical_and, flags).all(-1, keepdims=scan))

    sure = throughout(value.is_point | (value.is_float & ~value.maybe_nan) for value in (*args, mask))
    if not dtype.is_float:
        return select(sure & throughout(arg.is_point for arg in args) & seen.is_point, seen, anything(dtype))
    sure = sure & ~_beyond_sampling(arguments, reducer, [arg.low for arg in args], mask.low, scan)
    # A NaN that no element brought comes of infinities, and another grouping may never let them meet.
    given_nan = reduce(np.logical_or, (np.isnan(arg.low) for arg in args)) & mask.low
    sure = sure & (~seen.maybe_nan | (np.logical_or.accumulate(given_nan, -1) if scan else given_nan.any(-1)))
    # Trials can agree by chance. They combine in a tree, but a thread's chain drifts further, and on
    # sorted values each of its steps may round the same way.
    least = np.where(seen.magnitude > 0, ulp(seen.magnitude, dtype), 0) * bool(_roundings(reducer))
    spread = np.maximum(seen.high - seen.low, least) * _SAFETY * np.sqrt(1 + length / 16)
    stray = np.maximum(spread, np.maximum((rounded.high - rounded.low) / 2, least) * length / 2)
    result = intervals.cast(interval(seen.low - stray, seen.high + stray), dtype)
    return select(
        sure & seen.is_point & ~(least > 0),
        seen,
        select(sure & np.isfinite(stray) & ~seen.maybe_nan, result, anything(dtype)),
    )
