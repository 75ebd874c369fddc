"""Solves the indices of an `.at`, so that its gradient is read from the adjoint and not scattered.

    y = sum(x.at(h=2 * p + r - 1, outside=0) * w, over=r)
    grad_x = sum(grad_y.at(p=(h - r + 1) // 2, outside=0) * w, over=r, where=(h - r + 1) % 2 == 0)

Which axis to solve for, and whether that can be done, depends on a call's lengths and params. What cannot be
solved stays as a test that an index equals its axis, which the compiler makes a scatter.
"""

import math
from collections.abc import Mapping

from kgen.dtypes import BOOL, INT64
from kgen.gradients.borders import padded_index, unpadded
from kgen.gradients.pointwise import formula
from kgen.gradients.readers import Inverse, Readers, Ruler
from kgen.gradients.tape import Axes, moved
from kgen.ir.algebra import EXACT, ONE, ZERO, Division, Linear, division_of, minus, over, plus, times
from kgen.ir.nodes import Apply, At, Cast, Const, Index, Node, Size, apply, constant, is_call, rewrite, walk
from kgen.ir.products import axes_of
from kgen.ir.ranges import within
from kgen.ir.scalars import Scalars

# An element may ask this many times as many points as read it.
_MOST_WASTE = 8


def inverse_of(at: At, axes: Axes, scalars: Scalars | None) -> Inverse:
    """With no call's `scalars`, it solves nothing."""
    # The readers' axes, under other names where the value has one of them too.
    names: dict[str, str] = {}
    for axis in axes.in_order(axes_of(at.indices) - (at.value.axes - {*at.along})):
        names[axis] = axes.twin(axis, names.values()) if axis in at.along else axis
    twins: dict[str, Node] = {axis: Index(INT64, name) for axis, name in names.items() if name != axis}
    indices = dict(zip(at.along, map(moved(at.indices, twins).__getitem__, at.indices), strict=True))
    if not scalars or not all(scalars.sizes[axis] for axis in at.axes.union(at.along)):
        tests = (
            apply("equal", BOOL, padded_index(axis, index, at.outside), Index(INT64, axis))
            for axis, index in indices.items()
        )
        return Inverse(Readers(tuple(twins.items()), axes.in_order(names.values()), tuple(tests)))
    ruler = Ruler(axes, scalars, names.values())
    alone = {axis: twin for axis, twin in twins.items() if sum(axis in i.axes for i in at.indices) == 1}
    reads = [unpadded(ruler, axis, index, at.outside, alone.get(axis)) for axis, index in indices.items()]
    solver = _Solver(ruler, names, [(read.index, Index(INT64, read.axis)) for read in reads])
    solver.solve()
    remainders = tuple(
        (solver.runs[renamed], formula("u % by == 0", INT64, u=division.dividend, by=division.divisor))
        for written, renamed in zip(at.indices, indices.values(), strict=True)
        if solver.runs.get(renamed) in solver.unknown and (division := division_of(written))
    )
    places = {axis: place for axis, place in solver.places.items() if place is not Index(INT64, axis)}
    edges = [edge for axis, place in places.items() for edge in ruler.edges(axis, place)]
    unsolved = (apply("equal", BOOL, *sides) for sides in solver.equations)
    readers = Readers(
        tuple(item for item in places.items() if item[0] in names),
        axes.in_order(solver.unknown),
        (*solver.tests, *unsolved, *(test for axis, test in edges if axis not in names)),
        tuple(edge for edge in edges if edge[0] in names),
        remainders,
    )
    folds = tuple(read.fold for read in reads if read.fold)
    copied = tuple((axis, own.unshifted) for axis, own in zip(indices, reads, strict=True) if own.unshifted)
    return Inverse(readers, folds, copied if len(copied) == len(folds) else None)


class _Solver:
    """Each equation is an expression of the unknown axes, and what that equals."""

    def __init__(self, ruler: Ruler, names: Mapping[str, str], equations: list[tuple[Node, Node]]) -> None:
        self.ruler, self.equations, self.unknown = ruler, equations, [*names.values()]
        self.targets = axes_of(wanted for _, wanted in equations)
        # Each axis of the readers, and then each that solving adds, as far as it is known.
        self.places: dict[str, Node] = {axis: Index(INT64, name) for axis, name in names.items()}
        self.tests: list[Node] = []
        # For each quotient that was undone, the axis that stands for its remainder.
        self.runs: dict[Node, str] = {}

    def solve(self) -> None:
        while any(self._advances(position) for position in range(len(self.equations))):
            pass

    def _advances(self, position: int) -> bool:
        """Takes one equation a step towards its solution, if it can."""
        algebra, (side, wanted) = self.ruler.algebra, self.equations[position]
        linear = algebra.linear(side)
        rest = self._unknown_part(linear)
        goal = algebra.tidied(algebra.linear(wanted) - linear + rest)
        if not rest.terms:
            return False
        if pivot := self._pivot(rest, goal):
            del self.equations[position]
            self._isolate(pivot, rest, goal)
            return True
        (term, factor), *others = rest.terms.items()
        if others or abs(algebra.value(factor)) != 1 or self._has_data(term):
            return False
        return self._unwraps(position, term, algebra.spelt(goal * factor))

    def _unknown_part(self, linear: Linear) -> Linear:
        return Linear(
            {t: factor for t, factor in linear.terms.items() if not t.axes.isdisjoint(self.unknown)}
        )

    def _has_data(self, term: Node) -> bool:
        parts = walk([term], lambda node: node.axes.isdisjoint(self.unknown))
        return any(
            not isinstance(n, Apply | Cast | Index) and not n.axes.isdisjoint(self.unknown) for n in parts
        )

    def _lone_axes(self, linear: Linear, any_step: bool) -> list[str]:
        """Those that stand in only one of its terms, which is their multiple."""
        return [
            term.axis
            for term, factor in linear.terms.items()
            if isinstance(term, Index) and (any_step or abs(self.ruler.algebra.value(factor)) == 1)
            if sum(term.axis in other.axes for other in linear.terms) == 1
        ]

    def _points(self, axes: frozenset[str]) -> int:
        return math.prod(map(self.ruler.size, axes))

    def _pivot(self, rest: Linear, goal: Linear) -> str | None:
        """The axis to solve for: one that the others never reach a step of, or else the longest."""
        size = self.ruler.size
        lone = self._lone_axes(rest, any_step=self._is_exact(rest, goal))
        # Each element would ask all the other readers whether they read it. Beside a window's taps, as in
        # `corner + r`, that may be far more work than a scatter.
        scattered = axes_of(term for term in rest.terms if not isinstance(term, Index))
        if self._points(scattered.intersection(self.unknown)) > _MOST_WASTE:
            lone = [
                a for a in lone if size(a) * _MOST_WASTE >= self._points(axes_of(goal.terms) & self.targets)
            ]
        return max(lone, key=lambda axis: (self._is_digit(axis, rest, goal), size(axis)), default=None)

    def _is_exact(self, *sides: Linear) -> bool:
        return all(within(self.ruler.algebra.range(side), EXACT) for side in sides)

    def _is_digit(self, axis: str, rest: Linear, goal: Linear) -> bool:
        algebra, others = self.ruler.algebra, dict(rest.terms)
        step = algebra.value(others.pop(Index(INT64, axis)))
        return bool(others) and within(algebra.range(Linear(others)), (0, step - 1)) and self._is_exact(goal)

    def _isolate(self, axis: str, rest: Linear, goal: Linear) -> None:
        algebra, others = self.ruler.algebra, dict(rest.terms)
        step, is_digit = others.pop(Index(INT64, axis)), self._is_digit(axis, rest, goal)
        dividend = goal if is_digit else goal - Linear(others)
        if algebra.value(step) < 0:
            dividend, step = dividend * constant(-1), minus(ZERO, step)
        index = algebra.spelt(dividend)
        remainder = self._simplified(apply("remainder", INT64, index, step))
        if is_digit:
            self.equations.append((algebra.spelt(Linear(others)), remainder))
        elif algebra.value(step) > 1:
            self.tests.append(apply("equal", BOOL, remainder, ZERO))
        self._put(axis, over(index, step) if algebra.value(step) > 1 else index)

    def _unwraps(self, position: int, term: Node, wanted: Node) -> bool:
        """Solves `term == wanted` for what is inside a `//`, a `%` or a `^`."""
        algebra, division = self.ruler.algebra, division_of(term)
        if is_call(term, "bitwise_xor") and isinstance(term.children[1], Const):
            self.equations[position] = term.children[0], apply("bitwise_xor", INT64, wanted, term.children[1])
            return True
        if not (division and algebra.is_tractable(division)):
            return False
        if not self._is_exact(algebra.linear(wanted) * division.divisor):
            return False
        if division.is_remainder:
            return self._unwinds(position, division, wanted)
        self.runs[term] = run = self._run(next(a for a in self.unknown if a in term.axes), division.divisor)
        self.equations[position] = minus(division.dividend, self.places[run]), times(wanted, division.divisor)
        return True

    def _unwinds(self, position: int, remainder: Division, wanted: Node) -> bool:
        algebra, by, size = self.ruler.algebra, remainder.divisor, self.ruler.size
        dividend = algebra.linear(remainder.dividend)
        if not (
            axis := max(self._lone_axes(self._unknown_part(dividend), any_step=False), key=size, default="")
        ):
            return False
        others = dict(dividend.terms)
        sign = others.pop(Index(INT64, axis))
        gap = (algebra.linear(wanted) - Linear(others, dividend.offset)) * sign
        index = apply("remainder", INT64, algebra.spelt(gap), by)
        if not within(self.ruler.reach(wanted), (0, algebra.value(by) - 1)):
            self.tests += [apply("greater_equal", BOOL, wanted, ZERO), apply("less", BOOL, wanted, by)]
        if size(axis) > algebra.value(by):
            turn = self._run(axis, over(plus(Size(INT64, axis), minus(by, ONE)), by))
            index = plus(times(self.places[turn], by), index)
        del self.equations[position]
        self._put(axis, index)
        return True

    def _run(self, axis: str, length: Node) -> str:
        """A new unknown, which tells apart the readers that a division brings together."""
        self.unknown.append(run := self.ruler.new_axis(axis, "run", length))
        self.places[run] = Index(INT64, run)
        return run

    def _simplified(self, node: Node) -> Node:
        involved = self.targets | axes_of(self.places.values())
        return rewrite([node], self.ruler.algebra.simplified, lambda own: own.axes.isdisjoint(involved))[node]

    def _put(self, axis: str, index: Node) -> None:
        self.unknown.remove(axis)

        def new(node: Node) -> Node:
            return self._simplified(moved([node], {axis: index}, [axis])[node])

        self.places = {own: new(place) for own, place in self.places.items()}
        self.equations = [(new(side), new(wanted)) for side, wanted in self.equations]
        self.tests = [new(test) for test in self.tests]
