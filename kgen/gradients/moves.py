"""The gradients of `.at` and `put`, and of sums that pick their terms by an index."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.gradients.adjoints import Adjoint, added, opposite
from kgen.gradients.readers import Inverse, Readers
from kgen.gradients.tape import Share, adjoint_at, flat_index, moved
from kgen.ir.algebra import ZERO
from kgen.ir.bounds import all_of, is_inside
from kgen.ir.nodes import (
    At,
    Cast,
    Index,
    Node,
    Put,
    Reduce,
    apply,
    constant,
    is_call,
    is_zero,
    pointwise_parts,
)
from kgen.ir.products import axes_of


def through_at(at: At, adjoint: Adjoint, inverse: Inverse) -> Iterator[Share]:
    if isinstance(at.outside, Node):
        yield at.outside, adjoint.where(opposite(is_inside(at.along, at.indices)), soft=True), at.axes

    def known(node: Node) -> Node | None:
        """The readers of an element have read that very element."""
        if not isinstance(node, At) or (node.along, node.indices) != (at.along, at.indices):
            return None
        is_alike = node.outside == at.outside or not isinstance(at.outside, str)
        if inverse.read is None or not (is_alike and node.value.axes - {*at.along} <= at.value.axes):
            return None
        along, indices = tuple(axis for axis, _ in inverse.read), tuple(index for _, index in inverse.read)
        return replace(node, along=along, indices=indices) if along else node.value

    readers = inverse.readers
    for run, is_whole in readers.remainders:
        if is_whole in adjoint.tests:
            adjoint, readers = adjoint.only({*adjoint.tests} - {is_whole}), _at_start_of(run, readers)
    is_scatter = readers.summed and not readers.places
    adjoint = _gathered(adjoint, readers, (lambda _: None) if is_scatter else known)
    for kinds in inverse.folds:
        adjoint = added([_gathered(adjoint, readers, lambda _: None) for readers in kinds])
    yield at.value, adjoint, at.value.axes.union(at.along)


def _at_start_of(run: str, readers: Readers) -> Readers:
    def new(node: Node) -> Node:
        return moved([node], {run: ZERO})[node]

    places, edges = (
        tuple((axis, new(node)) for axis, node in own) for own in (readers.places, readers.edges)
    )
    return Readers(
        places, tuple(axis for axis in readers.summed if axis != run), tuple(map(new, readers.tests)), edges
    )


def _gathered(adjoint: Adjoint, readers: Readers, known: Callable[[Node], Node | None]) -> Adjoint:
    places, overrun = dict(readers.places), {axis for axis, _ in readers.edges}
    adjoint = _with_one_stage(adjoint, places, known)
    there = adjoint_at(adjoint, places, overrun, known)
    there = there.where(all_of([*readers.tests, *(edge for _, edge in readers.edges)]), soft=True)
    zeroed = {edge for axis, edge in readers.edges if _vanishes(there, axis, places[axis])}
    there = replace(there, implied=there.implied | (zeroed & there.soft))
    return _as_one_sum(there, readers.summed)


def _with_one_stage(
    adjoint: Adjoint, places: Mapping[str, Node], known: Callable[[Node], Node | None]
) -> Adjoint:
    """Multiplies what is the same for all of a reader's taps, so that the window slides over one value."""
    beside = axes_of(places.values()) - places.keys()

    def is_read(node: Node) -> bool:
        parts = pointwise_parts([node])
        return (
            not node.axes.isdisjoint(places) and node.axes.isdisjoint(beside) and not any(map(known, parts))
        )

    steps = tuple(step for step in adjoint.steps if is_read(step[1]))
    if not steps:
        return adjoint
    tests = [test for test in adjoint.tests if test in adjoint.soft and is_read(test)]
    stage = replace(adjoint.only(tests), steps=steps, negative=False).value()
    rest = (("multiply", stage), *(step for step in adjoint.steps if step not in steps))
    return replace(adjoint.only({*adjoint.tests} - {*tests}), steps=rest)


def _vanishes(adjoint: Adjoint, axis: str, index: Node) -> bool:
    """Whether it is 0 outside an axis already, as a convolution is beyond its padding of zeros."""

    def reads_zero(node: Node) -> bool:
        if isinstance(node, At):
            is_moved = (axis, index) in zip(node.along, node.indices, strict=True)
            return is_moved and isinstance(node.outside, Node) and is_zero(node.outside)
        if isinstance(node, Reduce):
            return node.how == "sum" and reads_zero(node.args[0])
        if is_call(node, "multiply"):
            return any(map(reads_zero, node.children)) and all(map(is_tame, node.children))
        is_linear = isinstance(node, Cast) or is_call(node, "add", "subtract", "negative")
        return is_linear and all(map(reads_zero, node.children))

    def is_tame(node: Node) -> bool:
        return not index.axes <= node.axes or reads_zero(node)

    factors = [node for how, node in adjoint.steps if how == "multiply"]
    divisors = [node for how, node in adjoint.steps if how == "divide"]
    return (
        any(map(reads_zero, factors))
        and all(map(is_tame, factors))
        and not any(index.axes <= node.axes for node in divisors)
    )


def _as_one_sum(adjoint: Adjoint, over: Sequence[str]) -> Adjoint:
    """A sum along the taps of a sum along the channels is one product."""
    varying = [step for step in adjoint.steps if not step[1].axes.isdisjoint(over)]
    if len(varying) == 1 and varying[0][0] == "multiply" and isinstance(inner := varying[0][1], Reduce):
        others = [node for node in adjoint.nodes if node is not inner]
        is_apart = all(node.axes.isdisjoint(inner.over) for node in others) and {*over}.isdisjoint(inner.over)
        if inner.how == "sum" and not inner.where and is_apart:
            steps = tuple(("multiply", inner.args[0]) if step in varying else step for step in adjoint.steps)
            return replace(adjoint, steps=steps).summed([*over, *inner.over])
    return adjoint.summed(over)


def through_put(put: Put, adjoint: Adjoint) -> Iterator[Share]:
    nobody, writer = constant(-1), flat_index(put.over)
    winner = Put(INT64, nobody, writer, put.along, put.indices, put.where, put.over, INT64)
    yield put.value, adjoint.where(apply("less", BOOL, winner, ZERO)), put.axes
    wins = apply("equal", BOOL, At(INT64, winner, put.along, put.indices, nobody), writer)
    places = dict(zip(put.along, put.indices, strict=True))
    yield put.new, adjoint_at(adjoint, places, places).where(wins), put.kept.union(put.over)


def named_axis(test: Node, axes: Collection[str]) -> tuple[str, Node] | None:
    """If it says that one of these axes equals an index, the two."""
    for side, index in (test.children, test.children[::-1]) if is_call(test, "equal") else ():
        if isinstance(side, Index) and side.axis in axes and side.axis not in index.axes:
            return side.axis, index
    return None


def summed_by_index(adjoint: Adjoint, over: Sequence[str]) -> Adjoint:
    """Where a test says `index == b`, a sum along `b` has one term. So a scatter's gradient is a gather."""
    for test in adjoint.tests:
        if named := named_axis(test, over):
            axis, index = named
            rest = adjoint_at(adjoint.only({*adjoint.tests} - {test}), {axis: index}, [axis])
            rest = rest.where(is_inside([axis], [index]), soft=test in adjoint.soft)
            return summed_by_index(rest, [other for other in over if other != axis])
    return adjoint.summed(over)
