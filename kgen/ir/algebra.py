"""Indices as sums of multiples, and what `//` and `%` leave of those.

    (128 * g + 2 * b + half) // 2      (2 * p + odd + 1) % 2
    64 * g + b                         1 - odd

A multiple stays an expression of params and sizes, and only its value is compared. So a kernel holds no
length that it would not hold anyway, and a replay is not pinned to one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kgen.dtypes import INT64
from kgen.ir.nodes import Apply, At, Cast, Const, Index, Node, Size, apply, cast, constant, is_call
from kgen.ir.ranges import Range, within
from kgen.ir.scalars import Scalars
from kgen.ir.widths import Widths

ZERO, ONE, _MINUS_ONE = constant(0), constant(1), constant(-1)
# Sums and products that wrap have the low bits of the true ones, so only the whole must be within these.
EXACT = (-(2**60), 2**60)


def plus(a: Node, b: Node) -> Node:
    return a if b is ZERO else b if a is ZERO else apply("add", INT64, a, b)


def minus(a: Node, b: Node) -> Node:
    return a if b is ZERO else ZERO if a is b else apply("subtract", INT64, a, b)


def times(a: Node, b: Node) -> Node:
    if b is _MINUS_ONE and is_call(a, "multiply") and a.children[1] is b:
        return a.children[0]
    return ZERO if ZERO in (a, b) else a if b is ONE else b if a is ONE else apply("multiply", INT64, a, b)


def over(a: Node, b: Node) -> Node:
    return a if b is ONE or a is ZERO else apply("floor_divide", INT64, a, b)


def ravelled(indices: Iterable[tuple[str, Node]]) -> Node:
    """The flat index, in C order, of an index along each of some axes."""
    flat: Node = ZERO
    for axis, index in indices:
        flat = plus(times(flat, Size(INT64, axis)), index)
    return flat


def unravelled(flat: Node, lengths: Mapping[str, Node]) -> dict[str, Node]:
    """The index along each of some axes, or loops, of a flat one in C order."""
    (first, *rest), indices = lengths, dict[str, Node]()
    for axis in reversed(rest):
        indices[axis], flat = (
            apply(name, INT64, flat, lengths[axis]) for name in ("remainder", "floor_divide")
        )
    return {first: flat, **dict(reversed(indices.items()))}


def _is_negative(node: Node) -> bool:
    return isinstance(node, Const) and node.value < 0


@dataclass(frozen=True)
class Linear:
    """`offset`, and each term times its factor. The host can work out all but the terms."""

    terms: Mapping[Node, Node]
    offset: Node = ZERO

    def __add__(self, other: "Linear") -> "Linear":
        both = {term: plus(self.terms.get(term, ZERO), factor) for term, factor in other.terms.items()}
        return Linear({**self.terms, **both}, plus(self.offset, other.offset))

    def __mul__(self, scale: Node) -> "Linear":
        return Linear(
            {term: times(own, scale) for term, own in self.terms.items()}, times(self.offset, scale)
        )

    def __sub__(self, other: "Linear") -> "Linear":
        return self + other * constant(-1)


@dataclass(frozen=True)
class Division:
    dividend: Node
    divisor: Node
    is_remainder: bool


def division_of(node: Node) -> Division | None:
    """A `//` or `%` of something that varies by something that does not, however it is spelt."""
    if not (isinstance(node, Apply) and node.dtype is INT64 and node.axes and node.args[-1].uniform):
        return None
    name, dividend, by = node.function.name, node.args[0], node.args[-1]
    if name in ("floor_divide", "remainder"):
        return Division(dividend, by, name == "remainder")
    number = int(by.value) if isinstance(by, Const) and by.dtype is INT64 else -1
    if name == "right_shift" and 0 <= number < 60:
        return Division(dividend, constant(2**number), is_remainder=False)
    if name == "bitwise_and" and 0 <= number < 2**60 and not number & (number + 1):
        return Division(dividend, constant(number + 1), is_remainder=True)
    return None


class Algebra:
    def __init__(self, scalars: Scalars) -> None:
        self._widths = Widths(scalars)
        self._linear: dict[Node, Linear] = {}

    def value(self, node: Node) -> int:
        """Of what the host can work out."""
        return self._widths.range(node)[0]

    def linear(self, node: Node) -> Linear:
        if node not in self._linear:
            self._linear[node] = self.tidied(self._taken_apart(node))
        return self._linear[node]

    def _taken_apart(self, node: Node) -> Linear:
        if node.uniform:
            return Linear({}, node)
        a, b = (*node.children, node, node)[:2]
        if is_call(node, "add", "subtract"):
            return self.linear(a) + self.linear(b) * constant(1 if is_call(node, "add") else -1)
        if is_call(node, "negative"):
            return self.linear(a) * constant(-1)
        if is_call(node, "multiply") and (a.uniform or b.uniform):
            return self.linear(b) * a if a.uniform else self.linear(a) * b
        if is_call(node, "left_shift") and isinstance(b, Const) and 0 <= b.value < 60:
            return self.linear(a) * constant(2 ** int(b.value))
        return Linear({node: ONE})

    def tidied(self, x: Linear) -> Linear:
        """Without what is 0 in this call."""
        terms = {
            term: ONE if self.value(factor) == 1 else factor
            for term, factor in x.terms.items()
            if self.value(factor) and not (isinstance(term, Index) and self._widths.range(term)[1] == 0)
        }
        return Linear(terms, x.offset if self.value(x.offset) else ZERO)

    def spelt(self, x: Linear) -> Node:
        """What is added comes first, and the largest of those first of all."""
        x = self.tidied(x)
        parts = sorted(x.terms.items(), key=lambda part: -self.value(part[1]))
        result: Node = ZERO
        for term, factor in sorted([*parts, (ONE, x.offset)], key=lambda part: _is_negative(part[1])):
            if _is_negative(factor):
                result = minus(result, times(term, minus(ZERO, factor)))
            else:
                result = plus(result, times(term, factor))
        return result

    def range(self, x: Linear) -> Range:
        low = high = self.value(x.offset)
        for term, factor in x.terms.items():
            ends = [self.value(factor) * end for end in self._widths.range(term)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def divided(self, x: Linear, divisor: Node) -> tuple[Linear, Linear]:
        """A quotient and a rest, which is the remainder if it lies in `[0, divisor)`."""
        by = self.value(divisor)
        whole = {term: factor for term, factor in x.terms.items() if self.value(factor) % by == 0}
        carried = over(x.offset, divisor) if self.value(x.offset) // by else ZERO
        quotient = Linear({term: over(factor, divisor) for term, factor in whole.items()}, carried)
        terms = {term: factor for term, factor in x.terms.items() if term not in whole}
        rest = Linear(terms, minus(x.offset, times(carried, divisor)))
        low, high = (end // by for end in self.range(rest))
        if low == high:
            carry = Linear({}, constant(int(low)))
        elif len(terms) == 1 and self._widths.range(term := next(iter(terms))) == (0, 1):
            # Any function of what has only two values is linear in it.
            first, second = (int(n) for n in ((low, high) if self.value(terms[term]) > 0 else (high, low)))
            carry = Linear({term: constant(second - first)}, constant(first))
        else:
            carry = Linear({})
        return self.tidied(quotient + carry), self.tidied(rest - carry * divisor)

    def exactly_divided(self, x: Linear, divisor: Node) -> tuple[Linear, Linear] | None:
        """The quotient and the remainder, if neither needs a division."""
        if not within(self.range(x), EXACT):
            return None
        quotient, rest = self.divided(x, divisor)
        return (quotient, rest) if within(self.range(rest), (0, self.value(divisor) - 1)) else None

    def is_tractable(self, division: Division) -> bool:
        by = self.value(division.divisor)
        return 0 < by <= EXACT[1] and within(self.range(self.linear(division.dividend)), EXACT)

    def simplified(self, old: Node, node: Node) -> Node:
        """A node whose operands have been simplified."""
        if isinstance(node, At):
            return self._at(node)
        if (division := division_of(node)) and self.is_tractable(division):
            return self._division(division) or node
        if node is not old and isinstance(node, Apply):
            return apply(node.function.name, node.dtype, *node.args)
        return cast(node.value, node.to) if node is not old and isinstance(node, Cast) else node

    def _division(self, division: Division) -> Node | None:
        dividend, divisor = self.linear(division.dividend), division.divisor
        if exact := self.exactly_divided(dividend, divisor):
            return self.spelt(exact[division.is_remainder])
        quotient, rest = self.divided(dividend, divisor)
        if not quotient.terms:
            return None
        if division.is_remainder:
            return apply("remainder", INT64, self.spelt(rest), divisor)
        return self.spelt(quotient + Linear({over(self.spelt(rest), divisor): ONE}))

    def _at(self, node: At) -> Node:
        """Without the axes that stay where they are."""
        moved = {
            axis: index
            for axis, index in zip(node.along, node.indices, strict=True)
            if self.linear(index) != Linear({Index(INT64, axis): ONE})
        }
        return replace(node, along=tuple(moved), indices=tuple(moved.values())) if moved else node.value
