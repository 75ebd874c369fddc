"""Turns each sum of products into `dot`s of two factors, with all that they can do without outside.

sum(a * 0.125 * b * g, over=k)
dot(a * g, b, over=k) * 0.125
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import BOOL, DType
from kgen.ir.nodes import Node, Reduce, apply, cast, constant, walk
from kgen.ir.products import Term, axes_of, count_of, has_matrix_product, is_indicator, terms_of
from kgen.ir.program import Program
from kgen.passes.canonical import in_order
from kgen.passes.chains import cheapest_chain, times
from kgen.passes.costs import Costs
from kgen.passes.factor_masks import selects_any, skipping_tests


def normalise_contractions(program: Program, costs: Costs) -> Program:
    # A sum that is absorbed into another is never rewritten, so each is taken apart as it first stood.
    new: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node:
        terms = terms_of(old) if isinstance(old, Reduce) and old.how == "sum" else []
        absorbed = {inner for term in terms for inner in term.absorbed}
        if absorbed and (
            absorbed & needed_beside(old)
            or any(map(_weighs_a_product, absorbed))
            or any(map(_is_spread_by_its_mask, terms))
        ):
            terms = terms_of(old, absorbs=False)
        if terms and all(costs.size(term.over) for term in terms):
            node = _total(program, costs, [_mapped(term, latest) for term in terms], old.dtype)
        new[old] = node
        return node

    def needed_beside(total: Node) -> set[Node]:
        return {*walk((output.value for output in program.outputs.values()), lambda node: node is total)}

    def latest(node: Node) -> Node:
        return new.get(node) or node.with_children(latest)

    return program.rewritten(change)


def _weighs_a_product(total: Node) -> bool:
    """Whether its terms wait for a statistic of a matrix product's rows. A sweep needs those rows whole."""
    assert isinstance(total, Reduce)
    rows = (node for node in walk(total.args) if isinstance(node, Reduce) and node.over == total.over)
    return has_matrix_product(walk(rows))


def _is_spread_by_its_mask(term: Term) -> bool:
    """Whether a mask has an axis that no factor has. An absorbed sum would be repeated along that."""
    return any(mask.axes & {*term.over} and mask.axes - axes_of(term.factors) for mask in term.masks)


def _mapped(term: Term, new: Callable[[Node], Node]) -> Term:
    factors, divisors, masks = (tuple(map(new, part)) for part in (term.factors, term.divisors, term.masks))
    return replace(term, factors=factors, divisors=divisors, masks=masks)


def _total(program: Program, costs: Costs, terms: Sequence[Term], dtype: DType) -> Node:
    values = [(_contracted(program, costs, term, dtype), term.negative) for term in terms]
    added, subtracted = (
        in_order(program, (v for v, minus in values if minus is side)) for side in (False, True)
    )
    total = added.pop(0) if added else apply("negative", dtype, subtracted.pop(0))
    for name, rest in (("add", added), ("subtract", subtracted)):
        for value in rest:
            total = apply(name, dtype, total, value)
    return total


def _contracted(program: Program, costs: Costs, term: Term, dtype: DType) -> Node:
    def split(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Those that vary along the sum, and those that can move out of it."""
        ordered = in_order(program, nodes)
        return [n for n in ordered if n.axes & {*term.over}], [
            n for n in ordered if not n.axes & {*term.over}
        ]

    (factors, scales), (divisors, shares), (masks, guards) = map(
        split, (term.factors, term.divisors, term.masks)
    )
    for divisor in divisors:
        covering = (i for i, factor in enumerate(factors) if divisor.axes <= factor.axes)
        i = min(covering, key=lambda i: (is_indicator(factors[i]), costs.size(factors[i].axes)))
        factors[i] = apply("divide", dtype, factors[i], divisor)
    over = tuple(axis for axis in program.axes if axis in term.over and axis in axes_of([*factors, *masks]))
    if repeats := [axis for axis in term.over if axis not in over]:
        scales.append(cast(count_of(repeats), dtype))
    factors = _merged(factors) or [constant(1, dtype)]

    # Zeros in every factor that a mask's axes meet leave its terms out, even those with an infinity.
    factors, kept_masks = skipping_tests(costs, factors, masks, over)
    unmasked = set(range(len(factors)))
    for mask in [mask for mask in masks if mask not in kept_masks]:
        met = [i for i, factor in enumerate(factors) if factor.axes & mask.axes & {*over}]
        if len(met) > 1 and all(mask.axes <= factors[i].axes for i in met):
            unmasked -= set(met)
            for i in met:
                factors[i] = apply("where", dtype, mask, factors[i], constant(0, dtype))
        else:
            kept_masks.append(mask)
    value = cheapest_chain(program, costs, factors, over, _all(kept_masks))

    uniform = [scale for scale in scales if scale.uniform]
    for scale in [s for s in scales if not s.uniform] + ([reduce(times, uniform)] if uniform else []):
        value = times(value, scale)
    for share in shares:
        value = apply("divide", dtype, value, share)
    if (selected := _all(masks)) and (scales or shares or (unmasked and len(factors) > 2)) and dtype.is_float:
        # A sum that selects nothing is 0, even beside a factor that is infinite.
        guards.append(selects_any(costs, selected, over))
    return apply("where", dtype, guard, value, constant(0, dtype)) if (guard := _all(guards)) else value


def _merged(factors: Sequence[Node]) -> list[Node]:
    """Factors with the same axes, as one. Masks come last, so that they hide whatever the others make."""
    groups: dict[frozenset[str], list[Node]] = {}
    for factor in factors:
        groups.setdefault(factor.axes, []).append(factor)
    return [reduce(times, sorted(group, key=is_indicator)) for group in groups.values()]


def _all(conditions: Sequence[Node]) -> Node | None:
    return reduce(lambda a, b: apply("logical_and", BOOL, a, b), conditions) if conditions else None
