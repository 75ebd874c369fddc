"""Takes a row's maximum, and the sums of exponentials that wait for it, in one pass.

m = max(x, over=j);  sum(exp(x - m) * g, over=j) / sum(exp(x - m), over=j)
r = rescaled(x, g, over=j);  r.total / r.total2
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce

from kgen.dtypes import BOOL
from kgen.ir.bounds import all_of
from kgen.ir.exponentials import (
    Exponential,
    IsPositive,
    is_minus_infinity,
    is_positive_constant,
    masks_of,
    repairable,
    selected,
)
from kgen.ir.nodes import TRUE, Apply, Cast, Node, apply, cast, conjuncts, constant, is_call, rewrite
from kgen.ir.scalars import Scalars
from kgen.lower.nest import Field, Fold, Nest, Read, Scalar
from kgen.lower.reductions import builtin, field, finished, rescaled_sums


@dataclass(frozen=True)
class Rescaled:
    """A sum that can be taken against a running maximum."""

    fold: Fold
    peak: Fold
    weight: Exponential

    @property
    def hiding(self) -> list[Node]:
        """The tests outside which its score is -inf."""
        found = selected(self.weight.score, is_minus_infinity)
        return found[0] if found else []

    @property
    def masks(self) -> list[Node]:
        return masks_of_sum(self.fold)

    def or_nan(self, total: Node, is_spoilt: Node) -> Node:
        """An infinite maximum minus itself is NaN, which a running sum never takes in."""
        if self.masks:
            mask = all_of(dict.fromkeys(self.hiding + self.masks))
            selects = finished(Fold(BOOL, builtin("any", (BOOL,)), self.fold.loops, (mask,)))
            is_spoilt = apply("logical_and", BOOL, is_spoilt, selects)
        return apply("where", total.dtype, is_spoilt, constant(math.nan, total.dtype), total)


def masks_of_sum(fold: Fold, masks: Callable[[Node], list[Node]] = masks_of) -> list[Node]:
    """The tests outside which a term is left out, or has a factor that a mask makes zero."""
    return [*(conjuncts(fold.where) if fold.where else ()), *(t for arg in fold.args for t in masks(arg))]


def positive_by(scalars: Scalars) -> IsPositive:
    return lambda node: is_positive_constant(node.source.node if isinstance(node, Scalar) else node, scalars)


def rescaled_sums_in(nest: Nest, scalars: Scalars) -> list[Rescaled]:
    late = [node for node in nest.nodes if isinstance(node, Field) and nest.is_outer(node.fold)]
    found = []
    for fold in (fold for stage in nest.stages[1:] for fold in stage if fold.is_builtin("sum")):
        weight = repairable(fold.args, late, positive_by(scalars))
        if not weight or (fold.where and nest.levels[fold.where]):
            continue
        (peak,) = weight.reference.children
        is_own = isinstance(peak, Fold) and (peak.args, peak.loops) == ((weight.score,), fold.loops)
        if isinstance(peak, Fold) and is_own and peak.is_builtin("max") and not peak.where:
            found.append(Rescaled(fold, peak, weight))
    return found


def assuming(
    tests: Collection[Node], roots: Iterable[Node], whole: Collection[Node] = ()
) -> dict[Node, Node]:
    """What each value is where these tests hold. Reads keep their guards, and `whole` is left as it is."""

    def change(old: Node, node: Node) -> Node:
        if old in tests:
            return TRUE
        if apply("logical_not", BOOL, old) in tests if old.dtype is BOOL else False:
            return apply("logical_not", BOOL, TRUE)
        if isinstance(node, Cast):
            return cast(node.value, node.to) if node is not old else node
        return apply(node.function.name, node.dtype, *node.args) if isinstance(node, Apply) else node

    return rewrite(roots, change, lambda node: node in whole or isinstance(node, Read | Field))


def with_online_sums(nest: Nest, scalars: Scalars) -> Nest:
    groups = defaultdict[tuple[Fold, Node], list[Rescaled]](list)
    for own in rescaled_sums_in(nest, scalars):
        # A sum that left out an infinite score of its own accord would be no NaN.
        if {*own.masks} <= {*own.hiding} and own.fold.reducer.fields[0].dtype is own.weight.node.dtype:
            groups[own.peak, own.weight.rate].append(own)
    if not groups:
        return nest
    merged = _merged(next(iter(groups.values())))
    return with_online_sums(nest.rewritten(merged.get, merged.__contains__), scalars)


def _merged(sums: list[Rescaled]) -> dict[Node, Node]:
    """The fields of one fold, for the maximum and for each sum."""
    first, *others = sums
    weight, loops, dtype = first.weight, first.fold.loops, first.weight.node.dtype
    factors = [_other_factors(own) for own in sums]
    if not (others or factors[0] or weight.scales or first.masks) and is_call(weight.node, "exp"):
        fold = Fold(BOOL, builtin("logsumexp", (dtype,), dtype), loops, (weight.score,))
    else:
        reducer = rescaled_sums(tuple(map(bool, factors)), dtype, weight.rate)
        where = all_of(first.hiding) if first.hiding else None
        score = assuming(first.hiding, [weight.score])[weight.score]
        fold = Fold(BOOL, reducer, loops, (score, *filter(None, factors)), where)
    peak, *totals = (field(fold, slot.name) for slot in fold.reducer.fields)
    is_finite, merged = apply("isfinite", BOOL, peak), {weight.reference: peak}
    for own, total in zip(sums, totals, strict=True):
        merged[finished(own.fold)] = (
            own.or_nan(total, apply("logical_not", BOOL, is_finite))
            if own.masks
            else apply("where", dtype, is_finite, total, constant(math.nan, dtype))
        )
    return merged


def _other_factors(own: Rescaled) -> Node | None:
    """The product of all in a term but its exponential, where its score is not hidden."""
    exponential, one = own.weight.node, constant(1, own.weight.node.dtype)

    def change(old: Node, node: Node) -> Node:
        if old is exponential or (isinstance(node, Cast) and node.value is one):
            return one
        if is_call(node, "multiply") and one in node.children:
            return node.children[node.children[0] is one]
        return node

    shown = assuming(own.hiding, own.fold.args, {exponential})
    term = reduce(lambda a, b: apply("multiply", one.dtype, a, b), map(shown.__getitem__, own.fold.args))
    rest = rewrite([term], change, lambda node: node is exponential or isinstance(node, Read | Field))[term]
    return None if rest is one else rest
