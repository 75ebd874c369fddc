"""What a sweep works out for each pair of a row and a column, between its two kinds of product.

Everything here holds only where the common tests do, and the kernel masks the rest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kgen.dtypes import BOOL, FLOAT32, DType
from kgen.ir.exponentials import Exponential, scaled, unscaled
from kgen.ir.nodes import TRUE, Cast, Const, Node, Slot, apply, constant, is_call, is_zero, rewrite, walk
from kgen.lower.nest import Field, Fold, Read, where_of
from kgen.lower.online import assuming
from kgen.lower.sweeps import Chained, is_dot

# A variable of the kernel, which a quick division clears if its quotient may be wrong.
IS_EXACT = Slot(BOOL, "arg", "is exact")


def gap(dtype: DType) -> Node:
    """Stands for a score less its row's running maximum."""
    return Slot(dtype, "arg", "gap")


@dataclass(frozen=True)
class Decay:
    """An exponential against a running maximum."""

    # The nest's own, which the kernel's weight stands for.
    node: Node
    # The same as a function of `gap`, and that function's rate in base 2.
    of_gap: Node
    rate: Node


@dataclass(frozen=True)
class Peak:
    fold: Fold
    score: Node
    decays: tuple[Decay, ...]
    # Its scores can be scaled and shifted in one instruction. That overflows beside a huge negative bias.
    is_fused: bool


@dataclass(frozen=True)
class Intake:
    """What one fold takes in. A second product has just its weight."""

    fold: Fold
    terms: tuple[Node, ...]
    where: Node | None
    # The exponential that its sum is rescaled with.
    decay: Node | None

    @property
    def vanishes(self) -> bool:
        """Whether it is 0 by itself where a score is -inf."""
        term = self.terms[0]
        return len(self.terms) == 1 and self.decay in (term, term.value if isinstance(term, Cast) else term)


@dataclass(frozen=True)
class Weighing:
    peaks: tuple[Peak, ...]
    statistics: tuple[Intake, ...]
    weights: tuple[Intake, ...]

    @property
    def nodes(self) -> list[Node]:
        intakes = (*self.statistics, *self.weights)
        return [
            *(peak.score for peak in self.peaks),
            *(x for own in intakes for x in (*own.terms, own.where) if x),
        ]

    @property
    def constants(self) -> list[Node]:
        return [node for peak in self.peaks for decay in peak.decays for node in (decay.of_gap, decay.rate)]


def weighing_of(chained: Chained, packed: tuple[DType | None, ...] | None = None) -> Weighing:
    """With `packed`, the quick form. It has the dtype that packing rounds each product's weights to."""
    weights = {own.weight.node: own.weight for own in chained.rescaled}
    peaks = dict.fromkeys(own.peak for own in chained.rescaled)

    def shown(root: Node) -> Node:
        node = assuming(chained.tests, [root], weights)[root]
        if packed is None:
            return node
        return _with_quick_divisions(chained, _with_quick_exponentials(chained, node, weights), weights)

    def intake(fold: Fold, *terms: Node) -> Intake:
        own, where = chained.rescaling(fold), shown(fold.where or TRUE)
        return Intake(fold, terms, None if where is TRUE else where, own.weight.node if own else None)

    def peak(fold: Fold) -> Peak:
        own = dict.fromkeys(each.weight for each in chained.rescaled if each.peak is fold)
        score = shown(fold.args[0])
        decays = tuple(Decay(weight.node, weight.of(gap(score.dtype)), weight.rate) for weight in own)
        return Peak(fold, score, decays, packed is not None and not any(_biases(score)))

    seconds = zip(chained.seconds, packed or [None] * len(chained.seconds), strict=True)
    return Weighing(
        tuple(map(peak, peaks)),
        tuple(intake(fold, *map(shown, fold.args)) for fold in chained.statistics if fold not in peaks),
        tuple(intake(own.folds[0], _unrounded(shown(own.pairs[0][0].value), to)) for own, to in seconds),
    )


def matrices_in(chained: Chained, roots: Sequence[Node]) -> tuple[Read, ...]:
    """The arrays with an element of their own for each pair, and contiguous along the columns."""
    columns, found = chained.columns[-1], []
    weights = {own.weight.node for own in chained.rescaled}
    below = walk(roots, lambda node: node in weights or isinstance(node, Field))
    for read in (node for node in below if isinstance(node, Read)):
        at, is_plain = (
            where_of(read),
            not (read.gather or read.guard) and read.buffer.dtype.size <= FLOAT32.size,
        )
        apart = max((abs(at.stride(loop)) for loop in chained.rows), default=0)
        if is_plain and at.stride(columns) == 1 and apart >= chained.nest.extents[columns]:
            found.append(read)
    return tuple(found)


def lines_in(chained: Chained, roots: Sequence[Node]) -> tuple[Node, ...]:
    """The largest floats and tests that are read from memory, and are the same down each column."""
    weights = {own.weight.node for own in chained.rescaled}

    def is_whole(node: Node) -> bool:
        return node in weights or isinstance(node, Field | Read)

    def is_line(node: Node) -> bool:
        if node.dtype not in (FLOAT32, BOOL) or node.axes & {*chained.rows}:
            return False
        below = walk([node])
        is_read = any(isinstance(own, Read) and own.axes & {*chained.columns} for own in below)
        return is_read and not any(isinstance(own, Field | Slot) for own in below)

    return tuple(filter(is_line, walk(roots, lambda node: is_whole(node) or is_line(node))))


def _biases(score: Node) -> Iterator[Node]:
    """What may put a huge number in a score's place, as a mask that is added does."""
    below = walk([score], lambda node: isinstance(node, Field))
    return (n for n in below if isinstance(n, Read) or is_call(n, "where", "add", "subtract", "fma"))


def _unrounded(weight: Node, to: DType | None) -> Node:
    if isinstance(weight, Cast) and weight.to is to and weight.value.dtype is FLOAT32:
        return weight.value
    if is_call(weight, "where") and is_zero(weight.children[2]):
        keep, value, zero = weight.children
        return apply("where", weight.dtype, keep, _unrounded(value, to), zero)
    return weight


def _with_quick_exponentials(chained: Chained, root: Node, whole: dict[Node, Exponential]) -> Node:
    """`tanh`, and `exp(score - shift)` in base 2. One instruction scales a score and takes a given shift."""
    totals = {own.totals[0] for own in chained.firsts}

    def fields_in(node: Node) -> set[Node]:
        return {own for own in walk([node], lambda own: isinstance(own, Field)) if isinstance(own, Field)}

    def change(_: Node, node: Node) -> Node:
        if is_call(node, "tanh") and node.dtype is FLOAT32 and totals & fields_in(node):
            return apply("quick_tanh", FLOAT32, *node.children)
        if not (is_call(node, "exp", "exp2") and node.dtype is FLOAT32) or node in whole:
            return node
        difference, scales = unscaled(node.children[0], chained.is_positive)
        if not (sides := _score_and_shift(difference)) or totals.isdisjoint(fields_in(sides[0])):
            return node
        (score, own), shift = unscaled(sides[0], chained.is_positive), sides[1]
        rate = scaled(constant(math.log2(math.e) if is_call(node, "exp") else 1, FLOAT32), scales)
        # A score less its own maximum must be exactly 0.
        if not own or fields_in(shift) or any(_biases(score)):
            return apply("quick_exp2", FLOAT32, apply("multiply", FLOAT32, difference, rate))
        shift = apply("negative", FLOAT32, apply("multiply", FLOAT32, shift, rate))
        return apply("quick_exp2", FLOAT32, apply("fma", FLOAT32, score, scaled(rate, own), shift))

    return rewrite([root], change, lambda node: node in whole or isinstance(node, Read | Field))[root]


def _score_and_shift(difference: Node) -> Sequence[Node]:
    if is_call(difference, "fma") and is_call(difference.children[2], "negative"):
        *factors, minus = difference.children
        return apply("multiply", FLOAT32, *factors), minus.children[0]
    return difference.children if is_call(difference, "subtract") else ()


def _with_quick_divisions(chained: Chained, root: Node, whole: dict[Node, Exponential]) -> Node:
    """A divisor that a row's pairs share is inverted once, and no pair takes a branch."""

    def change(_: Node, node: Node) -> Node:
        if not (is_call(node, "divide") and node.dtype is FLOAT32):
            return node
        dividend, divisor = node.children
        is_power = isinstance(divisor, Const) and abs(math.frexp(divisor.value)[0]) == 0.5
        if (
            is_power
            or dividend.axes.isdisjoint(chained.columns)
            or not divisor.axes.isdisjoint(chained.columns)
        ):
            return node
        if _is_rounded(dividend):
            reciprocal = apply("normal_reciprocal", FLOAT32, divisor)
            if _is_loose(dividend):
                return apply("divide_loosely", FLOAT32, dividend, reciprocal, IS_EXACT)
            if is_call(dividend, "divide_rounded"):
                # The NaN that would clear its flag clears this one's too.
                dividend = apply("corrected_quotient", FLOAT32, *dividend.children[:3])
            return apply("divide_rounded", FLOAT32, dividend, divisor, reciprocal, IS_EXACT)
        reciprocal = apply("divide", FLOAT32, constant(1, FLOAT32), divisor)
        least = apply("least_corrected", FLOAT32, divisor, reciprocal)
        return apply("divide_or_doubt", FLOAT32, dividend, divisor, reciprocal, least, IS_EXACT)

    return rewrite([root], change, lambda node: node in whole or isinstance(node, Read | Field))[root]


def _is_loose(node: Node) -> bool:
    """Whether one of its factors is a quick exponential, which may be off by a few more ulps than it is."""
    return is_call(node, "quick_exp2") or (is_call(node, "multiply") and any(map(_is_loose, node.children)))


def _is_rounded(node: Node) -> bool:
    """Whether its last bit is left open, as that of a sum of products or an exponential is."""
    if is_call(node, "multiply", "divide", "divide_rounded"):
        return any(map(_is_rounded, node.children[: 1 + is_call(node, "multiply")]))
    if isinstance(node, Field) and isinstance(node.fold, Fold):
        return is_dot(node.fold)
    return is_call(node, "exp", "exp2", "quick_exp2")
