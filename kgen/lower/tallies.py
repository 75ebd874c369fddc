"""Lowers a group of scatters to two nests. One adds the entries to cells, and the other takes the totals.

for n in 1000000:  cells[index[n]] += x[n] if index[n] >= 0 and index[n] < size(b)
for b in 1024:     y[b] = base[b] + cells[b]
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import BOOL, INT64, UINT64
from kgen.ir.bounds import all_of
from kgen.ir.cells import FLAG, Cell, cells_of
from kgen.ir.nodes import TRUE, Node, RowOp, Scatter, Size, apply, constant, walk
from kgen.lower.inline import Binding, Inliner
from kgen.lower.nest import (
    Buffer,
    Cells,
    Deposit,
    Nest,
    Read,
    Total,
    dense_strides,
    position,
    where_of,
)

CELL_BUFFER = Buffer("bin cells", UINT64)


class Tallier(Inliner):
    """Lowers each scatter to the totals of cells, and notes what is to be deposited in them."""

    def nests(self, finishing: Callable[[Inliner], Nest]) -> list[Nest]:
        """`finishing` makes the nest of the group's stores."""
        scatters = [node for node in self.program.nodes if isinstance(node, Scatter)]
        lead = scatters[0]
        kept = [axis for axis in self.program.axes if axis in lead.kept]
        self._entry = self.identity({*lead.over}.union(*(node.kept for node in scatters)))
        operands = [self.lower(child, self._entry) for node in scatters for child in node.children]
        entries, bins = self.loops(lead.over), self.loops(lead.bins)
        inner = self._inside_entries(operands, self.loops(kept), entries)
        outer = tuple(loop for loop in self.loops(kept) if loop not in inner)
        order = [*outer, *bins, *inner]
        strides = dict(zip(order, dense_strides(self.extents[loop] for loop in order), strict=True))
        self._result = position(0, strides.items())
        self._first = position(0, ((loop, strides[loop]) for loop in (*outer, *inner)))
        self._bin = self._offset_of_bin(lead, strides)
        self._deposits: dict[tuple[object, ...], Deposit] = {}
        self._kinds: list[tuple[Cell, str]] = []
        last = replace(finishing(self), parallel=tuple(order), row=())
        cells = Cells(
            count=last.points(order),
            table=last.points([*bins, *inner]),
            entries=last.points([*entries, *inner]),
            kinds=tuple(cell for cell, _ in self._kinds),
            names=tuple(name for _, name in self._kinds),
        )
        deposits = tuple(self._deposits.values())
        first = Nest(self.extents, (*outer, *entries, *inner), (), deposits, self.labels, cells=cells)
        return [first, replace(last, cells=cells)]

    def _inside_entries(
        self, operands: Sequence[Node], kept: Sequence[str], entries: Sequence[str]
    ) -> tuple[str, ...]:
        """The kept loops that lie inside the entries in the largest operand. So they do among the cells."""
        nest = Nest(self.extents, (), (), tuple(operands), {})
        reads = [node for node in walk(operands) if isinstance(node, Read)]
        at = where_of(max(reads, key=nest.footprint)) if reads else position(0)
        apart = [abs(at.stride(loop)) for loop in entries if loop in at.axes]
        inside = (loop for loop in kept if loop in at.axes and all(abs(at.stride(loop)) < s for s in apart))
        return tuple(sorted(inside, key=lambda loop: -abs(at.stride(loop))))

    def _offset_of_bin(self, node: Scatter, strides: Mapping[str, int]) -> tuple[Node, list[Node]]:
        """With the tests that keep it among the cells."""
        terms, tests = list[Node](), list[Node]()
        for axis, expression in zip(node.bins, node.indices, strict=True):
            index = self.lower(expression, self._entry)
            low, high = self.ranges(index)
            tests += [apply("greater_equal", BOOL, index, constant(0))] * (low < 0)
            if high >= self.shapes.sizes[axis]:
                tests.append(apply("less", BOOL, index, self.lower(Size(INT64, axis), {})))
            for stride in (strides[loop] for loop in self.loops([axis])[-1:]):
                terms.append(index if stride == 1 else apply("multiply", INT64, index, position(stride)))
        return reduce(lambda a, b: apply("add", INT64, a, b), terms), tests

    def _reduce(self, node: RowOp, bindings: Mapping[str, Binding]) -> Node:
        if not isinstance(node, Scatter):
            return super()._reduce(node, bindings)
        dtype, x = node.dtype, self.lower(node.args[0], self._entry)
        empty = node.empty and self.lower(node.empty, {})
        cell, *flags = cells_of(node, self.ranges(x))
        turned = _reversed if node.how in ("min", "all") else lambda value: value
        if dtype is BOOL:
            found = turned(self._any(node, turned(x)))
        else:
            fill = turned(empty) if empty and dtype.is_float else None
            found = turned(Total(dtype, self._result, self._deposited(node, cell, turned(x)), fill))
        return apply("where", dtype, self._any(node, TRUE), found, empty) if empty and flags else found

    def _any(self, node: Scatter, truth: Node) -> Node:
        number = self._deposited(node, FLAG, constant(1), truth)
        return apply("greater", BOOL, Total(INT64, self._result, number), constant(0))

    def _deposited(self, node: Scatter, cell: Cell, value: Node, mask: Node = TRUE) -> int:
        """The number of the cells that take this value."""
        offset, tests = self._bin
        guard = all_of([*tests, self.lower(node.where or TRUE, self._entry), mask])
        # Taking a total clears it, so two results that differ only in `empty=` cannot share their cells.
        key = cell, value, guard, node.empty if cell.dtype.is_float else None
        if key not in self._deposits:
            place = CELL_BUFFER, self._first, value, offset, None if guard is TRUE else guard
            self._deposits[key] = Deposit(value.dtype, *place, cell.how, len(self._deposits))
            self._kinds.append((cell, self.program.labels.get(node, node.name)))
        return self._deposits[key].number


def _reversed(value: Node) -> Node:
    """In the opposite order, so that a minimum is a maximum."""
    name = "logical_not" if value.dtype is BOOL else "negative" if value.dtype.is_float else "invert"
    return apply(name, value.dtype, value)
