"""Solves the indices of an `.at`, so that its gradient is read from the adjoint and not scattered.

    y = sum(x.at(h=2 * p + r - 1, outside=0) * w, over=r)
    grad_x = sum(grad_y.at(p=(h - r + 1) // 2, outside=0) * w, over=r, where=(h - r + 1) % 2 == 0)

Which axis to solve for, and whether that can be done, depends on a call's lengths and params. What cannot be
solved stays as a test that an index equals its axis, which the compiler makes a scatter.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kgen.dtypes import BOOL, INT64
from kgen.gradients.pointwise import formula
from kgen.gradients.tape import Axes, moved
from kgen.ir.algebra import ONE, ZERO, Algebra, Linear, division_of, minus, over, plus, times
from kgen.ir.nodes import Apply, At, Const, Index, Node, Size, apply, constant, is_call, rewrite
from kgen.ir.products import axes_of
from kgen.ir.ranges import within
from kgen.ir.scalars import Scalars

_EXACT = (-(2**60), 2**60)
_MOST_WASTE, _SHORT_SHIFT = 8, 2
# How far inside a border each mode reads, for an index that is so far outside.
_TARGETS: dict[object, Callable[[int], int]] = {
    "edge": lambda far: 0,
    "reflect": lambda far: far,
    "symmetric": lambda far: far - 1,
}
# The element that each padding mode reads for the index `u`, along an axis of length `n`.
_PADDED = {
    "edge": "minimum(maximum(u, 0), n - 1)",
    "wrap": "u % n",
    "reflect": "minimum(u % (2 * n - 2), 2 * n - 2 - u % (2 * n - 2))",
    "symmetric": "minimum(u % (2 * n), 2 * n - 1 - u % (2 * n))",
}


@dataclass(frozen=True)
class Readers:
    """The points that read one element: an index for each of their axes, for each point of `summed`."""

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
    # For each padded axis, the kinds of place in the padded value that hold one element.
    folds: tuple[tuple[Readers, ...], ...] = ()


def padded_index(at: At, axis: str) -> Node:
    index = at.indices[at.along.index(axis)]
    return (
        formula(_PADDED[at.outside], INT64, u=index, n=Size(INT64, axis))
        if isinstance(at.outside, str)
        else index
    )


def inverse_of(at: At, axes: Axes, scalars: Scalars | None) -> Inverse:
    """With no call's `scalars`, it solves nothing."""
    is_empty = not scalars or not all(scalars.sizes[axis] for axis in at.axes.union(at.along))
    solver = _Solver(at, axes, None if is_empty else scalars)
    if not is_empty:
        solver.solve()
    return solver.inverse()


@dataclass
class _Solver:
    at: At
    axes: Axes
    scalars: Scalars | None
    # Each axis of the readers, and then each that solving adds, as far as it is known.
    places: dict[str, Node] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    # An expression of the unknown axes, and what it equals.
    equations: list[tuple[Node, Node]] = field(default_factory=list)
    tests: list[Node] = field(default_factory=list)
    folds: list[tuple[Readers, ...]] = field(default_factory=list)
    remainders: dict[str, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        at = self.at
        self.sources = self.axes.in_order(axes_of(at.indices) - (at.value.axes - {*at.along}))
        for axis in self.sources:
            self.unknown.append(self.axes.twin(axis, self.unknown) if axis in at.along else axis)
            self.places[axis] = Index(INT64, self.unknown[-1])
        self.twins = {axis: place for axis, place in self.places.items() if axis in at.along}
        self.targets: list[Node] = [Index(INT64, axis) for axis in at.along]
        self.equations = [(self._renamed(padded_index(at, own)), Index(INT64, own)) for own in at.along]

    def _renamed(self, index: Node) -> Node:
        return moved([index], self.twins)[index]

    def _new(self, axis: str, role: str, length: Node) -> str:
        taken = {*self.places, *self.unknown, *axes_of(self.targets)}
        name = self.axes.new(axis, role, length, taken)
        self._measure()
        return name

    def _measure(self) -> None:
        assert self.scalars
        self.algebra = Algebra(self.scalars.with_axes(self.axes.added))

    def _size(self, axis: str) -> int:
        return self.algebra.value(Size(INT64, axis))

    def _simplified(self, node: Node) -> Node:
        return rewrite([node], self.algebra.simplified, lambda own: own.axes.isdisjoint(self.involved))[node]

    @property
    def involved(self) -> frozenset[str]:
        return axes_of([*self.places.values(), *self.targets])

    def solve(self) -> None:
        self._measure()
        for position in range(len(self.at.along)):
            self._pad(position)
        while any(self._advances(position) for position in range(len(self.equations))):
            pass

    def _pad(self, position: int) -> None:
        """Takes a mirrored or repeated border as two steps: a padded copy, and then a plain read of that."""
        at, algebra = self.at, self.algebra
        axis, index, mode = at.along[position], self._renamed(at.indices[position]), at.outside
        size = self._size(axis)
        if clamped := self._clamped(index, size):
            index, mode = clamped, "edge"
        linear = algebra.linear(index)
        low, high = algebra.range(linear)
        if within((low, high), (0, size - 1)):
            self.equations[position] = index, self.targets[position]
            return
        is_near = within((low, high), (1 - size, 2 * size - 2))
        if mode not in _TARGETS or not is_near or not all(isinstance(t, Index) for t in linear.terms):
            return
        offset, own = algebra.value(linear.offset), self.twins.get(axis)
        is_alone = sum(axis in other.axes for other in at.indices) == 1
        if own and linear.terms == {own: ONE} and is_alone and abs(offset) <= _SHORT_SHIFT:
            self.equations[position] = own, self.targets[position]
            self.folds.append(tuple(self._shifts(axis, _TARGETS[mode], int(offset))))
            return
        first, last = self._ends(linear)
        before = minus(ZERO, first) if low < 0 else ZERO
        after = minus(plus(last, ONE), Size(INT64, axis)) if high >= size else ZERO
        padded = self._new(axis, "padded", plus(plus(before, Size(INT64, axis)), after))
        self.targets[position] = Index(INT64, padded)
        self.equations[position] = plus(index, before), self.targets[position]
        self.folds.append(tuple(self._copies(axis, padded, str(mode), before, after)))

    def _shifts(self, axis: str, target_of: Callable[[int], int], offset: int) -> Iterator[Readers]:
        """A short shift needs no padded copy. Each reader past the border is one more shift, at one place."""
        here, inward = Index(INT64, axis), -1 if offset > 0 else 1

        def readers(by: int, *tests: Node) -> Readers:
            index = self.algebra.spelt(Linear({here: ONE}, constant(by)))
            edges = tuple((axis, edge) for edge in self._inside(axis, index))
            return Readers(((axis, index),) * (by != 0), (), tests, edges)

        yield readers(-offset)
        for reader in range(abs(offset)):
            target = target_of(abs(offset) - reader)
            place = minus(Size(INT64, axis), constant(target + 1)) if offset > 0 else constant(target)
            yield readers(inward * (reader - target), apply("equal", BOOL, here, place))

    def _clamped(self, index: Node, size: int) -> Node | None:
        """What `clip(u, 0, size - 1)` clips, if this is that or does as much."""
        ends, inner = {"maximum": 0, "minimum": size - 1}, index
        while isinstance(inner, Apply) and inner.function.name in ends and inner.args[1].uniform:
            if self.algebra.value(inner.args[1]) != ends.pop(inner.function.name):
                return None
            inner = inner.args[0]
        is_inside = within(self.algebra.range(self.algebra.linear(index)), (0, size - 1))
        return inner if inner is not index and is_inside else None

    def _ends(self, linear: Linear) -> tuple[Node, Node]:
        """The least and the most of a sum of multiples of axes."""
        ends = [linear.offset, linear.offset]
        for term, factor in linear.terms.items():
            side, (axis,) = int(self.algebra.value(factor) > 0), term.axes
            ends[side] = plus(ends[side], times(minus(Size(INT64, axis), ONE), factor))
        return ends[0], ends[1]

    def _copies(self, axis: str, padded: str, mode: str, before: Node, after: Node) -> Iterator[Readers]:
        names = {"h": Index(INT64, axis), "n": Size(INT64, axis), "before": before, "after": after}

        def readers(place: str, test: str | None = None, run: str | None = None) -> Readers:
            given = names | ({"t": Index(INT64, run)} if run else {})
            index = formula(place if before is not ZERO else place.removeprefix("before + "), INT64, **given)
            tests = (formula(test, INT64, **given),) if test else ()
            edges = tuple((padded, edge) for edge in self._inside(padded, index))
            return Readers(((padded, index),), (run,) if run else (), tests, edges)

        yield readers("before + h")
        if before is not ZERO:
            if mode == "edge":
                yield readers("t", "h == 0", self._new(axis, "before", before))
            else:
                yield readers("before - h", "h > 0") if mode == "reflect" else readers("before - 1 - h")
        if after is not ZERO:
            if mode == "edge":
                yield readers("before + n + t", "h == n - 1", self._new(axis, "after", after))
            elif mode == "reflect":
                yield readers("before + 2 * n - 2 - h", "h < n - 1")
            else:
                yield readers("before + 2 * n - 1 - h")

    def _inside(self, axis: str, index: Node) -> Iterator[Node]:
        linear = self.algebra.linear(index)
        low, high = self.algebra.range(linear)
        is_exact = within((low, high), _EXACT)
        if low < 0 or not is_exact:
            yield apply("greater_equal", BOOL, index, ZERO)
        if high >= self._size(axis) or not is_exact:
            yield apply("less", BOOL, index, Size(INT64, axis))

    def _advances(self, position: int) -> bool:
        """Takes one equation a step towards its solution, if it can."""
        algebra, (side, wanted) = self.algebra, self.equations[position]
        linear = algebra.linear(side)
        known = Linear(
            {t: f for t, f in linear.terms.items() if t.axes.isdisjoint(self.unknown)}, linear.offset
        )
        rest = algebra.tidied(linear - known)
        goal = algebra.linear(wanted) - known
        if not rest.terms:
            return False
        if pivot := self._pivot(rest, goal):
            del self.equations[position]
            self._isolate(pivot, rest, goal)
            return True
        (term, factor), *others = rest.terms.items()
        if others or abs(algebra.value(factor)) != 1:
            return False
        return self._unwraps(position, term, algebra.spelt(goal * factor))

    def _pivot(self, rest: Linear, goal: Linear) -> str | None:
        """The axis to solve for: the one that the others never reach a step of, or else the longest."""
        algebra = self.algebra
        is_exact = within(algebra.range(rest), _EXACT) and within(algebra.range(goal), _EXACT)
        alone = [
            term.axis
            for term, factor in rest.terms.items()
            if isinstance(term, Index) and (is_exact or abs(algebra.value(factor)) == 1)
            if all(other is term or term.axis not in other.axes for other in rest.terms)
        ]
        # Each element would ask all the other readers whether they read it. Beside a window's taps, as in
        # `corner + r`, that may be far more work than a scatter.
        if not all(isinstance(term, Index) or self._is_short(term) for term in rest.terms):
            alone = [axis for axis in alone if self._size(axis) * _MOST_WASTE >= self._span(goal)]
        return max(
            alone, key=lambda axis: (is_exact and self._is_digit(axis, rest), self._size(axis)), default=None
        )

    def _span(self, goal: Linear) -> int:
        return math.prod(self._size(axis) for axis in axes_of(goal.terms) & axes_of(self.targets))

    def _is_short(self, term: Node) -> bool:
        return math.prod(map(self._size, term.axes.intersection(self.unknown))) <= _MOST_WASTE

    def _is_digit(self, axis: str, rest: Linear) -> bool:
        others = dict(rest.terms)
        step = self.algebra.value(others.pop(Index(INT64, axis)))
        return bool(others) and within(self.algebra.range(Linear(others)), (0, step - 1))

    def _isolate(self, axis: str, rest: Linear, goal: Linear) -> None:
        algebra, others = self.algebra, dict(rest.terms)
        step = others.pop(Index(INT64, axis))
        is_digit = within(algebra.range(goal), _EXACT) and self._is_digit(axis, rest)
        dividend = goal if is_digit else goal - Linear(others)
        if algebra.value(step) < 0:
            dividend, step = dividend * constant(-1), minus(ZERO, step)
        index = algebra.spelt(dividend)
        if algebra.value(step) > 1:
            remainder = self._simplified(apply("remainder", INT64, index, step))
            if is_digit:
                self.equations.append((algebra.spelt(Linear(others)), remainder))
            else:
                self.tests.append(apply("equal", BOOL, remainder, ZERO))
            index = over(index, step)
        self._put(axis, index)

    def _unwraps(self, position: int, term: Node, wanted: Node) -> bool:
        """Solves `term == wanted` for what is inside a `//`, a `%` or a `^`."""
        algebra, axis = self.algebra, self.axes.in_order(term.axes & {*self.unknown})[0]
        if is_call(term, "bitwise_xor") and isinstance(term.children[1], Const):
            self.equations[position] = term.children[0], apply("bitwise_xor", INT64, wanted, term.children[1])
            return True
        division = division_of(term)
        if not (
            division
            and algebra.is_tractable(division)
            and within(algebra.range(algebra.linear(wanted)), _EXACT)
        ):
            return False
        by, dividend = division.divisor, algebra.linear(division.dividend)
        if not division.is_remainder:
            run = self._run(axis, by)
            self.equations[position] = minus(division.dividend, run), times(wanted, by)
            for own in (index for index in self.at.indices if self._renamed(index) is term):
                if written := division_of(own):
                    self.remainders[self.unknown[-1]] = formula(
                        "u % by == 0", INT64, u=written.dividend, by=by
                    )
            return True
        unknown = Linear({t: f for t, f in dividend.terms.items() if not t.axes.isdisjoint(self.unknown)})
        units = Linear({t: f for t, f in unknown.terms.items() if abs(algebra.value(f)) == 1})
        pivots = [
            t.axis
            for t in units.terms
            if isinstance(t, Index) and sum(t.axis in u.axes for u in unknown.terms) == 1
        ]
        if not pivots:
            return False
        axis, others = max(pivots, key=self._size), dict(dividend.terms)
        sign = others.pop(Index(INT64, axis))
        gap = (algebra.linear(wanted) - Linear(others, dividend.offset)) * sign
        index = apply("remainder", INT64, algebra.spelt(gap), by)
        if not within(algebra.range(algebra.linear(wanted)), (0, algebra.value(by) - 1)):
            self.tests += [apply("greater_equal", BOOL, wanted, ZERO), apply("less", BOOL, wanted, by)]
        if self._size(axis) > algebra.value(by):
            turns = over(plus(Size(INT64, axis), minus(by, ONE)), by)
            index = plus(times(self._run(axis, turns), by), index)
        del self.equations[position]
        self._put(axis, index)
        return True

    def _run(self, axis: str, length: Node) -> Node:
        """A new unknown, which tells apart the readers that a division brings together."""
        run = self._new(axis, "run", length)
        self.unknown.append(run)
        self.places[run] = Index(INT64, run)
        return self.places[run]

    def _put(self, axis: str, index: Node) -> None:
        self.unknown.remove(axis)

        def new(node: Node) -> Node:
            return self._simplified(moved([node], {axis: index}, [axis])[node])

        self.places = {own: new(place) for own, place in self.places.items()}
        self.equations = [(new(side), new(wanted)) for side, wanted in self.equations]
        self.tests = [new(test) for test in self.tests]

    def inverse(self) -> Inverse:
        solved = {a: place for a, place in self.places.items() if place is not Index(INT64, a)}
        edges = [(a, edge) for a, place in solved.items() if self.scalars for edge in self._inside(a, place)]
        tests = [*self.tests, *(apply("equal", BOOL, *sides) for sides in self.equations)]
        readers = Readers(
            tuple((axis, place) for axis, place in solved.items() if axis in self.sources),
            self.axes.in_order(self.unknown),
            (*tests, *(edge for axis, edge in edges if axis not in self.sources)),
            tuple(item for item in edges if item[0] in self.sources),
            tuple(item for item in self.remainders.items() if item[0] in self.unknown),
        )
        return Inverse(readers, tuple(self.folds))
