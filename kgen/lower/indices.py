"""What an index with `//` and `%` does within one pack of neighbouring points.

Packs of 8 start at multiples of 8. So within one of them:

    (d + 64) % 128   counts up by 1, from a multiple of 8: it is one whole load
    d // 2           counts up at every second point: it is a load of 4 elements
    d // 32, d < 64  stay the same: they are worked out once

All of it follows from knowing each value's first point modulo some number.
"""

from dataclasses import dataclass, replace

from kgen.dtypes import INT64
from kgen.formulas import gcd
from kgen.ir.nodes import Apply, Cast, Const, Node, walk
from kgen.lower.nest import Position, Read, Scalar
from kgen.lower.ranges import Ranges

# Each comparison as `a - b + shift < 0`, or its opposite.
_COMPARISONS = {"less": 0, "greater_equal": 0, "less_equal": -1, "greater": -1}


@dataclass(frozen=True)
class Progression:
    """At point `v` of a pack the value is `first + step * (v // hold)`, and `first % modulus == rest`."""

    step: int = 0
    hold: int = 1
    # 1 says nothing about the first value, and 0 says that it is `rest` itself.
    modulus: int = 1
    rest: int = 0

    @property
    def constant(self) -> int | None:
        return None if self.modulus or self.step else self.rest

    def times(self, factor: int) -> "Progression":
        return Progression(self.step * factor, self.hold, abs(self.modulus * factor), self.rest * factor)

    def plus(self, other: "Progression") -> "Progression | None":
        if self.step and other.step and self.hold != other.hold:
            return None
        hold, modulus = self.hold if self.step else other.hold, gcd(self.modulus, other.modulus)
        return Progression(self.step + other.step, hold, modulus, self.rest + other.rest)


@dataclass(frozen=True)
class Packs:
    """Runs of `points` along a loop, each starting at a multiple of `aligned`."""

    ranges: Ranges
    loop: str | None = None
    points: int = 1
    aligned: int = 1

    def progression(self, root: Node) -> Progression | None:
        """None if the value may do anything else within a pack."""
        found: dict[Node, Progression | None] = {}
        for node in walk([root], lambda node: not isinstance(node, Apply | Cast | Read)):
            children = [found.get(child) for child in node.children]
            known = [child for child in children if child]
            result = self._of(node, known) if len(known) == len(children) else None
            derived = isinstance(node, Apply | Cast | Read) and all(c and not c.step for c in children)
            if result is None and (derived or self.loop not in node.axes):
                result = Progression()
            if result and self._may_wrap(node):
                result = replace(result, modulus=gcd(result.modulus, 2**64))
            found[node] = result
        return found[root]

    def _may_wrap(self, node: Node) -> bool:
        return node.dtype is INT64 and self.ranges(node) == INT64.limits

    def _of(self, node: Node, args: list[Progression]) -> Progression | None:
        if isinstance(node, Position):
            moves = (stride * (self.aligned if loop == self.loop else 1) for loop, stride in node.strides)
            return Progression(node.stride(self.loop or ""), 1, gcd(*moves), node.offset)
        if isinstance(node, Const | Scalar) and node.dtype is INT64:
            return Progression(modulus=0, rest=self.ranges(node)[0])
        if not isinstance(node, Apply) or node.args[-1].dtype is not INT64:
            return None
        name, a, b = node.function.name, args[0], args[-1]
        if name in ("add", "subtract"):
            return a.plus(b.times(1 if name == "add" else -1))
        if name == "negative":
            return a.times(-1)
        if name == "multiply" and (a.constant is not None or b.constant is not None):
            return b.times(a.rest) if a.constant is not None else a.times(b.rest)
        if name == "where":
            yes, no = args[1:]
            alike = not a.step and (yes.step, yes.hold) == (no.step, no.hold)
            return replace(yes, modulus=gcd(yes.modulus, no.modulus, yes.rest - no.rest)) if alike else None
        # The rest need their operands to keep their order.
        if any(arg.step and self._may_wrap(child) for arg, child in zip(args, node.args, strict=True)):
            return None
        if name in _COMPARISONS:
            gap = a.plus(replace(b.times(-1), rest=_COMPARISONS[name] - b.rest))
            return Progression() if gap and self._stays_between_multiples(gap, gap.modulus) else None
        return None if b.constant is None else self._by_constant(name, a, b.constant)

    def _by_constant(self, name: str, a: Progression, number: int) -> Progression | None:
        if name in ("left_shift", "right_shift") and 0 <= number < 63:
            return a.times(2**number) if name == "left_shift" else self._divided(a, 2**number)
        if name == "bitwise_and" and number >= 0 and not number & (number + 1):
            name, number = "remainder", number + 1
        if name == "remainder" and number > 0 and self._stays_between_multiples(a, number):
            return replace(a, modulus=gcd(a.modulus, number))
        return self._divided(a, number) if name == "floor_divide" and number > 0 else None

    def _divided(self, a: Progression, divisor: int) -> Progression | None:
        exact = a.modulus % divisor == 0
        first = Progression(modulus=a.modulus // divisor, rest=a.rest // divisor) if exact else Progression()
        if self._stays_between_multiples(a, divisor):
            return first
        # Counting up from a multiple, or down from just under one, it changes at every `divisor`th step.
        whole = exact and abs(a.step) == 1 and (a.rest + (a.step < 0)) % divisor == 0
        hold = a.hold * divisor
        return replace(first, step=a.step, hold=hold) if whole and self.points % hold == 0 else None

    def _stays_between_multiples(self, a: Progression, number: int) -> bool:
        """Whether `a // number` is the same at every point of a pack."""
        period = gcd(a.modulus, number)
        reach = a.step * ((self.points - 1) // a.hold)
        return not reach or (period > 0 and 0 <= a.rest % period + reach < period)
