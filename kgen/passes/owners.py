"""Bounds a sum across ragged rows by the rows that can own each entry, as the gradient of such rows needs.

    sum(g, over=i, where=start <= e < end)
    sum(g, over=i, where=start <= e < end and first <= i < last)

`first` counts the rows that end by `e`, as all before them do, and `last` those that start by `e`, or are
followed by one that does. So offsets that are in order leave one row, and any others still mean the same.
"""

from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.ir.algebra import ONE, ZERO, plus
from kgen.ir.bounds import all_of, solve
from kgen.ir.nodes import TRUE, At, Index, Node, Ordering, Reduce, Scan, Size, apply, pointwise_parts
from kgen.ir.orders import MAX_ORDERED
from kgen.ir.products import is_matrix_product
from kgen.ir.program import Program
from kgen.ir.shapes import edges_axis
from kgen.passes.bounds import bounds_of
from kgen.passes.costs import Costs
from kgen.passes.grouping import with_sorted_axes


def bound_by_owners(program: Program, costs: Costs) -> Program:
    labels: dict[Node, str] = {}

    def change(_: Node, node: Node) -> Node:
        if not (isinstance(node, Reduce) and (found := owners_of(program, costs, node))):
            return node
        row, first, last = found
        labels.update({first: "first_owner", last: "owners_end"})
        inside = apply("greater_equal", BOOL, row, first), apply("less", BOOL, row, last)
        return replace(node, where=all_of([node.where or TRUE, *inside]))

    bounded = program.rewritten(change)
    return with_sorted_axes(bounded).labelled(labels) if labels else program


def owners_of(program: Program, costs: Costs, node: Reduce) -> tuple[Node, Node, Node] | None:
    """The index of the rows, and its bounds."""
    if not node.where or is_fed_by_a_product(node):
        return None
    least, ranges = costs.target.owner_points, costs.widths.range
    long = [a for a in program.axes if a in node.where.axes and least < costs.size([a]) <= MAX_ORDERED]
    for row in (axis for axis in long if axis in node.over and not bounds_of(costs, node, axis)):
        # A deep product skips the rows that a tile has no use for.
        if _is_product(node) and costs.size({*node.over} - {row}) >= costs.target.long_section:
            continue
        for entry in (axis for axis in long if axis not in node.over):
            bounds = solve(node.where, Index(INT64, entry), ranges, {*node.over} - {row})
            if bounds.lower and bounds.upper:
                start, end = bounds.clamped(size := Size(INT64, entry), ranges)
                if row in start.axes and row in end.axes:
                    ends = Scan(INT64, "max", (end,), (row,), None, ZERO)
                    starts = Scan(INT64, "min", (start,), (row,), None, size, reverse=True)
                    first, last = (_up_to(own, row, entry) for own in (ends, starts))
                    return Index(INT64, row), first, last
    return None


def _is_product(node: Node) -> bool:
    return isinstance(node, Reduce) and node.how == "dot" and is_matrix_product(node.args, (), node.over)


def is_fed_by_a_product(node: Reduce) -> bool:
    """Whether it is a matrix product with a factor that is made from another, as in a sweep."""
    if not _is_product(node) or not all(
        factor.axes - other.axes - {*node.over} for factor, other in (node.args, node.args[::-1])
    ):
        return False
    return any(_is_product(part) and part.axes & {*node.over} for part in pointwise_parts(node.args))


def _up_to(rising: Node, row: str, entry: str) -> Node:
    """For each entry, how many of the rows' numbers are no more than its index."""
    below = Ordering(INT64, "starts", (rising,), (row,), ranks=(edges_axis([entry]),))
    return At(INT64, below, below.ranks, (plus(Index(INT64, entry), ONE),), None)
