"""Which points of an `.at` read an element, and the lengths of one call by which that is worked out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kgen.dtypes import BOOL, INT64
from kgen.gradients.tape import Axes
from kgen.ir.algebra import EXACT, ZERO, Algebra
from kgen.ir.nodes import Node, Size, apply
from kgen.ir.ranges import Range, within
from kgen.ir.scalars import Scalars


@dataclass(frozen=True)
class Readers:
    """An index for each axis of the readers, at each point of `summed` that passes the tests."""

    places: tuple[tuple[str, Node], ...] = ()
    summed: tuple[str, ...] = ()
    tests: tuple[Node, ...] = ()
    # For each place that may lie outside its axis, the test that it does not.
    edges: tuple[tuple[str, Node], ...] = ()
    # A summed axis that stands for the remainder of a `//`, and the test that this remainder is 0.
    remainders: tuple[tuple[str, Node], ...] = ()


@dataclass(frozen=True)
class Inverse:
    readers: Readers
    # For each axis with a border, the kinds of place that then hold one element.
    folds: tuple[tuple[Readers, ...], ...] = ()
    # The indices that all of a point's readers have read along those axes, unless they differ.
    read: tuple[tuple[str, Node], ...] | None = ()


class Ruler:
    """Measures indices in one call, also along the axes that it adds."""

    def __init__(self, axes: Axes, scalars: Scalars, taken: Iterable[str]) -> None:
        self._axes, self._scalars, self._taken = axes, scalars, set(taken)
        self.algebra = Algebra(scalars.with_axes(axes.added))

    def new_axis(self, axis: str, role: str, length: Node) -> str:
        self._taken.add(name := self._axes.new(axis, role, length, self._taken))
        self.algebra = Algebra(self._scalars.with_axes(self._axes.added))
        return name

    def size(self, axis: str) -> int:
        return self.algebra.value(Size(INT64, axis))

    def reach(self, index: Node) -> Range:
        return self.algebra.range(self.algebra.linear(index))

    def edges(self, axis: str, index: Node) -> Iterator[tuple[str, Node]]:
        """The tests that an index is inside an axis, but for those that cannot fail."""
        low, high = self.reach(index)
        may_wrap = not within((low, high), EXACT)
        if low < 0 or may_wrap:
            yield axis, apply("greater_equal", BOOL, index, ZERO)
        if high >= self.size(axis) or may_wrap:
            yield axis, apply("less", BOOL, index, Size(INT64, axis))
