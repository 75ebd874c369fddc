"""Exponentials that are taken against their row's maximum, and the sums that they weigh.

If a sum's terms are `g * exp(x - m)`, then a part of it that was added up against an earlier `m` is repaired
by one factor, `exp(earlier - m)`. So the sum need not wait for `m`. Programs and nests share these functions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from kgen.dtypes import BOOL
from kgen.ir.bounds import all_of
from kgen.ir.nodes import (
    Apply,
    Cast,
    Const,
    Node,
    Size,
    apply,
    conjuncts,
    constant,
    is_call,
    is_zero,
    operands_of,
    walk,
)
from kgen.ir.products import is_indicator
from kgen.ir.scalars import Scalars

IsPositive = Callable[[Node], bool]
# "multiply" or "divide", each with a positive constant, innermost first.
Scales = tuple[tuple[str, Node], ...]
# Products of a few numbers in this range neither overflow nor vanish.
_MODERATE = 2.0**-24, 2.0**24


def is_positive_constant(root: Node, scalars: Scalars) -> bool:
    """A param is not one, since its sign can change without a new plan."""
    if isinstance(root, Const):
        return _MODERATE[0] <= root.value <= _MODERATE[1]
    if isinstance(root, Size):
        return scalars.sizes.get(root.axis, 0) > 0
    operands = root.children
    if is_call(root, "power") and isinstance(operands[1], Const) and abs(operands[1].value) <= 1:
        operands = operands[:1]
    elif not (
        is_call(root, "multiply", "divide", "add", "sqrt", "rsqrt")
        or (isinstance(root, Cast) and root.to.is_float and root.to is root.dtype)
    ):
        return False
    return all(is_positive_constant(operand, scalars) for operand in operands)


def unscaled(node: Node, is_positive: IsPositive) -> tuple[Node, Scales]:
    if isinstance(node, Apply) and is_call(node, "multiply", "divide"):
        for value, factor in (node.args, node.args[::-1])[: 1 + is_call(node, "multiply")]:
            if is_positive(factor):
                core, scales = unscaled(value, is_positive)
                return core, (*scales, (node.function.name, factor))
    return node, ()


def scaled(node: Node, scales: Scales) -> Node:
    for name, factor in scales:
        node = apply(name, node.dtype, node, factor)
    return node


def is_minus_infinity(node: Node) -> bool:
    return isinstance(node, Const) and node.value == -math.inf


def hidden_unless(tests: Sequence[Node], value: Node) -> Node:
    return apply("where", value.dtype, all_of(tests), value, constant(-math.inf, value.dtype))


def selected(node: Node, is_fill: Callable[[Node], bool]) -> tuple[list[Node], Node] | None:
    """If it chooses between a value and that fill: the tests that choose the value, and the value."""
    if not is_call(node, "where"):
        return None
    condition, yes, no = node.children
    if is_fill(no):
        return conjuncts(condition), yes
    hiding = operands_of(condition, "logical_or")
    return ([apply("logical_not", BOOL, test) for test in hiding], no) if is_fill(yes) else None


@dataclass(frozen=True)
class Exponential:
    """`node` is `exp` or `exp2` of `scaled(score - reference, scales)`."""

    node: Node
    score: Node
    reference: Node
    scales: Scales

    def of(self, difference: Node) -> Node:
        """The same function of another difference."""
        assert isinstance(self.node, Apply)
        return apply(self.node.function.name, difference.dtype, scaled(difference, self.scales))

    @property
    def rate(self) -> Node:
        """What the difference is multiplied by, in base 2."""
        return scaled(
            constant(math.log2(math.e) if is_call(self.node, "exp") else 1, self.node.dtype), self.scales
        )


def exponential(node: Node, is_positive: IsPositive) -> Exponential | None:
    if not is_call(node, "exp", "exp2"):
        return None
    difference, scales = unscaled(node.children[0], is_positive)
    if not is_call(difference, "subtract"):
        return None
    score, reference = difference.children
    (own, inner), (other, alike) = unscaled(score, is_positive), unscaled(reference, is_positive)
    if inner == alike:
        return Exponential(node, own, other, inner + scales)
    return Exponential(node, score, reference, scales)


def masks_of(term: Node, of_others: Callable[[Node], list[Node]] = lambda _: []) -> list[Node]:
    """Tests outside which a mask makes one of a term's factors zero."""
    if found := selected(term, is_zero):
        return found[0] + masks_of(found[1], of_others)
    if is_indicator(term):
        return conjuncts(term.children[0])
    if is_call(term, "multiply", "negative", "divide") or _is_rounding(term):
        factors = term.children[: 1 + is_call(term, "multiply")]
        return [test for factor in factors for test in masks_of(factor, of_others)]
    return of_others(term)


def masks_through_exponentials(term: Node, is_positive: IsPositive) -> list[Node]:
    """The same, where a factor may be an exponential of -inf, or a sum of terms under one mask."""

    @cache
    def of_others(node: Node) -> list[Node]:
        if weight := exponential(node, is_positive):
            return _hiding(weight.score)
        if not is_call(node, "add", "subtract", "fma", "abs"):
            return []
        *others, last = (masks_of(child, of_others) for child in node.children)
        return [test for test in last if not others or any(test in own for own in others)]

    return masks_of(term, of_others)


def _hiding(score: Node) -> list[Node]:
    """Tests outside which it is -inf, or has that added to it."""
    if hidden := selected(score, is_minus_infinity):
        return hidden[0]
    added = score.children if is_call(score, "add") else score.children[2:] * is_call(score, "fma")
    return [test for term in added for test in _hiding(term)]


def repairable(terms: Sequence[Node], late: Iterable[Node], is_positive: IsPositive) -> Exponential | None:
    """The one factor of a product of `terms` that depends on any of `late`, if that is such an exponential.

    A cast may round it, with no factor but masks beside it.
    """
    late = frozenset(late)

    def waits(node: Node) -> bool:
        return not late.isdisjoint(walk([node], late.__contains__))

    def within(factors: Sequence[Node], is_rounded: bool) -> Exponential | None:
        waiting = [factor for factor in factors if waits(factor)]
        if len(waiting) != 1 or (is_rounded and not all(map(is_indicator, {*factors} - {*waiting}))):
            return None
        (node,) = waiting
        if found := exponential(node, is_positive):
            return found if found.reference in late and not waits(found.score) else None
        if chosen := selected(node, is_zero):
            return None if waits(node.children[0]) else within(chosen[1:], is_rounded)
        if is_call(node, "divide"):
            return None if is_rounded or waits(node.children[1]) else within(node.children[:1], is_rounded)
        if is_call(node, "multiply", "negative") or _is_rounding(node):
            return within(node.children, is_rounded or isinstance(node, Cast))
        return None

    return within(terms, is_rounded=False)


def _is_rounding(node: Node) -> bool:
    return isinstance(node, Cast) and node.to.is_float and node.value.dtype.is_float
