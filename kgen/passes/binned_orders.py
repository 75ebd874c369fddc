"""Finds the median, the mode or the first few of each bin with two sorts, and not with one for each bin.

    y = median(x, over=n, into=v, at=index, empty=0)

sorts the entries by `x` and then, stably, by `index`. Each bin is then a sorted run, and `y` is its middle.
"""

from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.ir.nodes import Index, Node, Ordering, Reduce, Scan, apply, conjuncts, constant
from kgen.ir.orders import median_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs
from kgen.passes.grouping import Groups, integer, with_sorted_axes
from kgen.passes.scatters import as_scatter

# With no more bins than this, an ordering for each is quicker than two sorts that carry indices.
_FEW_BINS = 4


def order_within_bins(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        return (isinstance(node, Ordering) and _binned(program, costs, node)) or node

    if not any(isinstance(node, Ordering) and node.where for node in program.nodes):
        return program
    return with_sorted_axes(program.rewritten(change))


def _binned(program: Program, costs: Costs, node: Ordering) -> Node | None:
    # A whole sort for each bin has as many results as it has keys.
    if node.where is None or node.ranks == node.over:
        return None
    scatter = as_scatter(program, costs, Reduce(node.dtype, node.how, node.args, node.over, node.where))
    if not scatter or costs.size(scatter.bins) <= _FEW_BINS:
        return None
    if costs.size(node.kept.union(node.over)) < costs.target.small_points:
        return None
    groups = Groups.of(scatter, conjuncts(scatter.where) if scatter.where else [], costs)
    by_value = Ordering(
        INT64, "argsort", scatter.args, node.over, None, None, (groups.axis,), node.descending
    )
    groups = replace(groups, within=by_value)
    values, (place, end) = groups.gathered(scatter.args[0]), groups.bounds
    if node.how == "median":
        last = integer("subtract", end, constant(1))
        middles = (integer("right_shift", integer("add", place, i), constant(1)) for i in (last, end))
        lower, upper, greatest = (groups.at(values, i) for i in (*middles, last))
        result = median_of(lower, upper, greatest, node.dtype)
    else:
        if node.ranks:
            place = integer("add", place, Index(INT64, node.ranks[0]))
        chosen = place if node.ranks else _start_of_longest_run(groups, values)
        result = groups.at(groups.order if node.gives_index else values, chosen)
    assert node.empty is not None
    return apply("where", node.dtype, apply("less", BOOL, place, end), result, node.empty)


def _start_of_longest_run(groups: Groups, values: Node) -> Node:
    """Among each bin's runs of equal values, and of those the first."""
    place = Index(INT64, groups.axis)

    def repeats(value: Node) -> Node:
        before = groups.at(value, integer("subtract", place, constant(1)))
        same = apply("equal", BOOL, value, before)
        if not value.dtype.is_float:
            return same
        both_nan = apply("logical_and", BOOL, apply("isnan", BOOL, value), apply("isnan", BOOL, before))
        return apply("logical_or", BOOL, same, both_nan)

    continues = apply("logical_and", BOOL, repeats(groups.keys), repeats(values))
    starts = Scan(INT64, "max", (integer("where", continues, constant(0), place),), (groups.axis,))
    length = integer("subtract", place, starts)
    return groups.at(starts, Reduce(INT64, "argmax", (length,), (groups.axis,), groups.in_bin, constant(0)))
