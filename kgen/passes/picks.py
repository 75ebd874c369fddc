"""Has a pass over a product's row pick out the element that a gather wants, so that no matrix is stored.

logsumexp(z, over=v) - z.at(v=label, outside=nan)
logsumexp(z, over=v) - where(0 <= label < size(v), max(where(v == label, z, -inf), over=v), nan)
"""

import math

from kgen.dtypes import BOOL, INT64
from kgen.ir.bounds import is_inside
from kgen.ir.nodes import At, Index, Node, Reduce, RowOp, apply, constant, walk
from kgen.ir.products import has_matrix_product
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def pick_while_reducing(program: Program, costs: Costs) -> Program:
    def is_row(node: Node) -> bool:
        return isinstance(node, RowOp | At)

    def is_reduced_anyway(at: At) -> bool:
        products = {node for node in walk([at.value], is_row) if is_row(node) and node.axes == at.value.axes}
        rows = (n for n in program.nodes if isinstance(n, Reduce) and (n.over, n.axes) == (at.along, at.axes))
        return has_matrix_product(products) and any(products <= {*walk(row.args, is_row)} for row in rows)

    def change(old: Node, node: Node) -> Node:
        if not (
            isinstance(old, At) and isinstance(node, At) and len(node.along) == 1 and node.dtype.is_float
        ):
            return node
        (axis,), (index,) = node.along, node.indices
        is_one_each = axis in node.value.axes and node.axes == node.value.axes - {axis}
        if not (is_one_each and costs.size([axis]) and is_reduced_anyway(old)) or isinstance(
            node.outside, str
        ):
            return node
        # A maximum keeps every bit of the one element, where a sum would lose the sign of a zero.
        wanted = apply("equal", BOOL, Index(INT64, axis), index)
        only = apply("where", node.dtype, wanted, node.value, constant(-math.inf, node.dtype))
        picked = Reduce(node.dtype, "max", (only,), node.along)
        if node.outside is None:
            return picked
        return apply("where", node.dtype, is_inside(node.along, node.indices), picked, node.outside)

    return program.rewritten(change) if any(isinstance(node, At) for node in program.nodes) else program
