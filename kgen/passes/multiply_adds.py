"""Fuses each product whose one use is an addition into it. No other product may skip its rounding.

a * b + sum(x * y, over=k)
fma(a, b, dot(x, y, over=k))
"""

from dataclasses import replace

from kgen.ir.nodes import Node, Reduce, apply, is_call
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def fuse_multiply_adds(program: Program, _: Costs) -> Program:
    def change(old: Node, node: Node) -> Node:
        def fuses(i: int) -> bool:
            return old.children[i] in program.fusable

        def signed(value: Node) -> Node:
            return apply("negative", node.dtype, value) if is_call(node, "subtract") else value

        if isinstance(node, Reduce) and node.how == "sum" and fuses(0):
            return replace(node, how="dot", args=node.args[0].children)
        if is_call(node, "add", "subtract"):
            left, right = node.children
            if fuses(0):
                return apply("fma", node.dtype, *left.children, signed(right))
            if fuses(1):
                return apply("fma", node.dtype, signed(right.children[0]), right.children[1], left)
        return node

    return program.rewritten(change)
