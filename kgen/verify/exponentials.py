"""Finds the sums of exponentials that a kernel may take against a running maximum.

In `sum(T(exp(x - m) / total) * v, over=j)` with `m = max(x, over=j)`, the exponential is a *weight*, `x` its
*scores* and `m` its *shift*. This reads the Program as the spec wrote it, and shares nothing with the
compiler's own analysis, whose mistakes it must not repeat.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from kgen.dtypes import BOOL, DType
from kgen.ir.nodes import (
    Apply,
    Cast,
    Input,
    Node,
    Reduce,
    Scatter,
    apply,
    is_call,
    is_zero,
    pointwise_parts,
    rewrite,
    walk,
)
from kgen.ir.products import axes_of, is_indicator, terms_of
from kgen.ir.scalars import Scalars

# A product of more than this is one factor.
_MOST_FACTORS = 24


@dataclass(frozen=True)
class Scores:
    """`node` is `raw` times `scale` where every mask holds, and -inf elsewhere."""

    node: Node
    raw: Node
    scale: float
    masks: tuple[Node, ...]
    # The same for scores that differ only by their masks and their scale.
    key: Hashable

    @property
    def is_given(self) -> bool:
        """Whether they are an input as it stands."""
        return self.scale == 1 and all(isinstance(node, Input | Cast) for node in walk([self.raw]))


@dataclass(frozen=True)
class Rounding:
    """A cast of a weight, and what else is inside it."""

    cast: Cast
    factors: tuple[Node, ...]
    divisors: tuple[Node, ...]

    @property
    def narrowest(self) -> DType:
        return min(self.cast.to, self.cast.value.dtype, key=lambda dtype: dtype.size)


@dataclass(frozen=True)
class Weight:
    """`node` is exp(rate * (scores - shift)), and the shift is made from `peak`, a max or a logsumexp."""

    node: Node
    scores: Scores
    shift: Node
    rate: float
    peak: Reduce
    peak_scores: Scores
    roundings: tuple[Rounding, ...] = ()


@dataclass(frozen=True)
class Product:
    """It is 0 where one of its masks does not hold."""

    weights: tuple[Weight, ...] = ()
    factors: tuple[Node, ...] = ()
    divisors: tuple[Node, ...] = ()
    masks: tuple[Node, ...] = ()
    negative: bool = False

    def __mul__(self, other: "Product") -> "Product":
        return Product(
            self.weights + other.weights,
            self.factors + other.factors,
            self.divisors + other.divisors,
            tuple(dict.fromkeys(self.masks + other.masks)),
            self.negative != other.negative,
        )

    @property
    def is_bare_weight(self) -> bool:
        """Whether its sum is a normaliser."""
        is_one = len(self.weights) == 1 and not self.weights[0].roundings
        return is_one and not (self.factors or self.divisors or self.negative)


@dataclass(frozen=True)
class WeightedTerm:
    over: tuple[str, ...]
    product: Product


class Exponentials:
    """Those of one call, whose params settle each condition on them."""

    def __init__(self, nodes: Sequence[Node], scalars: Scalars) -> None:
        self.nodes, self.scalars = nodes, scalars
        self._scores: dict[Node, Scores] = {}
        self._kept: dict[Node, Node | None] = {}
        self._products: dict[tuple[Node, tuple[str, ...]], Product] = {}

    @cached_property
    def sums(self) -> dict[Node, list[WeightedTerm]]:
        if not any(is_call(node, "exp", "exp2") for node in self.nodes):
            return {}
        found = {node: self._terms(node) for node in self._reductions("sum", "mean")}
        return {node: terms for node, terms in found.items() if any(term.product.weights for term in terms)}

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for terms in self.sums.values() for term in terms for weight in term.product.weights]

    @cached_property
    def _weighing(self) -> set[Hashable]:
        """The keys of the scores whose weights multiply something."""
        products = (term.product for terms in self.sums.values() for term in terms)
        return {w.scores.key for product in products if not product.is_bare_weight for w in product.weights}

    def may_fold(self, scores: Scores, rate: float = 1) -> bool:
        """Whether the scores and their maximum may each be scaled before one is taken from the other.

        That loses ulps of the maximum, and gains nothing for the plain normaliser of an input.
        """
        return rate != 1 or not scores.is_given or scores.key in self._weighing

    @cached_property
    def logsumexps(self) -> set[Node]:
        """Those whose exponents may be folded."""
        return {node for node in self._reductions("logsumexp") if self.may_fold(self.scores(node.args[0]))}

    @cached_property
    def masked(self) -> dict[Node, tuple[Node, ...]]:
        """The scores that may count as -inf under their masks, whatever was added to them there."""
        every = [scores for weight in self.weights for scores in (weight.scores, weight.peak_scores)]
        nodes = [scores.node for scores in every] + [node.children[0] for node in self.logsumexps]
        return {node: masks for node in nodes if (masks := self.scores(node).masks)}

    def shifted_scores(self, node: Node) -> tuple[Node, Node, float] | None:
        """If it is `exp(rate * (scores - shift))` between two products: those three."""
        if not is_call(node, "exp", "exp2"):
            return None
        exponent, rate, _ = self._peeled(node.children[0])
        sides, sums = _difference(exponent), {*self._reductions("sum", "mean")}
        is_fed = sides and not sums.isdisjoint(pointwise_parts(sides[:1]))
        if not (is_fed and any(node.axes & {*total.over} and total.axes - node.axes for total in sums)):
            return None
        return sides[0], sides[1], rate * (math.log(2) if is_call(node, "exp2") else 1)

    def normaliser_of(self, weight: Weight, divisors: Sequence[Node]) -> tuple[Node, Product] | None:
        """The divisor that is the sum of these very weights, and its term."""
        for node in divisors:
            if isinstance(node, Reduce) and node.how == "sum" and node in self.sums:
                term, *others = self.sums[node]
                is_bare = not others and term.product.is_bare_weight and {*term.over} == {*weight.peak.over}
                if is_bare and term.product.weights[0].node is weight.node:
                    return node, term.product
        return None

    def kept(self, factor: Node) -> Node | None:
        """Where this fails, masks make the factor zero. Its term may then be left out, even if it is NaN."""
        if factor not in self._kept:
            self._kept[factor] = None if factor.uniform else self._find_kept(self._settled(factor))
        return self._kept[factor]

    def _find_kept(self, node: Node) -> Node | None:
        tests: Sequence[Node | None] = ()
        if is_indicator(node):
            tests = node.children
        elif is_call(node, "where") and any(map(is_zero, node.children[1:])):
            keep, place = _kept(node, is_zero(node.children[2]))
            tests = keep, self.kept(node.children[place])
        elif is_call(node, "multiply", "negative", "divide", "abs") or isinstance(node, Cast):
            tests = [*map(self.kept, node.children[: 1 + is_call(node, "multiply")])]
        elif is_call(node, "exp", "exp2"):
            exponent, _, tests = self._peeled(node.children[0])
            tests += self.scores(sides[0]).masks if (sides := _difference(exponent)) else ()
        elif is_call(node, "add", "subtract"):
            left, right = map(self.kept, node.children)
            tests = [apply("logical_or", BOOL, left, right)] if left and right else ()
        elif isinstance(node, Reduce) and node.how == "sum" and node.where:
            tests = [Reduce(BOOL, "any", (node.where,), node.over)]
        found = [*filter(None, tests)]
        return reduce(lambda a, b: apply("logical_and", BOOL, a, b), found) if found else None

    def _reductions(self, *names: str) -> Iterator[Reduce]:
        for node in self.nodes:
            if isinstance(node, Reduce) and node.how in names and node.args[0].dtype.is_float:
                yield node

    def _terms(self, node: Reduce) -> list[WeightedTerm]:
        found = []
        for term in terms_of(node):
            product = Product(divisors=term.divisors, masks=term.masks, negative=term.negative)
            for factor in term.factors:
                product *= self._product(factor, term.over)
            found.append(WeightedTerm(term.over, product))
        selected = Product(masks=(node.where,) if node.where else ())
        return found or [WeightedTerm(node.over, self._product(node.args[0], node.over) * selected)]

    def _product(self, node: Node, over: tuple[str, ...]) -> Product:
        if (node, over) not in self._products:
            found = None if node.uniform else self._opened(self._settled(node), over)
            fits = found and len((*found.weights, *found.factors, *found.divisors)) <= _MOST_FACTORS
            whole = Product(factors=(node,), masks=tuple(filter(None, [self.kept(node)])))
            self._products[node, over] = found if found and fits else whole
        return self._products[node, over]

    def _opened(self, node: Node, over: tuple[str, ...]) -> Product | None:
        def part(place: int) -> Product:
            return self._product(node.children[place], over)

        if is_call(node, "exp", "exp2"):
            weight = self._weight(node, over)
            return Product((weight,), masks=weight.scores.masks) if weight else None
        if is_call(node, "multiply"):
            return part(0) * part(1)
        if is_call(node, "divide"):
            return part(0) * Product(divisors=node.children[1:])
        if is_call(node, "negative"):
            return part(0) * Product(negative=True)
        if is_indicator(node):
            return Product(masks=node.children)
        if is_call(node, "where") and any(map(is_zero, node.children[1:])):
            keep, place = _kept(node, is_zero(node.children[2]))
            return part(place) * Product(masks=(keep,))
        if isinstance(node, Cast) and node.to.is_float and node.value.dtype.is_float:
            inside = part(0)
            weight, beside = next(iter(inside.weights), None), axes_of((*inside.factors, *inside.divisors))
            if weight and len(inside.weights) == 1 and beside.isdisjoint(weight.peak.over):
                roundings = (*weight.roundings, Rounding(node, inside.factors, inside.divisors))
                return replace(inside, weights=(replace(weight, roundings=roundings),))
        return None

    def _weight(self, node: Node, over: tuple[str, ...]) -> Weight | None:
        exponent, rate, masks = self._peeled(node.children[0])
        if not (sides := _difference(exponent)):
            return None
        scores, shift = self.scores(sides[0]), sides[1]
        for found in walk([shift], lambda part: part.uniform):
            peak = found.as_mask() if isinstance(found, Scatter) else found
            if not (isinstance(peak, Reduce) and peak.how in ("max", "logsumexp")):
                continue
            is_along = {*peak.over} <= {*over} - shift.axes and all(self.scalars.sizes[a] for a in peak.over)
            if is_along and (peak_scores := self.scores(peak.args[0])).key == scores.key:
                rate *= math.log(2) if is_call(node, "exp2") else 1
                return Weight(
                    node, replace(scores, masks=scores.masks + masks), shift, rate, peak, peak_scores
                )
        return None

    def scores(self, node: Node) -> Scores:
        if node not in self._scores:
            self._scores[node] = self._read_scores(node)
        return self._scores[node]

    def _read_scores(self, node: Node) -> Scores:
        raw, scale, masks = self._peeled(node)
        if not is_call(raw, "add", "subtract") or raw.uniform:
            return Scores(node, raw, scale, masks, _in_any_order(raw))
        left, right = map(self.scores, raw.children)
        adds = is_call(raw, "add")
        masks = tuple(dict.fromkeys(masks + left.masks + right.masks * adds))
        for kept, other in [(left, right), *[(right, left)] * adds]:
            if is_zero(other.raw) and (adds or not other.masks):
                return Scores(node, kept.raw, scale * kept.scale, masks, kept.key)
        parts = (left.key, left.scale), (right.key, right.scale if adds else -right.scale)
        return Scores(node, raw, scale, masks, frozenset(parts))

    def _peeled(self, node: Node) -> tuple[Node, float, tuple[Node, ...]]:
        """Without its positive constant factors and the masks that make it -inf, and then those."""
        scale, masks = 1.0, []
        while not (node := self._settled(node)).uniform:
            numbers = [self.scalars.value(child) if child.uniform else math.nan for child in node.children]
            if is_call(node, "where") and -math.inf in numbers[1:]:
                keep, place = _kept(node, numbers[2] == -math.inf)
                masks.append(keep)
            elif is_call(node, "multiply", "divide") and 0 < numbers[1] < math.inf:
                scale, place = scale * numbers[1] if is_call(node, "multiply") else scale / numbers[1], 0
            elif is_call(node, "multiply") and 0 < numbers[0] < math.inf:
                scale, place = scale * numbers[0], 1
            elif (
                isinstance(node, Cast) and node.value.dtype.is_float and node.to.size > node.value.dtype.size
            ):
                place = 0
            else:
                break
            node = node.children[place]
        return node, scale, tuple(masks)

    def _settled(self, node: Node) -> Node:
        while is_call(node, "where") and node.children[0].uniform:
            node = node.children[1 if self.scalars.value(node.children[0]) else 2]
        return node


def _kept(choice: Node, first: bool) -> tuple[Node, int]:
    """When a `where` takes its first value, or else its second, and the place of that operand."""
    condition = choice.children[0]
    return (condition, 1) if first else (apply("logical_not", BOOL, condition), 2)


def _difference(node: Node) -> Sequence[Node]:
    if is_call(node, "subtract"):
        return node.children
    if is_call(node, "negative"):
        return _difference(node.children[0])[::-1]
    sides = (node.children, node.children[::-1]) if is_call(node, "add") else ()
    return next(((a, b.children[0]) for a, b in sides if is_call(b, "negative")), ())


def _in_any_order(root: Node) -> Node:
    """One node for the spellings that differ in the order of some operands."""

    def ordered(_: Node, node: Node) -> Node:
        if isinstance(node, Apply) and is_call(node, "add", "multiply", "minimum", "maximum"):
            return replace(node, args=tuple(sorted(node.args, key=id)))
        return node

    return rewrite([root], ordered)[root]
