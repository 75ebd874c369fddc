"""The narrowest dtypes that hold a program's values exactly, in one call."""

import math

from kgen.dtypes import BFLOAT16, FLOAT16, FLOAT32, GROUPS, DType
from kgen.ir.bits import made_of_bits
from kgen.ir.nodes import Cast, Const, Index, Input, Node, RowOp, is_call, walk
from kgen.ir.ranges import Range, choices_of, hull, range_of, within, wrapped
from kgen.ir.scalars import Scalars

_COMMON_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)
# Float8 holds only what comes from float8. Converting to it is slow on the CPU and on older GPUs.
_NARROW_FLOATS = (*GROUPS["float8s"], *_COMMON_FLOATS)
_INTEGERS = sorted(GROUPS["ints"], key=lambda dtype: dtype.size)


class Widths:
    def __init__(self, scalars: Scalars) -> None:
        self.scalars = scalars
        self._ranges: dict[Node, Range] = {}
        self._floats: dict[Node, frozenset[DType]] = {}

    def range(self, root: Node) -> Range:
        """Of an integer or a bool."""
        self._visit(root)
        return self._ranges[root]

    def holders(self, node: Node) -> list[DType]:
        """The dtypes that hold it, narrowest first. The last is its own."""
        self._visit(node)
        if node.dtype.is_int:
            found = [dtype for dtype in _INTEGERS if within(self._ranges[node], dtype.limits)]
        else:
            found = [dtype for dtype in _NARROW_FLOATS if node.dtype.is_float and dtype in self._exact(node)]
        return [*(dtype for dtype in found if dtype.size < node.dtype.size), node.dtype]

    def _visit(self, root: Node) -> None:
        for node in walk([root], lambda node: node.uniform or node in self._ranges):
            if node not in self._ranges:
                self._ranges[node] = node.dtype.limits if node.dtype.is_float else self._range(node)

    def _exact(self, root: Node) -> frozenset[DType]:
        """Only of what was asked about, since each answer for an index is a test of some length."""
        for node in walk(
            [root], lambda node: node.uniform or not node.dtype.is_float or node in self._floats
        ):
            if node not in self._floats and node.dtype.is_float:
                self._floats[node] = self._exact_floats(node)
        return self._floats[root]

    def _range(self, node: Node) -> Range:
        known, sizes = self._ranges, self.scalars.sizes
        if node.uniform:
            return (self.scalars.integer(node),) * 2
        if choices := choices_of(node):
            return hull(*map(known.__getitem__, choices))
        match node:
            case Index():
                return 0, max(sizes[node.axis] - 1, 0)
            case Input():
                return node.stored.limits
            case RowOp():
                count = math.prod(sizes[axis] for axis in node.over)
                if node.how == "starts":
                    return 0, count
                if node.gives_index:
                    return hull((0, max(count - 1, 0)), known[node.empty] if node.empty else (0, 0))
                if node.how not in ("sum", "dot"):
                    return node.dtype.limits
                ends = [count]
                for arg in node.args:
                    ends = [end * own for end in ends for own in known[arg]]
                return wrapped((min(0, *ends), max(0, *ends)), node.dtype)
        return range_of(node, known.__getitem__)

    def _exact_floats(self, node: Node) -> frozenset[DType]:
        match node:
            case Const():
                return frozenset(dtype for dtype in _COMMON_FLOATS if dtype.represents(node.value))
            case Input():
                return _at_least(node.stored)
            case Cast() if node.to.is_narrow_float or node.uniform:
                return _at_least(node.to)
            case Cast() if node.value.dtype.is_float:
                return _at_least(node.to) | self._floats[node.value]
            case Cast():
                span = self._ranges[node.value]
                return _at_least(node.to) | {f for f in _COMMON_FLOATS if within(span, f.exact_integers)}
            case _ if node.uniform:
                return _at_least(node.dtype)
        if made := [dtype for dtype in _NARROW_FLOATS if made_of_bits(node, dtype)]:
            return _at_least(made[0])
        parts = node.children if is_call(node, "abs", "negative") else choices_of(node)
        offered = {dtype for part in parts for dtype in self._floats[part]}
        return _at_least(node.dtype) | {d for d in offered if all(self._holds(d, part) for part in parts)}

    def _holds(self, dtype: DType, node: Node) -> bool:
        return dtype.represents(node.value) if isinstance(node, Const) else dtype in self._floats[node]


class WidthsInAnyCall(Widths):
    def __init__(self) -> None:
        super().__init__(Scalars({}, {}))

    def _range(self, node: Node) -> Range:
        is_of_call = isinstance(node, Index | RowOp) or (node.uniform and not isinstance(node, Const))
        return node.dtype.limits if is_of_call else super()._range(node)


def _at_least(dtype: DType) -> frozenset[DType]:
    return frozenset(f for f in _NARROW_FLOATS if f is dtype or f.size > dtype.size)
