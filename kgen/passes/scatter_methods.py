"""Chooses how each scatter is done."""

from kgen.ir.nodes import Node, Scatter
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def choose_scatter_methods(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        return node.as_mask() if isinstance(node, Scatter) else node

    return program.rewritten(change) if any(isinstance(n, Scatter) for n in program.nodes) else program
