"""Gives a reduction's mask one form: `where=`, or for an extreme a value that needs no `empty=`.

    sum(where(keep, x, 0), over=k) + sum(keep * y, over=k) + max(z, over=k, where=keep, empty=-inf)
    sum(x, over=k, where=keep) + sum(y, over=k, where=keep) + max(where(keep, z, -inf), over=k)

A matrix product keeps a mask that is one of its factors, since tensor cores can multiply that.
"""

import math
from dataclasses import replace

from kgen.dtypes import BOOL
from kgen.ir.nodes import Const, Node, Reduce, apply, is_call
from kgen.ir.products import is_indicator, terms_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs

_IDENTITIES = {"sum": 0, "prod": 1, "logsumexp": -math.inf}
_EXTREMES = {"max": -math.inf, "min": math.inf}


def gather_masks(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        while isinstance(node, Reduce) and costs.size(node.over) and (masked := _with_mask_moved(node)):
            node = masked
        return node

    return program.rewritten(change)


def _with_mask_moved(node: Reduce) -> Reduce | None:
    value = node.args[0]
    if node.how in _EXTREMES and node.where and node.empty and _is(node.empty, _EXTREMES[node.name]):
        filled = apply("where", node.dtype, node.where, value, node.empty)
        return replace(node, args=(filled,), where=None, empty=None)
    if node.how not in _IDENTITIES:
        return None

    def masked(keep: Node, kept: Node) -> Reduce:
        where = apply("logical_and", BOOL, node.where, keep) if node.where else keep
        return replace(node, args=(kept,), where=where)

    if is_call(value, "where"):
        keep, yes, no = value.children
        for mask, kept, fill in ((keep, yes, no), (apply("logical_not", BOOL, keep), no, yes)):
            if _is(fill, _IDENTITIES[node.name]):
                return masked(mask, kept)
    if node.how == "sum" and not terms_of(node) and (found := _indicator_and_rest(value)):
        return masked(found[0].children[0], found[1])
    return None


def _indicator_and_rest(product: Node) -> tuple[Node, Node] | None:
    """A mask among its factors, however they are bracketed, and the product without it."""
    sides = (product.children, product.children[::-1]) if is_call(product, "multiply") else ()
    for factor, other in sides:
        if is_indicator(factor):
            return factor, other
    for factor, other in sides:
        if factor is not other and (found := _indicator_and_rest(factor)):
            return found[0], apply("multiply", product.dtype, found[1], other)
    return None


def _is(node: Node, number: float) -> bool:
    return isinstance(node, Const) and node.value == number
