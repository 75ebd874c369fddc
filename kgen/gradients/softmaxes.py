"""What differentiation must know of a softmax, however it is spelt, to be as quick as a handwritten one.

The maximum that is subtracted before `exp` cancels, so it needs no gradient. And the gradient of `total` in
`y = sum(p / total * v, over=j)` is `-sum(grad_y * y) / total`, which takes no second pass along `j`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from kgen.gradients.adjoints import Adjoint
from kgen.gradients.pointwise import formula
from kgen.gradients.tape import STEPS
from kgen.ir.exponentials import is_minus_infinity, selected
from kgen.ir.nodes import (
    Apply,
    At,
    Cast,
    Const,
    Node,
    Reduce,
    apply,
    is_call,
    is_zero,
    pointwise_parts,
    rewrite,
    walk,
)

_LN2 = "ln 2"


@dataclass(frozen=True)
class _Rate:
    """How a value moves with a reference `m`: by `rate * m`, or by the factor `exp(rate * m)`."""

    scales: bool
    number: Fraction
    # The powers of what else the rate is a product of.
    symbols: frozenset[tuple[object, int]] = frozenset()

    def times(self, factor: Node | str | int, power: int = 1) -> "_Rate":
        number = factor.value if isinstance(factor, Const) else factor
        if isinstance(number, int | float) and number and math.isfinite(number):
            return _Rate(self.scales, self.number * Fraction(number) ** power, self.symbols)
        powers = Counter(dict(self.symbols))
        powers[factor] += power
        return _Rate(self.scales, self.number, frozenset(item for item in powers.items() if item[1]))

    def turned(self) -> "_Rate":
        return _Rate(not self.scales, self.number, self.symbols)


class _Matters(Exception):
    """The outputs may depend on the reference."""


def steadying_values(roots: Sequence[Node]) -> set[Node]:
    """The values that are subtracted before an exponential, and that the roots do not depend on."""
    nodes = walk(roots)
    exponents = [node.children[0] for node in nodes if is_call(node, "exp", "exp2")]
    below = pointwise_parts(exponents)
    subtracted = [node.children[1] for node in below if is_call(node, "subtract")]
    candidates = [n for n in pointwise_parts(subtracted) if _has_maximum(n)]
    return {node for node in candidates if _cancels(node, nodes, roots)}


def _has_maximum(root: Node) -> bool:
    below = pointwise_parts([root])
    return root.dtype.is_float and any(
        isinstance(node, Reduce) and node.how in ("max", "min") for node in below
    )


def _cancels(reference: Node, nodes: Sequence[Node], roots: Iterable[Node]) -> bool:
    rates = {reference: _Rate(scales=False, number=Fraction(1))}
    try:
        for node in nodes:
            moves = node.dtype.is_float and not rates.keys().isdisjoint(node.children)
            if moves and not is_call(node, "stop_gradient") and (rate := _rate_of(node, rates, reference)):
                rates[node] = rate
    except _Matters:
        return False
    return rates.keys().isdisjoint(roots)


def _rate_of(node: Node, rates: dict[Node, _Rate], reference: Node) -> _Rate | None:
    """None if it does not move at all."""
    a, b = (*map(rates.get, node.children), None)[:2]
    if isinstance(node, Cast):
        return a
    if isinstance(node, Reduce) and a and reference.axes.isdisjoint(node.over):
        if node.how in (("sum", "mean") if a.scales else ("mean", "logsumexp")):
            return a
    elif isinstance(node, At) and a and reference.axes.isdisjoint(node.along):
        return _either([node.value, *([node.outside] if isinstance(node.outside, Node) else [])], rates)
    elif is_call(node, "where"):
        return _either(node.children[1:], rates)
    elif isinstance(node, Apply):
        return _of_call(node, a, b, reference)
    raise _Matters


def _of_call(node: Apply, a: _Rate | None, b: _Rate | None, reference: Node) -> _Rate | None:
    name, scales = node.function.name, {rate.scales for rate in (a, b) if rate}
    is_second_inverted = name in ("subtract", "divide")
    if (name, *scales) in (("add", False), ("subtract", False), ("multiply", True), ("divide", True)):
        b = b.times(-1) if b and is_second_inverted else b
        if not (a and b):
            return a or b
        if a.symbols == b.symbols:
            return _Rate(a.scales, total, a.symbols) if (total := a.number + b.number) else None
    elif name in ("add", "subtract") and a == b:
        return a
    elif (name == "multiply" and not (a and b)) or (name == "divide" and not b):
        rate, other = (a, node.args[1]) if a else (b, node.args[0])
        if rate and other.axes <= reference.axes:
            return rate.times(other, -1 if is_second_inverted else 1)
    elif a and name == "negative":
        return a if a.scales else a.times(-1)
    elif a and name in (("log", "log2") if a.scales else ("exp", "exp2")):
        return a.turned().times(_LN2, -1 if a.scales else 1) if name.endswith("2") else a.turned()
    raise _Matters


def _either(choices: Sequence[Node], rates: dict[Node, _Rate]) -> _Rate:
    """Zero is the same at any scale, and an infinity under any shift."""
    rate = next(rates[choice] for choice in choices if choice in rates)
    for choice in choices:
        is_fixed = (
            is_zero(choice) if rate.scales else isinstance(choice, Const) and not math.isfinite(choice.value)
        )
        if rates.get(choice) != rate and not is_fixed:
            raise _Matters
    return rate


def row_is_used(node: Node, steadying: set[Node]) -> Node | None:
    """For a softmax's exponential or a logsumexp, a test that its row has more than -inf, unless it must."""
    if isinstance(node, Reduce):
        peak = node if node.how == "logsumexp" else None
    else:
        below = pointwise_parts(node.children) if is_call(node, "exp", "exp2") else []
        peaks = (own for own in below if isinstance(own, Reduce) and own.how in ("max", "logsumexp"))
        peak = next((own for own in peaks if own in steadying or _is_normalised_by(node, own)), None)
    if peak is None:
        return None
    scores = peak.args[0]
    # The masks of a `where` hide a row by themselves.
    while found := selected(scores, is_minus_infinity):
        scores = found[1]
    parts = pointwise_parts([scores])
    is_bounded = all(
        not own.dtype.is_float or isinstance(own, Apply | Cast) or own.uniform or _is_sum(own)
        for own in parts
    ) and not any(
        (isinstance(own, Const) and math.isinf(own.value)) or is_call(own, "log", "log2") for own in parts
    )
    return None if is_bounded else formula("peak != -inf", peak.dtype, peak=peak)


def _is_sum(node: Node) -> bool:
    return isinstance(node, Reduce) and node.how == "sum"


def _is_normalised_by(weight: Node, total: Reduce) -> bool:
    return total.how == "logsumexp" and weight.children[0] is apply(
        "subtract", total.dtype, total.args[0], total
    )


def normalisers(total: Reduce, adjoint: Adjoint, uses: Counter[Node]) -> Iterator[tuple[Node, Adjoint]]:
    """Each division or subtraction that normalises a sum's terms, with the adjoint of its second operand."""
    weighed = adjoint.times(total).negated()

    def is_statistic(node: Node) -> bool:
        below = pointwise_parts([node])
        is_of_row = any(isinstance(own, Reduce) and {*own.over} == {*total.over} for own in below)
        return is_of_row and node.axes.isdisjoint(total.over)

    pending = [total.args[0]]
    while pending:
        node = pending.pop()
        if uses[node] > 1 or node.dtype is not total.dtype:
            continue
        if isinstance(node, Cast) or is_call(node, "multiply", "negative"):
            pending += node.children
        elif chosen := selected(node, is_zero):
            pending.append(chosen[1])
        elif is_call(node, "divide"):
            pending.append(node.children[0])
            if is_statistic(node.children[1]):
                yield node, weighed.divided(node.children[1])
        elif is_call(node, "exp") and is_call(difference := node.children[0], "subtract"):
            is_normalised = uses[difference] == 1 and is_statistic(difference.children[1])
            yield from [(difference, weighed)] * is_normalised


def with_reciprocals(roots: Sequence[Node], forward: set[Node], steadying: set[Node]) -> dict[Node, Node]:
    """Multiplies by the reciprocal of each softmax's total, which lies between 1 and the row's length."""

    def is_total(node: Node) -> bool:
        if not (isinstance(node, Reduce) and node.how == "sum" and is_call(node.args[0], "exp")):
            return False
        difference = node.args[0].children[0]
        peak = difference.children[-1] if is_call(difference, "subtract") else None
        return (
            peak in steadying
            and isinstance(peak, Reduce)
            and (peak.how, peak.args, peak.over, peak.where)
            == (
                "max",
                difference.children[:1],
                node.over,
                node.where,
            )
        )

    # What decides a tie, a test or a step must have the bits that it had in the forward pass.
    exact = {*walk(node for node in walk(roots) if not node.dtype.is_float or is_call(node, *STEPS))}

    def change(old: Node, node: Node) -> Node:
        if (
            old not in exact
            and is_call(old, "divide")
            and is_total(total := old.children[1])
            and old.axes != total.axes
        ):
            return formula("x * (1 / total)", old.dtype, x=node.children[0], total=total)
        return node

    def is_kept(node: Node) -> bool:
        return node in exact or (node in forward and not isinstance(node, Apply | Cast))

    return rewrite(roots, change, is_kept)
