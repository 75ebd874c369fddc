"""Chooses how each scatter is done: as a mask, by adding its entries to cells, or by sorting them."""

from collections.abc import Callable

from kgen.ir.nodes import Node, Scatter
from kgen.ir.program import Program
from kgen.passes.bounds import sparsity
from kgen.passes.costs import Costs
from kgen.passes.grouping import grouped, grouping_cycles, with_sorted_axes
from kgen.passes.tallies import tally_cycles

# The instructions that test one entry for one result.
_MASKING = 8


def choose_scatter_methods(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        return cheapest_method(node, costs)[1]() if isinstance(node, Scatter) else node

    if not any(isinstance(node, Scatter) for node in program.nodes):
        return program
    return with_sorted_axes(program.rewritten(change))


def cheapest_method(node: Scatter, costs: Costs) -> tuple[float, Callable[[], Node]]:
    """Its cycles, and what it makes of the scatter."""
    mask = node.as_mask()
    # An index such as `n + 1` bounds the entries of each bin.
    pairs = costs.size(node.axes.union(node.over)) * sparsity(costs, mask).share
    methods: list[tuple[float, Callable[[], Node]]] = [
        (costs.computing(_MASKING * pairs), lambda: mask),
        (tally_cycles(node, costs) / costs.target.tally_loss, lambda: node),
        (grouping_cycles(node, costs) / costs.target.grouping_loss, lambda: grouped(node, costs)),
    ]
    return min(methods, key=lambda method: method[0])
