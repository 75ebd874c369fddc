"""The part of a loop that a fold's mask leaves, and folds that run over that part alone.

for i:  y[i] = sum(x[e], over=e, where=start[i] <= e and e < start[i + 1] and x[e] > 0)
for i:  y[i] = sum(x[e], over=e, start=clamp(start[i]), stop=clamp(start[i + 1]), where=x[e] > 0)
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import BOOL, INT32, INT64
from kgen.ir.bounds import SPARSE, Bounds, Terms, all_of, solve
from kgen.ir.nodes import FALSE, TRUE, Apply, Cast, Node, Size, apply, cast, conjuncts, is_call, rewrite, walk
from kgen.ir.ranges import within
from kgen.lower.loops import axes_of, label_of
from kgen.lower.nest import Field, Fold, HostValue, Nest, Pick, Position, Read, Scalar, position
from kgen.lower.ranges import Ranges

# These built-ins do not notice an element that equals the first field of their empty state.
_NEUTRAL = ("sum", "prod", "min", "max", "argmin", "argmax", "logsumexp")
_MOST_LEFT = 7 / 8


@dataclass(frozen=True)
class Span:
    """The part of a loop outside which some tests fail. `stop` may come before `start`."""

    loop: str
    start: Node
    stop: Node
    # The tests, and what is left of each inside.
    tests: tuple[tuple[Node, Node], ...]
    # The values that the tests keep within 32 bits.
    narrow: tuple[Node, ...]
    # The loop's extent, and about how much of it is usually left.
    extent: int
    usual: int
    # It is read from memory, so nothing is known of how even it is.
    is_data: bool
    # Each row's part of its operands lies where the data says, as in `x.at(e=start + slot)`.
    is_packed: bool

    @property
    def axes(self) -> frozenset[str]:
        return self.start.axes | self.stop.axes

    @property
    def is_sparse(self) -> bool:
        return self.usual * SPARSE < self.extent

    @property
    def is_worth_testing(self) -> bool:
        """Whether it may leave much out, and can be worked out before any fold."""
        is_early = not any(isinstance(node, Fold | Pick) for node in walk([self.start, self.stop]))
        return is_early and (self.is_data or self.usual <= self.extent * _MOST_LEFT)


def solve_for(mask: Node, loop: str, ranges: Ranges, beside: Iterable[str] = ()) -> Bounds:
    """Solves a nest's mask for any of its loops. The bounds vary along neither that nor `beside`."""
    index = position(0, [(loop, 1)])

    def terms_of(node: Node) -> Terms | None:
        if not (isinstance(node, Position) and loop in node.axes):
            return None
        rest = position(node.offset, (term for term in node.strides if term[0] != loop))
        return {index: int(node.stride(loop)), **({} if rest is position(0) else {rest: 1})}

    return solve(mask, index, ranges, beside, terms_of)


def selection(fold: Fold) -> list[Node]:
    """The tests that an element must pass to count: its `where`, and one that gives it a neutral value."""
    filled = _filled(fold)
    return [test for mask in (fold.where, filled and filled[0]) if mask for test in conjuncts(mask)]


def ignores(fold: Fold, values: Mapping[Node, Node]) -> bool:
    """Whether a point at which its terms have these values leaves its state as it is."""
    filled = _filled(fold)
    return values.get(fold.where or TRUE) is FALSE or bool(filled and values[fold.args[0]] is filled[2])


def _filled(fold: Fold) -> tuple[Node, Node, Node] | None:
    """If it takes in `where(keep, x, neutral)`, those three."""
    reducer, value = fold.reducer, fold.args[0]
    # A masked search counts even the neutral value as found.
    if not reducer.sweeps or (reducer.ordered and fold.where) or len(fold.args) > 1 + reducer.ordered:
        return None
    if reducer.name == "any" and value is not TRUE:
        return value, TRUE, reducer.empty[0]
    if reducer.name == "sum" and isinstance(value, Cast) and value.value.dtype is BOOL:
        return value.value, cast(TRUE, value.to), reducer.empty[0]
    if reducer.name in _NEUTRAL and is_call(value, "where"):
        keep, yes, no = value.children
        if reducer.empty[0] in (yes, no):
            return (keep, yes, no) if no is reducer.empty[0] else (apply("logical_not", BOOL, keep), no, yes)
    return None


def span_of(folds: Sequence[Fold], ranges: Ranges, longer_than: int) -> Span | None:
    """The narrowest that these folds over the same loops all have."""
    tests = [test for test in selection(folds[0]) if all(test in selection(fold) for fold in folds[1:])]
    loops, operands = folds[0].loops, [term for fold in folds for term in fold.terms]
    long = (loop for loop in loops if tests and ranges.extents[loop] > longer_than)
    spans = (span_along(loop, tests, operands, ranges, {*loops} - {loop}) for loop in long)
    return min(filter(None, spans), key=lambda span: span.usual / span.extent, default=None)


def span_of_order(nest: Nest, ranges: Ranges, longer_than: int) -> Span | None:
    """That of an ordering along one loop, if it is known before the row is read."""
    source = nest.sorted
    if not (source and source.where and len(nest.row) == 1 and nest.points(nest.row) > longer_than):
        return None
    span = span_along(nest.row[0], conjuncts(source.where), source.children, ranges)
    return span if span and span.is_worth_testing else None


def span_along(
    loop: str, tests: Sequence[Node], operands: Sequence[Node], ranges: Ranges, beside: Iterable[str] = ()
) -> Span | None:
    solved = {test: solve_for(test, loop, ranges, beside) for test in tests}
    extent = ranges.extents[loop]
    bounds = Bounds(
        tuple(low for own in solved.values() for low in own.lower if ranges(low)[1] > 0),
        tuple(end for own in solved.values() for end in own.upper if ranges(end)[0] < extent),
    )
    if not bounds:
        return None
    start, stop = bounds.clamped(extent_of(loop, ranges), ranges)
    is_data = any(isinstance(node, Read | Field | Pick) for node in walk([start, stop]))
    usual = _usual_length(loop, bounds, operands, ranges) if is_data else _middle_length(start, stop, ranges)
    left = tuple((test, all_of(own.rest)) for test, own in solved.items() if own)
    passed = [test for test, rest in left if rest is TRUE]
    inside = ranges.where(all_of(passed))
    sums = (test.children[0] for test in passed if is_call(test.children[0], "add", "subtract"))
    narrow = tuple(n for n in sums if loop in n.axes and n.dtype is INT64 and within(inside(n), INT32.limits))
    return Span(
        loop,
        start,
        stop,
        left,
        narrow,
        extent,
        max(min(usual, extent), 1),
        is_data,
        is_data and bool(_packed(loop, bounds, operands)),
    )


def extent_of(loop: str, ranges: Ranges) -> Node:
    axis, *more = axes_of(loop)
    if more or ranges.scalars.sizes.get(axis) != ranges.extents[loop]:
        return position(ranges.extents[loop])
    return Scalar(INT64, HostValue(Size(INT64, axis), f"size_{label_of(f'{axis}#0')}"))


def _middle_length(start: Node, stop: Node, ranges: Ranges) -> int:
    """Of bounds that follow from the indices: their length halfway along the other loops."""
    middle = Ranges(ranges.extents, ranges.scalars)
    for node in walk([start, stop]):
        if isinstance(node, Position):
            at = node.offset + sum(stride * (ranges.extents[loop] // 2) for loop, stride in node.strides)
            middle.known[node] = at, at
    return middle(stop)[1] - middle(start)[0]


def _packed(loop: str, bounds: Bounds, operands: Sequence[Node]) -> list[Read]:
    reads = (node for node in walk(operands) if isinstance(node, Read) and node.gather and bounds.axes)
    return [read for read in reads if read.gather and _sums_along(read.gather, loop, bounds.axes)]


def _sums_along(gather: Node, loop: str, rows: frozenset[str]) -> bool:
    """Whether an offset is a row's own plus the loop's index."""
    parts = walk([gather], lambda node: isinstance(node, Read))
    is_affine = all(
        isinstance(node, Position)
        for node in parts
        if loop in node.axes and not isinstance(node, Apply | Cast)
    )
    return is_affine and gather.axes >= {loop, *rows}


def _usual_length(loop: str, bounds: Bounds, operands: Sequence[Node], ranges: Ranges) -> int:
    """Rows that take their own parts of the same operands usually take each element about once."""
    extents = ranges.extents

    def points(loops: Iterable[str]) -> int:
        return max(math.prod(extents[loop] for loop in loops), 1)

    def elements(read: Read) -> int:
        low, high = ranges.where(read.guard)(read.gather or read.at)
        return (high - low + 1) // points(read.at.axes - {loop, *bounds.axes})

    if packed := _packed(loop, bounds, operands):
        return min(map(elements, packed)) // points(bounds.axes)
    if not (bounds.axes and bounds.lower and bounds.upper):
        return extents[loop] // 2
    reads = (node for node in walk(operands) if isinstance(node, Read) and loop in node.at.axes)
    shared = (points(bounds.axes - read.at.axes) for read in reads)
    return extents[loop] // min(shared, default=points(bounds.axes))


def _bounded(fold: Fold, span: Span) -> Fold:
    """The fold within a span, without the tests that this passes."""
    args = fold.args
    if (filled := _filled(fold)) and any(test in conjuncts(filled[0]) for test, _ in span.tests):
        args = (filled[0] if filled[1] is TRUE else apply("where", args[0].dtype, *filled), *args[1:])
    left = dict(span.tests)

    def change(old: Node, node: Node) -> Node:
        if old in left:
            return left[old]
        if old in span.narrow:
            return cast(node, INT32)
        if isinstance(node, Read) and node.guard is TRUE:
            return replace(node, guard=None)
        if isinstance(node, Apply) and TRUE in node.args:
            return apply(node.function.name, node.dtype, *node.args)
        return node

    new = rewrite([*args, fold.where or TRUE], change, lambda node: span.loop not in node.axes)
    where = new[fold.where or TRUE]
    return replace(
        fold,
        args=tuple(new[arg] for arg in args),
        where=None if where is TRUE else where,
        bounded=span.loop,
        bounds=(span.start, span.stop),
    )


def with_bounds(nest: Nest, spans: Mapping[Fold, Span]) -> Nest:
    """The nest in which each of these folds runs within its span."""
    new: dict[Node, Node] = {}
    labels: dict[Node, str] = {}

    def latest(node: Node) -> Node:
        return new.get(node) or node.with_children(latest)

    def change(old: Node, node: Node) -> Node:
        if isinstance(old, Fold) and isinstance(node, Fold) and (span := spans.get(old)):
            # Its bounds may use another fold, which has changed.
            start, stop = latest(span.start), latest(span.stop)
            tests = tuple((latest(test), latest(left)) for test, left in span.tests)
            narrow = tuple(map(latest, span.narrow))
            node = _bounded(node, replace(span, start=start, stop=stop, tests=tests, narrow=narrow))
            labels.update({start: f"{label_of(span.loop)}_start", stop: f"{label_of(span.loop)}_stop"})
        new[old] = node
        return node

    if not spans:
        return nest
    nest = nest.rewritten(change)
    return replace(nest, labels={**{n: name for n, name in labels.items() if n.children}, **nest.labels})
