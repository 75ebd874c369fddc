"""Cheaper forms of the comparisons that are made at every point of a row."""

from dataclasses import replace

from kgen.dtypes import BOOL, INT32, INT64
from kgen.ir.nodes import Apply, Node, apply, constant, is_call, is_zero
from kgen.ir.ranges import within
from kgen.ir.scalars import Scalars
from kgen.lower.nest import Nest
from kgen.lower.ranges import Ranges


def clamp_compared(nest: Nest, scalars: Scalars) -> Nest:
    """In `k == label`, clamps the row's own value to int32. It compares as before with anything inside."""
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


def join_range_tests(nest: Nest, scalars: Scalars) -> Nest:
    """`index >= 0 and index < end` is one comparison of unsigned numbers."""
    ranges = Ranges(nest.extents, scalars)

    def change(_: Node, node: Node) -> Node:
        if not is_call(node, "logical_and"):
            return node
        low, high = node.children
        if not (is_call(low, "greater_equal") and is_call(high, "less") and is_zero(low.children[1])):
            return node
        index, end = high.children
        is_range = index is low.children[0] and index.dtype is INT64 and ranges(end)[0] >= 0
        return apply("in_range", BOOL, index, end) if is_range else node

    return nest.rewritten(change)
