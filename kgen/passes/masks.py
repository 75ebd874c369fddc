"""Moves a mask that is spelt as a value into the reduction's own `where=`.

    sum(where(keep, x, 0), over=k) + sum(keep * y, over=k) + max(where(keep, z, -inf), over=k)
    sum(x, over=k, where=keep) + sum(y, over=k, where=keep) + max(z, over=k, where=keep, empty=-inf)

A matrix product keeps a mask that is one of its factors, since tensor cores can multiply that.
"""

import math
from dataclasses import replace

from kgen.dtypes import BOOL
from kgen.ir.nodes import Const, Node, Reduce, apply, is_call
from kgen.ir.products import is_indicator, terms_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs

_IDENTITIES = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


def gather_masks(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        while isinstance(node, Reduce) and costs.size(node.over) and (masked := _with_mask_moved(node)):
            node = masked
        return node

    return program.rewritten(change)


def _with_mask_moved(node: Reduce) -> Reduce | None:
    value = node.args[0]
    if not isinstance(node.how, str) or node.how not in _IDENTITIES:
        return None

    def masked(keep: Node, kept: Node, empty: Node | None = None) -> Reduce:
        where = apply("logical_and", BOOL, node.where, keep) if node.where else keep
        return replace(node, args=(kept,), where=where, empty=empty)

    if is_call(value, "where"):
        keep, yes, no = value.children
        for mask, kept, fill in ((keep, yes, no), (apply("logical_not", BOOL, keep), no, yes)):
            if not (isinstance(fill, Const) and fill.value == _IDENTITIES[node.how]):
                continue
            if node.how not in ("min", "max"):
                return masked(mask, kept)
            # With another `empty`, selecting nothing differs from selecting only the identity.
            if node.where is None or node.empty is fill:
                return masked(mask, kept, fill)
    if node.how == "sum" and is_call(value, "multiply") and not terms_of(node):
        for indicator, kept in (value.children, value.children[::-1]):
            if is_indicator(indicator):
                return masked(indicator.children[0], kept)
    return None
