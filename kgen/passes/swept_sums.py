"""Takes a sum of a sweep's scores along each row first, so that the sweep can do it and store none of them.

grad_slope = dot(sum(grad_s, over=b), j - i, over=(i, j))
grad_slope = sum(dot(grad_s, j - i, over=j), over=(b, i))
"""

from dataclasses import replace
from typing import TypeGuard

from kgen.ir.bounds import all_of
from kgen.ir.nodes import Node, Reduce, is_call, pointwise_parts
from kgen.ir.products import axes_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs
from kgen.passes.forms import Result
from kgen.passes.sweeps import roles_of, sweep_for


def sum_rows_in_sweeps(program: Program, costs: Costs) -> Program:
    sums = [node for node in program.nodes if _is_sum(node) and node.over[1:]]
    seconds = (node for node in program.nodes if sums and roles_of(costs, {}, node))
    results = (Result(None, node.dtype, tuple(node.axes), node) for node in seconds)
    sweeps = [sweep for result in results if (sweep := sweep_for(costs, {}, [result], 0))]

    def change(old: Node, node: Node) -> Node:
        if old not in sums:
            return node
        assert _is_sum(old) and _is_sum(node)
        whole, spanning = _absorbed(old), costs.shapes.spanning
        below = pointwise_parts(whole.args)
        for sweep in sweeps:
            columns, over = sweep.roles.columns, spanning(whole.over)
            is_of_pairs = over | spanning(whole.axes) == columns | sweep.roles.kept
            if is_of_pairs and columns < over and not sweep.firsts.keys().isdisjoint(below):
                along = tuple(
                    axis for axis in program.axes if axis in whole.over and axis not in sweep.roles.kept
                )
                rows = replace(_absorbed(node), over=along)
                return Reduce(
                    node.dtype, "sum", (rows,), tuple(a for a in program.axes if a in over - columns)
                )
        return node

    return program.rewritten(change) if sweeps else program


def _is_sum(node: Node) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.how in ("sum", "dot") and node.dtype.is_float


def _absorbed(total: Reduce) -> Reduce:
    """With the axes and the mask of a factor that is a plain sum itself."""
    is_product = total.how == "sum" and is_call(total.args[0], "multiply")
    factors = total.args[0].children if is_product else total.args
    for place, inner in enumerate(factors):
        if not (_is_sum(inner) and inner.how == "sum"):
            continue
        others = [*factors[:place], *factors[place + 1 :], *filter(None, [total.where])]
        if axes_of(others).union(total.over).isdisjoint(inner.over):
            masks = [*filter(None, (total.where, inner.where))]
            return replace(
                total,
                how="dot" if factors[1:] else "sum",
                args=(*factors[:place], inner.args[0], *factors[place + 1 :]),
                over=total.over + inner.over,
                where=all_of(masks) if masks else None,
            )
    return total
