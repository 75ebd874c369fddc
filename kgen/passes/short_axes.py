"""Writes out a reduction's short axes where that lets it share its loop with a sibling.

sum(x * w, over=k) / sum(w, over=(k, part))
sum(x * w, over=k) / sum(w.at(part=0) + w.at(part=1), over=k)
"""

from dataclasses import replace
from functools import reduce

from kgen.ir.nodes import At, Input, Node, Reduce, RowOp, apply, constant, walk
from kgen.ir.program import Program
from kgen.passes.costs import Costs

_COMBINES = {"sum": "add", "min": "minimum", "max": "maximum", "any": "logical_or", "all": "logical_and"}


def unroll_short_axes(program: Program, costs: Costs) -> Program:
    siblings, spanning = [node for node in program.nodes if isinstance(node, Reduce)], costs.shapes.spanning

    def short_axis(node: Reduce) -> str | None:
        below = walk(node.args)
        if node.where or node.how not in _COMBINES or any(isinstance(n, RowOp) for n in below):
            return None
        for axis in node.over:
            rest, lengths = spanning(node.over) - {axis}, costs.shapes.lengths[axis]
            is_short = len(lengths) == 1 and 1 < lengths[0] <= costs.target.repeated_points
            form = (rest, spanning(node.axes) | {axis})
            for other in siblings if is_short and rest else ():
                if (spanning(other.over), spanning(other.axes)) == form and any(
                    isinstance(n, Input) and n in below for n in walk(other.args)
                ):
                    return axis
        return None

    def change(_: Node, node: Node) -> Node:
        if not (isinstance(node, Reduce) and len(node.over) > 1 and (axis := short_axis(node))):
            return node
        x = node.args[0]
        parts: list[Node] = [At(x.dtype, x, (axis,), (constant(i),), None) for i in range(costs.size([axis]))]
        combined = reduce(lambda a, b: apply(_COMBINES[node.name], x.dtype, a, b), parts)
        return replace(node, args=(combined,), over=tuple(a for a in node.over if a != axis))

    return program.rewritten(change) if len(siblings) > 1 else program
