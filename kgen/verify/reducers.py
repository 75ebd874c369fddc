"""Users' reducers: whether they keep their laws, and how far rounding can move their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from kgen.dtypes import Array, DType
from kgen.ir.nodes import (
    Apply,
    Cast,
    Node,
    Reducer,
    RowOp,
    Scan,
    Slot,
    is_call,
    merges_by,
    walk,
)
from kgen.verify import intervals, row_bounds
from kgen.verify.intervals import Interval, anything, either, interval, point, select, spanning, ulp
from kgen.verify.reference import Arguments, Evaluator, Jittered, State, rounds
from kgen.verify.scans import scan_bounds

_TRIALS = 8
# A kernel may stray this many times further than any of the trials did.
_SAFETY = 8
_LAW_SAMPLES = 256
_LAW_TOLERANCE = 1e-7


_PLAIN = {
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
        how = _PLAIN.get(merges_by(reducer, i) or "")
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
    def lift(self, reducer: Reducer, args: Sequence[Array]) -> State:
        empty = self.rule(reducer.empty, {})
        return self.combine(reducer, empty, self.combine(reducer, super().lift(reducer, args), empty))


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
    if dtype.is_float:
        # A kernel also combines with empty states, where a product with 0 turns an infinity into NaN.
        padded = run(_Padded(arguments), reducer, [arg.low for arg in args], mask.low)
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
    seen = spanning(results)

    def throughout(flags: Iterable[Array]) -> Array:
        return np.asarray(reduce(np.logical_and, flags).all(-1, keepdims=scan))

    sure = throughout(value.is_point | (value.is_float & ~value.maybe_nan) for value in (*args, mask))
    if not dtype.is_float:
        return select(sure & throughout(arg.is_point for arg in args) & seen.is_point, seen, anything(dtype))
    sure = sure & ~_beyond_sampling(arguments, reducer, [arg.low for arg in args], mask.low, scan)
    # Trials can agree by chance. They combine in a tree, but a thread's chain drifts further, and on
    # sorted values each of its steps may round the same way.
    least = np.where(seen.magnitude > 0, ulp(seen.magnitude, dtype), 0) * bool(_roundings(reducer))
    spread = np.maximum(seen.high - seen.low, least) * _SAFETY * np.sqrt(1 + length / 16)
    stray = np.maximum(spread, least * length / 2)
    result = intervals.cast(interval(seen.low - stray, seen.high + stray), dtype)
    return select(
        sure & seen.is_point & ~(least > 0),
        seen,
        select(sure & np.isfinite(stray) & ~seen.maybe_nan, result, anything(dtype)),
    )


def broken_law(arguments: Arguments, any_values: bool = False) -> str | None:
    """Tries each reducer on its own operands: those of moderate size, unless `any_values`."""
    uses = [node for node in arguments.nodes if isinstance(node, RowOp) and isinstance(node.how, Reducer)]
    if not uses:
        return None
    evaluator = Evaluator(arguments)
    evaluator.outputs()
    with np.errstate(all="ignore"):
        return next((problem for node in uses for problem in _violations(evaluator, node, any_values)), None)


def _violations(evaluator: Evaluator, node: RowOp, any_values: bool) -> Iterator[str]:
    reducer = node.how
    assert isinstance(reducer, Reducer)
    args, usable = evaluator.operands(node)
    for arg in [] if any_values else args:
        usable = usable & ((arg == 0) | ((np.abs(arg) > 1e-3) & (np.abs(arg) < 1e3)))
    if not usable.any():
        return
    random = np.random.default_rng(0)
    first = np.argwhere(usable)[random.integers(np.count_nonzero(usable), size=_LAW_SAMPLES)]
    # Three elements of one row. Where another is unusable, the first stands in for it.
    picks = [tuple(first.T)]
    for _ in range(2):
        other = (*picks[0][:-1], random.integers(usable.shape[-1], size=_LAW_SAMPLES))
        picks.append((*other[:-1], np.where(usable[other], other[-1], picks[0][-1])))
    a, b, c = (evaluator.lift(reducer, [arg[pick] for arg in args]) for pick in picks)
    empty = [np.broadcast_to(field, _LAW_SAMPLES) for field in evaluator.rule(reducer.empty, {})]

    def combine(left: State, right: State) -> State:
        return evaluator.combine(reducer, left, right)

    laws = [
        ("identity", "combine(empty, a)", combine(empty, a), "a", a, 1),
        ("identity", "combine(a, empty)", combine(a, empty), "a", a, 1),
        ("identity", "combine(combine(empty, empty), a)", combine(combine(empty, empty), a), "a", a, 1),
        ("commutativity", "combine(a, b)", combine(a, b), "combine(b, a)", combine(b, a), 2),
        (
            "associativity",
            "combine(combine(a, b), c)",
            combine(combine(a, b), c),
            "combine(a, combine(b, c))",
            combine(a, combine(b, c)),
            3,
        ),
    ]
    for law, left_text, left, right_text, right, count in laws:
        if law == "commutativity" and isinstance(node, Scan):
            continue
        # Two states may spell one result differently, so they must differ in what they finish as too.
        results = [
            (evaluator.finish(reducer, x), evaluator.finish(reducer, y))
            for x, y in ((left, right), (combine(left, c), combine(right, c)))
        ]
        scale = reduce(np.fmax, (np.abs(field.astype(np.float64)) for state in (a, b, c) for field in state))
        differs = np.any([_differ(x, y, scale) for x, y in zip(left, right, strict=True)], axis=0)
        for i in np.flatnonzero(differs & np.any([_differ(x, y, scale) for x, y in results], axis=0))[:1]:
            given = ", ".join(
                f"{name} = {_show(reducer.fields, state, i)}"
                for name, state in zip("abc"[:count], (a, b, c), strict=False)
            )
            yield (
                f"the reducer `{reducer.name}` breaks the law of {law}. With {given},\n"
                f"  {left_text} is {_show(reducer.fields, left, i)}, but\n"
                f"  {right_text} is {_show(reducer.fields, right, i)}."
            )


def _differ(x: Array, y: Array, scale: Array) -> Array:
    if x.dtype.kind != "f":
        return np.asarray(x != y)
    near = np.isclose(
        x, y, _LAW_TOLERANCE, _LAW_TOLERANCE * np.where(np.isfinite(scale), scale, 0), equal_nan=True
    )
    return np.asarray(~near)


def _show(fields: Sequence[Slot], state: State, i: int) -> str:
    return (
        "{"
        + ", ".join(f"{slot.name}: {field[i].item()!r}" for slot, field in zip(fields, state, strict=True))
        + "}"
    )
