"""Chooses how each scatter is done."""

from kgen.ir.nodes import Node, Scatter
from kgen.ir.program import Program
from kgen.passes.costs import Costs
from kgen.passes.grouping import grouped, grouping_cycles, with_sorted_axes

# The instructions that test one entry for one result.
_MASKING = 4


def choose_scatter_methods(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        if not isinstance(node, Scatter):
            return node
        masking = costs.computing(_MASKING * costs.size(node.axes.union(node.over)))
        sorts = grouping_cycles(node, costs) < masking * costs.target.grouping_loss
        return grouped(node, costs) if sorts else node.as_mask()

    if not any(isinstance(node, Scatter) for node in program.nodes):
        return program
    return with_sorted_axes(program.rewritten(change))
