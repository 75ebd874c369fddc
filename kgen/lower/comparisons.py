"""Compares in 32 bits along a row, as in `k == label`, where only the row's own value needs 64."""

from dataclasses import replace

from kgen.dtypes import BOOL, INT32, INT64
from kgen.ir.nodes import Apply, Node, apply, constant
from kgen.ir.ranges import within
from kgen.ir.scalars import Scalars
from kgen.lower.nest import Nest
from kgen.lower.ranges import Ranges


def clamp_compared(nest: Nest, scalars: Scalars) -> Nest:
    """Clamps that value to int32. It then compares as before with anything strictly inside int32."""
    ranges, (low, high) = Ranges(nest.extents, scalars), INT32.limits

    def change(old: Node, node: Node) -> Node:
        operands = [arg for arg in old.children if arg.dtype is INT64]
        if not (isinstance(node, Apply) and node.dtype is BOOL and len(operands) == 2):
            return node
        fixed, moving = sorted(operands, key=nest.along_row)
        if nest.along_row(fixed) or not nest.along_row(moving) or not fixed.axes:
            return node
        if within(ranges(fixed), (low, high)) or not within(ranges(moving), (low + 1, high - 1)):
            return node

        def clamped(value: Node) -> Node:
            return apply("minimum", INT64, apply("maximum", INT64, value, constant(low)), constant(high))

        pairs = zip(old.children, node.args, strict=True)
        return replace(node, args=tuple(clamped(arg) if was is fixed else arg for was, arg in pairs))

    return nest.rewritten(change)
