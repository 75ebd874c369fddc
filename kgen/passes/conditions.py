"""Decides the conditions on params between two products, where they would be tested for each pair.

    sum(where(cap != 0, tanh(s / cap), s) * v, over=j, where=window == 0 or i - j < window)
    sum(s * v, over=j, where=i - j < window)            if `cap` is 0 and `window` is not

A plan is made for one truth of each such condition. Elsewhere they cost too little to be worth a kernel each.
"""

from dataclasses import replace

from kgen.dtypes import BOOL
from kgen.ir.nodes import TRUE, Apply, Node, Reduce, apply, constant, is_call, walk
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def decide_conditions(program: Program, costs: Costs) -> Program:
    def is_open(node: Node) -> bool:
        return is_call(node, "where", "logical_and", "logical_or") and any(map(_is_known, node.children))

    conditions = {node for node in program.nodes if not node.uniform and is_open(node)}
    chained = [node for node in program.nodes if _sums_products(node)] if conditions else []
    conditions.intersection_update(walk(chained))

    def change(old: Node, node: Node) -> Node:
        if isinstance(node, Reduce) and node.where is TRUE:
            return replace(node, where=None)
        if not isinstance(node, Apply) or (node is old and old not in conditions):
            return node
        known = [
            constant(bool(costs.scalars.integer(arg)), BOOL) if old in conditions and _is_known(arg) else arg
            for arg in node.args
        ]
        return apply(node.function.name, node.dtype, *known)

    return program.rewritten(change) if conditions else program


def _is_known(node: Node) -> bool:
    return node.uniform and node.dtype is BOOL


def _sums_products(node: Node) -> bool:
    """Whether it is a sum whose terms each need a sum of products."""
    if not (isinstance(node, Reduce) and node.how == "sum"):
        return False
    below = (n for n in walk(node.args) if isinstance(n, Reduce) and n.axes & {*node.over})
    return any(n.how == "sum" and is_call(n.args[0], "multiply", "divide") for n in below)
