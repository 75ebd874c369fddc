"""Does a scatter by sorting: it orders the entries by bin, and reduces each bin as a ragged row.

    y = max(x, over=n, into=v, at=index, empty=0)

    order = argsort(index, over=n, into=e, where=0 <= index < size(v))
    starts = starts(sort(index, over=n, into=e, where=..., empty=size(v)), over=e, into=edge)
    y = max(x.at(n=order), over=e, where=starts.at(edge=v) <= e < starts.at(edge=v + 1), empty=0)

The sort is stable, so a bin's entries stay in order. That serves any reducer, with repeatable bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.dtypes import BOOL, INT64
from kgen.ir.algebra import ravelled, unravelled
from kgen.ir.bounds import all_of
from kgen.ir.nodes import (
    TRUE,
    At,
    Index,
    Input,
    Node,
    Ordering,
    Reduce,
    RowOp,
    Scatter,
    Size,
    apply,
    conjuncts,
    constant,
    walk,
)
from kgen.ir.orders import MAX_ORDERED
from kgen.ir.products import count_of
from kgen.ir.program import Program
from kgen.ir.shapes import edges_axis, is_derived, sorted_axis
from kgen.passes.costs import Costs, instructions
from kgen.target import SECTOR_BYTES

# What one pass of a sort takes for each entry, and a ragged row for each entry and for each result.
_SORTING, _GATHERING, _FINISHING = 320, 10, 30
_LABELS = {"argsort": "order", "sort": "sorted_bins", "starts": "starts"}


def grouped(scatter: Scatter, costs: Costs) -> Node:
    """The same value with no scatter. The program then needs `with_sorted_axes`."""
    # A mask that varies along the columns would need a sort for each of them.
    tests = conjuncts(scatter.where) if scatter.where else []
    late = [test for test in tests if test.axes & scatter.columns]
    groups = Groups.of(scatter, [test for test in tests if test not in late], costs)
    rows = Reduce(
        scatter.dtype,
        scatter.how,
        tuple(map(groups.gathered, scatter.args)),
        (groups.axis,),
        all_of([groups.in_bin, *map(groups.gathered, late)]),
        constant(-1) if scatter.gives_index else scatter.empty,
        scatter.ddof,
    )
    return groups.at(groups.order, rows, scatter.empty) if scatter.gives_index else rows


def grouping_cycles(scatter: Scatter, costs: Costs) -> float:
    """About how long `grouped` takes."""
    target, batches, columns = costs.target, costs.size(scatter.batches), costs.size(scatter.columns)
    entries, results = batches * costs.size(scatter.over), costs.size(scatter.axes)
    values = walk(scatter.args, lambda node: isinstance(node, RowOp))
    # Each entry's values come from anywhere, and memory then gives two sectors at a time.
    gathered = sum(
        max(columns * node.stored.size, 2 * SECTOR_BYTES) for node in values if isinstance(node, Input)
    )
    work = entries * columns * (_GATHERING + sum(map(instructions, values))) + results * _FINISHING
    moved = entries * gathered + results * scatter.dtype.size
    rows = 2 * target.launch_cycles + max(costs.moving(moved), costs.computing(work))
    return ordering_cycles(costs, batches, costs.size(scatter.over), costs.size(scatter.bins)) + rows


def ordering_cycles(costs: Costs, rows: int, entries: int, bins: int) -> float:
    """To sort each row's entries by bin, and to find where the bins start."""
    target = costs.target
    if entries > MAX_ORDERED:
        return math.inf
    passes = max(-(-(bins - 1).bit_length() // target.radix_bits), 1)
    tiles = entries / (target.threads * target.radix_keys)
    launches = 1 if tiles <= 1 else passes if tiles <= target.recounted_tiles else 2 * passes
    work = rows * (entries * passes * _SORTING + bins * _FINISHING)
    return (launches + 1) * target.launch_cycles + costs.computing(work)


def with_sorted_axes(program: Program) -> Program:
    """With the axes that its `Groups` run along, and names for what they store."""
    made = [n for n in program.nodes if isinstance(n, Ordering) and any(map(is_derived, n.ranks))]
    axes = dict.fromkeys([*program.axes, *(node.ranks[0] for node in made)])
    return replace(program, axes=tuple(axes)).labelled({node: _LABELS[node.name] for node in made})


@dataclass(frozen=True)
class Groups:
    """Entries in the order of their bins."""

    over: tuple[str, ...]
    bins: tuple[str, ...]
    # Each entry's bin, as one number in C order, and whether it has one.
    key: Node
    where: Node
    # The entries' order within a bin, if it is not that of their indices.
    within: Node | None = None

    @classmethod
    def of(cls, scatter: Scatter, tests: Sequence[Node], costs: Costs) -> "Groups":
        """Of the entries that pass the tests, and whose indices are in range."""
        keys, inside = [], list[Node]()
        for axis, index in zip(scatter.bins, scatter.indices, strict=True):
            key, size, (low, high) = index, Size(INT64, axis), costs.widths.range(index)
            # Clamping tells the sort how few bits its keys have.
            if low < 0:
                inside.append(apply("greater_equal", BOOL, index, constant(0)))
                key = integer("maximum", key, constant(0))
            if high >= costs.size([axis]):
                inside.append(apply("less", BOOL, index, size))
                key = integer("minimum", key, integer("subtract", size, constant(1)))
            keys.append(key)
        key = ravelled(zip(scatter.bins, keys, strict=True))
        return cls(scatter.over, scatter.bins, key, all_of([*inside, *tests]))

    @property
    def axis(self) -> str:
        return sorted_axis(self.over)

    @cached_property
    def order(self) -> Node:
        """The flat index of the entry at each place."""
        places = self._sorted("argsort", constant(0))
        return self.at(self.within, places) if self.within else places

    @cached_property
    def keys(self) -> Node:
        """The bin at each place. After the last entry that has one, it is the number of bins."""
        return self._sorted("sort", count_of(self.bins))

    @cached_property
    def bounds(self) -> tuple[Node, Node]:
        """Each bin's first place, and the place after its last."""
        edges = edges_axis(self.bins)
        starts = Ordering(INT64, "starts", (self.keys,), (self.axis,), ranks=(edges,))
        own = ravelled((axis, Index(INT64, axis)) for axis in self.bins)
        start, end = (
            At(INT64, starts, (edges,), (i,), None) for i in (own, integer("add", own, constant(1)))
        )
        return start, end

    @property
    def in_bin(self) -> Node:
        (start, end), place = self.bounds, Index(INT64, self.axis)
        return all_of([apply("greater_equal", BOOL, place, start), apply("less", BOOL, place, end)])

    def gathered(self, value: Node) -> Node:
        """A value of the entries, at each place."""
        return _of_entry(value, self.over, self.order)

    def at(self, value: Node, place: Node, outside: Node | str | None = "edge") -> Node:
        """A value of the places, at one of them."""
        if self.axis not in value.axes and not isinstance(outside, Node):
            return value
        return At(value.dtype, value, (self.axis,), (place,), outside)

    def _sorted(self, how: str, empty: Node) -> Node:
        key, where, over = self.key, self.where, self.over
        if self.within:
            key, where = (_of_entry(value, over, self.within) for value in (key, where))
            over = (self.axis,)
        if where is TRUE:
            return Ordering(INT64, how, (key,), over, ranks=(self.axis,))
        return Ordering(INT64, how, (key,), over, where, empty, (self.axis,))


def integer(name: str, *args: Node) -> Node:
    return apply(name, INT64, *args)


def _of_entry(value: Node, over: Sequence[str], flat: Node) -> Node:
    """A value along these axes, at a flat index of theirs."""
    indices = unravelled(flat, {axis: Size(INT64, axis) for axis in over})
    along = tuple(axis for axis in over if axis in value.axes)
    # The index is always in range, which lowering cannot know. Clamping costs less than a guard.
    return At(value.dtype, value, along, tuple(map(indices.__getitem__, along)), "edge") if along else value
