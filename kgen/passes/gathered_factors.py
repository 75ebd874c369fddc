"""Makes a grouped product of one in which each row gathers a matrix of its own, so that rows share tiles.

sum(x * w.at(e=owner, outside='edge'), over=k)
sum(x * w, over=(e, k), where=e == clip(owner, 0, size(e) - 1))
"""

from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.ir.bounds import all_of
from kgen.ir.nodes import (
    At,
    Index,
    Input,
    Node,
    Reduce,
    Size,
    apply,
    constant,
    is_call,
    operands_of,
    substitute,
    walk,
)
from kgen.ir.products import axes_of, terms_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def group_gathered_factors(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.how == "sum" and is_call(node.args[0], "multiply")):
            return node
        factors = operands_of(node.args[0], "multiply")
        gathers = (f for f in factors if isinstance(f, At) and _is_for_each_row(costs, node, f, factors))
        return next((_grouped(node, gather) for gather in gathers), node)

    is_wanted = not costs.target.is_cpu and any(isinstance(node, At) for node in program.nodes)
    return program.rewritten(change) if is_wanted else program


def _is_for_each_row(costs: Costs, node: Reduce, gather: At, factors: list[Node]) -> bool:
    """Whether it leaves the sum a batch of matrices by vectors, which tiles could not take as it stands."""
    (axis, *more), index, outside = gather.along, gather.indices[0], gather.outside
    if more or index.dtype is not INT64 or not isinstance(gather.value, Input):
        return False
    over, others = {*node.over}, axes_of(factor for factor in factors if factor is not gather)
    steps, least = walk([index]), costs.target.product_side
    return (
        (outside == "edge" or (isinstance(outside, Node) and outside.uniform))
        and any(isinstance(step, Input) for step in steps)
        # An index for each block of rows picks a whole matrix for those.
        and not any(is_call(step, "floor_divide") for step in steps)
        and axis not in node.axes | over
        and index.axes <= others - over - gather.value.axes
        and over <= others & gather.value.axes
        and costs.size(others - gather.axes) < least
        and costs.size([axis]) > 1
        and min(map(costs.size, (index.axes, gather.axes - others, over))) >= least
    )


def _grouped(node: Reduce, gather: At) -> Node:
    (axis,), (index,), outside = gather.along, gather.indices, gather.outside
    last = apply("subtract", INT64, Size(INT64, axis), constant(1))
    nearest = apply("minimum", INT64, apply("maximum", INT64, index, constant(0)), last)

    def with_factor(value: Node) -> Reduce:
        return replace(node, args=(substitute(node.args[0], {gather: value}),))

    own = apply("equal", BOOL, Index(INT64, axis), index if isinstance(outside, Node) else nearest)
    where = all_of(filter(None, (node.where, own)))
    inside = replace(with_factor(gather.value), over=(axis, *node.over), where=where)
    # As it was written it is no matrix product, so its factors may not be regrouped.
    if [(len(term.factors), term.divisors, term.absorbed) for term in terms_of(inside)] != [(2, (), ())]:
        return node
    if not isinstance(outside, Node):
        return inside
    return apply("where", node.dtype, apply("equal", BOOL, index, nearest), inside, with_factor(outside))
