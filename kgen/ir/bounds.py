"""Solves a mask for an index: the bounds outside which it is false, and what is left to test inside them.

    abs(i - j) < 4 and start + 2 * j < end and x > 0        for j
    j >= i - 3, j < i + 4, j < (end - start + 1) // 2       and then x > 0

The language's integers wrap, so each step is taken only where ranges show that nothing does. Data that
could make a sum wrap is clamped, and where the clamp bites there is no bound.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from kgen.dtypes import BOOL, INT32, INT64, UINT64
from kgen.ir.nodes import (
    FALSE,
    TRUE,
    Apply,
    Cast,
    Const,
    Node,
    Size,
    apply,
    cast,
    conjuncts,
    constant,
    is_call,
)
from kgen.ir.ranges import Range, within

RangeOf = Callable[[Node], Range]
# A sum of values, each with its factor. A number is a multiple of ONE.
Terms = Mapping[Node, int]
ONE = constant(1)
# Bounds that leave less than one point in this many decide how a kernel is laid out.
SPARSE = 4

_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}
_OPPOSITE = {"less": "greater_equal", "less_equal": "greater", "equal": "not_equal"}
_OPPOSITE |= {opposite: name for name, opposite in _OPPOSITE.items()}
# Each comparison as some `sign * (a - b) + shift >= 0`.
_INEQUALITIES = {
    "less": [(-1, -1)],
    "less_equal": [(-1, 0)],
    "greater": [(1, -1)],
    "greater_equal": [(1, 0)],
    "equal": [(1, 0), (-1, 0)],
}
# The largest operand of a sum, the largest side of a comparison, and the largest sum of those.
_OPERAND, _SIDE, _SUM = 2**48, 2**58, 2**62


@dataclass(frozen=True)
class Bounds:
    """A mask is `index >= low` for each of `lower`, `index < end` for each of `upper`, and all of `rest`."""

    lower: tuple[Node, ...] = ()
    upper: tuple[Node, ...] = ()
    rest: tuple[Node, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.lower or self.upper)

    @property
    def axes(self) -> frozenset[str]:
        """What the bounds vary along."""
        return frozenset().union(*(bound.axes for bound in (*self.lower, *self.upper)))

    def clamped(self, size: Node, ranges: RangeOf) -> tuple[Node, Node]:
        """The first index and the end, each from 0 to `size`. The end may come before the first."""

        def inside(bound: Node) -> Node:
            low, high = ranges(bound)
            bound = apply("maximum", INT64, bound, constant(0)) if low < 0 else bound
            return apply("minimum", INT64, bound, size) if high > ranges(size)[0] else bound

        start = inside(_chained("maximum", self.lower)) if self.lower else constant(0)
        return start, inside(_chained("minimum", self.upper)) if self.upper else size


def solve(
    mask: Node,
    index: Node,
    ranges: RangeOf,
    beside: Iterable[str] = (),
    terms_of: Callable[[Node], Terms | None] = lambda _: None,
) -> Bounds:
    """The bounds vary along neither the index nor `beside`. `terms_of` takes apart a leaf that is a sum."""
    solver = _Solver(index, ranges, frozenset(beside), terms_of)
    return _joined(solver.condition(test, holds=True) for test in conjuncts(mask))


def all_of(tests: Iterable[Node]) -> Node:
    start: Node = TRUE
    return reduce(lambda a, b: apply("logical_and", BOOL, a, b), dict.fromkeys(tests), start)


def is_inside(along: Sequence[str], indices: Sequence[Node]) -> Node:
    return all_of(
        apply(name, BOOL, index, end)
        for axis, index in zip(along, indices, strict=True)
        for name, end in (("greater_equal", constant(0)), ("less", Size(INT64, axis)))
    )


class _Unsolved(Exception):
    pass


@dataclass(frozen=True)
class _Solver:
    index: Node
    ranges: RangeOf
    beside: frozenset[str]
    terms_of: Callable[[Node], Terms | None]

    def moves(self, node: Node) -> bool:
        return bool(node.axes & self.index.axes)

    def condition(self, test: Node, holds: bool) -> Bounds:
        """The bounds within which `test` is `holds`."""
        itself = (test if holds else apply("logical_not", BOOL, test),)
        if (known := self._truth(test)) is not None:
            return Bounds(rest=() if known == holds else (FALSE,))
        if not (isinstance(test, Apply) and self.moves(test)):
            return Bounds(rest=itself)
        name, args = test.function.name, test.args
        if name == "logical_not":
            return self.condition(args[0], not holds)
        if name in ("logical_and", "logical_or"):
            sides = [self.condition(arg, holds) for arg in args]
            found = _joined(sides) if (name == "logical_and") == holds else self._either(sides, itself)
        elif name == "where":
            branches = zip((True, False), args[1:], strict=True)
            sides = [_joined([self.condition(args[0], c), self.condition(x, holds)]) for c, x in branches]
            found = self._either(sides, itself)
        else:
            try:
                found = self._comparison(test, holds, itself) if name in _MIRRORED else Bounds(rest=itself)
            except _Unsolved:
                found = Bounds(rest=itself)
        return found or Bounds(rest=itself)

    def _truth(self, test: Node) -> bool | None:
        """Its value, if that is the same throughout the call."""
        if is_call(test, "less") and test.children[0].dtype.is_int and not test.uniform:
            a, b = map(self.ranges, test.children)
            return False if a[0] >= b[1] else None
        low, high = self.ranges(test)
        return bool(low) if low == high else None

    def _either(self, sides: list[Bounds], itself: tuple[Node, ...]) -> Bounds:
        sides = [side for side in sides if FALSE not in side.rest]
        if len(sides) < 2:
            return sides[0] if sides else Bounds(rest=itself)
        ends = []
        for side in sides:
            # Where its other tests fail, a side selects nothing.
            on = all_of(filter(self._is_fixed, side.rest))
            lower = _chained("maximum", side.lower) if side.lower else constant(0)
            upper = _chained("minimum", side.upper) if side.upper else self._beyond
            ends.append(
                (
                    apply("where", INT64, on, lower, self._beyond),
                    apply("where", INT64, on, upper, constant(0)),
                )
            )
        lowers, uppers = zip(*ends, strict=True)
        has_lower = constant(0) not in lowers and any(side.lower for side in sides)
        has_upper = self._beyond not in uppers and any(side.upper for side in sides)
        # Runs that all reach one end of the axis make one run together.
        has_one_end = not all(any(getattr(side, end) for side in sides) for end in ("lower", "upper"))
        is_exact = has_one_end and all(map(self._is_fixed, (test for side in sides for test in side.rest)))
        return Bounds(
            (_chained("minimum", lowers),) * has_lower,
            (_chained("maximum", uppers),) * has_upper,
            () if is_exact else itself,
        )

    def _is_fixed(self, test: Node) -> bool:
        return not self.moves(test) and test.axes.isdisjoint(self.beside)

    @property
    def _beyond(self) -> Node:
        """Past every index."""
        return constant(INT32.limits[1] if self.ranges(self.index)[1] < INT32.limits[1] else _SIDE)

    def _comparison(self, test: Apply, holds: bool, itself: tuple[Node, ...]) -> Bounds:
        name, (a, b) = test.function.name, test.args
        name = name if holds else _OPPOSITE[name]
        if not self.moves(a):
            name, a, b = _MIRRORED[name], b, a
        if name == "not_equal" or a.dtype is BOOL or test.axes & self.beside:
            raise _Unsolved
        if a is self.index and not self.moves(b) and name in ("less", "greater_equal"):
            return Bounds(upper=(b,)) if name == "less" else Bounds(lower=(b,))
        # A float bound may be NaN, which selects nothing, or if the test is negated everything.
        is_exact = not a.dtype.is_float
        if not is_exact:
            if not (holds and isinstance(a, Cast) and a.value.dtype is INT64) or self.moves(b):
                raise _Unsolved
            _require(within(self.ranges(a.value), a.to.exact_integers))
            rounded = apply("ceil" if name in ("less", "greater_equal") else "floor", b.dtype, b)
            a, b = a.value, cast(rounded, INT64)
        assumed: list[Node] = []
        left = self._exactly(a, assumed)
        reach = 2**30 if within(self._range(left), (1 - 2**30, 2**30 - 1)) else 2 * _SIDE
        # Once clamped, it compares as before with anything nearer to 0.
        right = self._exactly(b, assumed) if self.moves(b) or not self._is_huge(b) else {_clamp(b, reach): 1}
        found = _joined(
            self._at_least_zero(_sum((left, sign), (right, -sign), ({ONE: shift}, 1)), assumed)
            for sign, shift in _INEQUALITIES[name]
        )
        safe = all_of(assumed)
        return Bounds(
            tuple(apply("where", INT64, safe, bound, constant(0)) for bound in found.lower),
            tuple(apply("where", INT64, safe, bound, self._beyond) for bound in found.upper),
            () if is_exact and not assumed and not found.rest else itself,
        )

    def _at_least_zero(self, terms: Terms, assumed: list[Node]) -> Bounds:
        """`rest` only says whether the bounds are the whole story."""
        moving = [node for node in terms if self.moves(node)]
        _require(within(self._range(terms, signed=False), (-_SUM, _SUM)))
        if len(moving) != 1:
            return Bounds(rest=(FALSE,))
        (core,), factor = moving, terms[moving[0]]
        others = {node: weight for node, weight in terms.items() if node is not core}
        # The core is at least the edge if its factor is positive, and otherwise below it.
        rounding = factor - 1 if factor > 0 else -factor
        edge = _sum((others, -1 if factor > 0 else 1), ({ONE: rounding}, 1))
        if abs(factor) > 1:
            edge = {apply("floor_divide", INT64, _spelt(edge), constant(abs(factor))): 1}
        if core is self.index:
            return Bounds(lower=(_spelt(edge),)) if factor > 0 else Bounds(upper=(_spelt(edge),))

        def compared(operand: Node, sign: int = 1, scale: int = 1) -> Bounds:
            gap = _sum((self._exactly(operand, assumed), sign), (edge, -scale))
            return self._at_least_zero(gap if factor > 0 else _sum((gap, -1), ({ONE: -1}, 1)), assumed)

        if is_call(core, "abs") and factor < 0:
            return _joined(compared(core.children[0], sign) for sign in (1, -1))
        if is_call(core, "minimum" if factor > 0 else "maximum"):
            return _joined(map(compared, core.children))
        if is_call(core, "floor_divide", "right_shift") and (by := self._number(core.children[1])):
            _require(by > 0 and (by < 60 or is_call(core, "floor_divide")))
            return compared(core.children[0], scale=by if is_call(core, "floor_divide") else 2**by)
        return Bounds(rest=(FALSE,))

    def _exactly(self, node: Node, assumed: list[Node]) -> Terms:
        """Wrapping sums and products have the low bits of the true ones, so only the whole must fit."""
        terms = self._terms(node, assumed)
        _require(within(self._range(terms), (max(node.dtype.limits[0], -_SIDE), _SIDE)))
        return terms

    def _terms(self, node: Node, assumed: list[Node]) -> Terms:
        if isinstance(node, Const):
            return {ONE: int(node.value)}
        if node is self.index:
            return {node: 1}
        if (parts := self.terms_of(node)) is not None:
            return parts
        if not self.moves(node):
            if not self._is_huge(node):
                return {cast(node, INT64): 1}
            assumed.append(apply("equal", BOOL, cast(_clamp(node, _OPERAND), node.dtype), node))
            return {_clamp(node, _OPERAND): 1}
        args = node.children
        if isinstance(node, Cast) and node.value.dtype.is_int:
            terms = self._terms(node.value, assumed)
            _require(node.to.size == 8 or within(self._range(terms), node.to.limits))
            return terms
        signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
        if isinstance(node, Apply) and node.function.name in signs:
            operands = (self._terms(arg, assumed) for arg in args)
            return _sum(*zip(operands, signs[node.function.name], strict=True))
        if is_call(node, "multiply"):
            for value, other in (args, args[::-1]):
                if (factor := self._number(other)) is not None:
                    return _sum((self._terms(value, assumed), factor))
        if is_call(node, "left_shift") and (by := self._number(args[1])) is not None and 0 <= by < 60:
            return _sum((self._terms(args[0], assumed), 2**by))
        _require(node.dtype is INT64)
        if self._is_huge(node) and is_call(node, "abs", "minimum", "maximum", "floor_divide", "right_shift"):
            node = node.with_children(lambda arg: _spelt(self._exactly(arg, assumed)))
        return {node: 1}

    def _is_huge(self, node: Node) -> bool:
        return not within(self.ranges(node), (-_OPERAND, _OPERAND))

    def _number(self, node: Node) -> int | None:
        low, high = self.ranges(node)
        return int(low) if not node.axes and low == high else None

    def _range(self, terms: Terms, signed: bool = True) -> Range:
        """Of the sum, or if not `signed` of any sum of some of its terms."""
        ends = [sorted(factor * end for end in self.ranges(node)) for node, factor in terms.items()]
        ends = ends if signed else [[min(low, 0), max(high, 0)] for low, high in ends]
        return sum(low for low, _ in ends), sum(high for _, high in ends)


def _require(holds: bool) -> None:
    if not holds:
        raise _Unsolved


def _clamp(node: Node, limit: int) -> Node:
    """As an int64."""
    if node.dtype is not UINT64:
        node = apply("maximum", INT64, node, constant(-limit))
    return cast(apply("minimum", node.dtype, node, constant(limit, node.dtype)), INT64)


def _joined(parts: Iterable[Bounds]) -> Bounds:
    parts = list(parts)
    return Bounds(
        tuple(dict.fromkeys(bound for part in parts for bound in part.lower)),
        tuple(dict.fromkeys(bound for part in parts for bound in part.upper)),
        tuple(dict.fromkeys(test for part in parts for test in part.rest)),
    )


def _chained(name: str, bounds: Iterable[Node]) -> Node:
    return reduce(lambda a, b: apply(name, INT64, a, b), bounds)


def _sum(*scaled: tuple[Terms, int]) -> Terms:
    total: dict[Node, int] = {}
    for terms, scale in scaled:
        total |= {node: total.get(node, 0) + factor * scale for node, factor in terms.items()}
    return {node: factor for node, factor in total.items() if factor}


def _spelt(terms: Terms) -> Node:
    """What is added comes first, and a number last."""
    total: Node | None = None
    for node, factor in sorted(terms.items(), key=lambda term: (term[1] < 0, term[0] is ONE)):
        size = factor if total is None and node is ONE else abs(factor)
        term = node if size == 1 else apply("multiply", INT64, node, constant(size))
        if total is None:
            total = apply("negative", INT64, term) if factor < 0 < size else term
        else:
            total = apply("add" if factor > 0 else "subtract", INT64, total, term)
    return total or constant(0)
