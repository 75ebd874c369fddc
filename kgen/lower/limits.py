"""What some tests leave of a run of loops, in the form in which a tile is found empty, full or partial.

start <= k and k <= m and length > 0 and keep[k]        along k
from `start` to before `m + 1`, if the gate `length > 0` holds, and the unsolved `keep[k]`
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import INT64
from kgen.ir.bounds import Bounds
from kgen.ir.nodes import Node, apply, rewrite
from kgen.lower.bounds import extent_of, solve_for
from kgen.lower.loops import axes_of
from kgen.lower.nest import Nest, Position, Read, dense_strides, position
from kgen.lower.ranges import Ranges


@dataclass(frozen=True)
class Limits:
    """The points of the loops are numbered in C order. Those outside `start` and `stop` fail a test."""

    start: Node | None = None
    stop: Node | None = None
    # The tests that are the same at every point.
    gates: tuple[Node, ...] = ()
    # Those that may fail between the bounds too.
    unsolved: tuple[Node, ...] = ()

    @property
    def bounds(self) -> list[Node]:
        return [bound for bound in (self.start, self.stop) if bound]

    @property
    def nodes(self) -> list[Node]:
        """What finding the limits takes."""
        return [*self.bounds, *self.gates]

    def __bool__(self) -> bool:
        return bool(self.nodes)


def limits_of(tests: Iterable[Node], loops: Sequence[str], nest: Nest, ranges: Ranges) -> Limits:
    """Only bounds on the first loop leave one run of points."""
    tests, (loop, *inner) = list(tests), loops
    solved = {test: solve_for(test, loop, ranges, inner) for test in tests if not test.axes.isdisjoint(loops)}
    bounds = Bounds(
        tuple(low for own in solved.values() for low in own.lower),
        tuple(end for own in solved.values() for end in own.upper),
    )
    start, stop = (
        apply("multiply", INT64, bound, position(nest.points(inner))) if inner else bound
        for bound in bounds.clamped(extent_of(loop, ranges), ranges)
    )
    return Limits(
        start=start if bounds.lower else None,
        stop=stop if bounds.upper else None,
        gates=tuple(test for test in tests if test not in solved),
        unsolved=tuple(test for test, own in solved.items() if own.rest),
    )


def flat_limits_of(tests: Iterable[Node], loops: Sequence[str], nest: Nest, ranges: Ranges) -> Limits:
    """The same, but it also solves a test of the points' own numbers, such as `16 * page + slot < length`."""
    tests, flat = list(tests), " ".join(axis for loop in loops for axis in axes_of(loop)) + "#0"
    steps = dict(zip(loops, dense_strides(nest.extents[loop] for loop in loops), strict=True))

    def flattened(_: Node, node: Node) -> Node:
        if not isinstance(node, Position):
            return node
        step = node.stride(loops[-1])
        if any(node.stride(loop) != step * steps[loop] for loop in loops):
            return node
        return position(node.offset, [*(term for term in node.strides if term[0] not in steps), (flat, step)])

    new = rewrite(tests, flattened, lambda node: isinstance(node, Read)) if loops[1:] else {}
    own = {new[test]: test for test in tests if new and new[test].axes.isdisjoint(loops)}
    if not any(flat in test.axes for test in own):
        return limits_of(tests, loops, nest, ranges)
    nest = replace(nest, extents={**nest.extents, flat: nest.points(loops)})
    found = limits_of(own, [flat], nest, Ranges(nest.extents, ranges.scalars))
    others = [test for test in tests if new[test] not in own]
    return replace(found, unsolved=(*(own[test] for test in found.unsolved), *others))
