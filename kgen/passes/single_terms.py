"""Reads the one term that a mask of indices picks from a short axis, as in the gradient of a `stack`.

where(any(True, over=pair, where=pair < 1), sum(g, over=pair, where=pair < 1), 0)
g.at(pair=0) + 0
"""

import numpy as np

from kgen.dtypes import BOOL
from kgen.ir.nodes import TRUE, Apply, At, Const, Index, Node, Reduce, apply, constant, walk
from kgen.ir.products import terms_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def read_single_terms(program: Program, costs: Costs) -> Program:
    def selected(node: Reduce) -> list[int] | None:
        if not (node.where and len(node.over) == 1 and node.where.axes == {*node.over}):
            return None
        (axis,) = node.over
        is_fixed = all(isinstance(part, Apply | Const | Index) for part in walk([node.where]))
        if (
            not is_fixed
            or len(costs.shapes.lengths[axis]) != 1
            or costs.size([axis]) > costs.target.short_loop
        ):
            return None
        return np.flatnonzero(
            costs.scalars.array(node.where, {axis: np.arange(int(costs.size([axis])))})
        ).tolist()

    def change(old: Node, node: Node) -> Node:
        if isinstance(node, Apply) and any(isinstance(a, Const) and a not in old.children for a in node.args):
            return apply(node.function.name, node.dtype, *node.args)
        if (
            not isinstance(node, Reduce)
            or node.how not in ("sum", "any")
            or (places := selected(node)) is None
        ):
            return node
        term = node.args[0]
        if node.how == "any":
            return constant(bool(places), BOOL) if term is TRUE else node
        # A product's factors are yet to be put in order, which only a sum's are.
        if (
            len(places) != 1
            or term.dtype is not node.dtype
            or term.axes.isdisjoint(node.over)
            or terms_of(node)
        ):
            return node
        # A sum makes -0 positive.
        only = At(node.dtype, term, node.over, (constant(places[0]),), None)
        return apply("add", node.dtype, only, constant(0, node.dtype))

    return program.rewritten(change)
