"""What some tests leave of a run of loops, in the form in which a tile is found empty, full or partial.

start <= k and k <= m and length > 0 and keep[k]        along k
from `start` to before `m + 1`, if the gate `length > 0` holds, and the unsolved `keep[k]`
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kgen.dtypes import INT64
from kgen.ir.bounds import Bounds
from kgen.ir.nodes import Node, apply
from kgen.lower.bounds import extent_of, solve_for
from kgen.lower.nest import Nest, position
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
