"""Takes a mirrored or repeated border as two steps: a padded copy, and then a plain read of that.

The gradient of the copy folds the padding back onto the elements that it repeats.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kgen.dtypes import BOOL, INT64
from kgen.gradients.pointwise import formula
from kgen.gradients.readers import Readers, Ruler
from kgen.ir.algebra import ONE, ZERO, Linear, minus, plus, times
from kgen.ir.nodes import Apply, Index, Node, Size, apply, constant
from kgen.ir.ranges import within

# The element that each mode reads for the index `u`, along an axis of length `n`.
_PADDED = {
    "edge": "minimum(maximum(u, 0), n - 1)",
    "wrap": "u % n",
    "reflect": "minimum(u % (2 * n - 2), 2 * n - 2 - u % (2 * n - 2))",
    "symmetric": "minimum(u % (2 * n), 2 * n - 1 - u % (2 * n))",
}
_SHORT_SHIFT = 2


@dataclass(frozen=True)
class Unpadded:
    """A read with no border, along the axis itself or along a padded copy of it."""

    index: Node
    axis: str
    fold: tuple[Readers, ...] = ()
    # Of a padded copy: where its point is along the axis itself, if the read's own mode makes the copy.
    unshifted: Node | None = None


def padded_index(axis: str, index: Node, outside: Node | str | None) -> Node:
    return (
        formula(_PADDED[outside], INT64, u=index, n=Size(INT64, axis)) if isinstance(outside, str) else index
    )


def unpadded(ruler: Ruler, axis: str, index: Node, outside: Node | str | None, own: Node | None) -> Unpadded:
    """`own` is the readers' index along the same axis, if only this index uses it."""
    size = ruler.size(axis)
    if clipped := _clipped(ruler, index, size):
        index, outside = clipped, "edge"
    linear, (low, high) = ruler.algebra.linear(index), ruler.reach(index)
    if within((low, high), (0, size - 1)):
        return Unpadded(index, axis)
    is_near = within((low, high), (1 - size, 2 * size - 2)) and all(
        isinstance(t, Index) for t in linear.terms
    )
    if not (isinstance(outside, str) and outside != "wrap" and is_near):
        return Unpadded(padded_index(axis, index, outside), axis)
    offset = int(ruler.algebra.value(linear.offset))
    if own and linear.terms == {own: ONE} and abs(offset) <= _SHORT_SHIFT:
        return Unpadded(own, axis, tuple(_shifts(ruler, axis, outside, offset)))
    first, last = _ends(ruler, linear)
    before = minus(ZERO, first) if low < 0 else ZERO
    after = minus(plus(last, ONE), Size(INT64, axis)) if high >= size else ZERO
    padded = ruler.new_axis(axis, "padded", plus(plus(before, Size(INT64, axis)), after))
    fold = tuple(_copies(ruler, axis, padded, outside, before, after))
    return Unpadded(
        plus(index, before), padded, fold, None if clipped else minus(Index(INT64, padded), before)
    )


def _clipped(ruler: Ruler, index: Node, size: int) -> Node | None:
    """What `clip(u, 0, size - 1)` clips, if this is that or does as much."""
    ends, inner = {"maximum": 0, "minimum": size - 1}, index
    while isinstance(inner, Apply) and inner.function.name in ends and inner.args[1].uniform:
        if ruler.algebra.value(inner.args[1]) != ends.pop(inner.function.name):
            return None
        inner = inner.args[0]
    return inner if inner is not index and within(ruler.reach(index), (0, size - 1)) else None


def _ends(ruler: Ruler, linear: Linear) -> tuple[Node, Node]:
    """The least and the most of a sum of multiples of axes."""
    ends = [linear.offset, linear.offset]
    for term, factor in linear.terms.items():
        side, (axis,) = int(ruler.algebra.value(factor) > 0), term.axes
        ends[side] = plus(ends[side], times(minus(Size(INT64, axis), ONE), factor))
    return ends[0], ends[1]


def _shifts(ruler: Ruler, axis: str, mode: str, offset: int) -> Iterator[Readers]:
    """A short shift needs no copy. Each reader past the border is one more shift, at one place."""
    here, inward = Index(INT64, axis), -1 if offset > 0 else 1

    def readers(by: int, *tests: Node) -> Readers:
        index = ruler.algebra.spelt(Linear({here: ONE}, constant(by)))
        return Readers(((axis, index),) * (by != 0), (), tests, tuple(ruler.edges(axis, index)))

    yield readers(-offset)
    for reader in range(abs(offset)):
        # How far from the border the element is that it reads.
        depth = 0 if mode == "edge" else abs(offset) - reader - (mode == "symmetric")
        place = minus(Size(INT64, axis), constant(depth + 1)) if offset > 0 else constant(depth)
        yield readers(inward * (reader - depth), apply("equal", BOOL, here, place))


def _copies(ruler: Ruler, axis: str, padded: str, mode: str, before: Node, after: Node) -> Iterator[Readers]:
    names = {"h": Index(INT64, axis), "n": Size(INT64, axis), "before": before}

    def readers(place: str, test: str | None = None, run: str | None = None) -> Readers:
        given = names | ({"t": Index(INT64, run)} if run else {})
        index = formula(place if before is not ZERO else place.removeprefix("before + "), INT64, **given)
        tests = (formula(test, INT64, **given),) if test else ()
        return Readers(((padded, index),), (run,) if run else (), tests, tuple(ruler.edges(padded, index)))

    yield readers("before + h")
    if before is not ZERO:
        if mode == "edge":
            yield readers("t", "h == 0", ruler.new_axis(axis, "before", before))
        else:
            yield readers("before - h", "h > 0") if mode == "reflect" else readers("before - 1 - h")
    if after is not ZERO:
        if mode == "edge":
            yield readers("before + n + t", "h == n - 1", ruler.new_axis(axis, "after", after))
        elif mode == "reflect":
            yield readers("before + 2 * n - 2 - h", "h < n - 1")
        else:
            yield readers("before + 2 * n - 1 - h")
