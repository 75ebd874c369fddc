"""Follows which element an extreme or a median has picked.

A value is the same wherever it is used. So `x == max(x, over=k)` holds for the largest element, though the
intervals alone allow the two sides to differ. The gradient of an extreme is made of such tests.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from kgen.dtypes import Array
from kgen.ir.nodes import Apply, At, Node, Ordering, Reduce, is_call, walk
from kgen.verify.grid import Grid
from kgen.verify.intervals import Interval, point, select

_UNKNOWN = -1


def _picks(node: Node) -> bool:
    return isinstance(node, Reduce | Ordering) and node.how in ("min", "max", "median")


def _moves(node: Node) -> bool:
    return isinstance(node, At) or is_call(node, "where")


@dataclass
class Picks:
    grid: Grid
    values: Mapping[Node, Interval]
    # For each element of a value, a number that only the very same element has.
    _numbers: dict[Node, Array] = field(default_factory=dict)
    _count: int = 0

    def decided(self, test: Apply, found: Interval) -> Interval:
        """A comparison's bounds, where it may compare an element with itself."""
        if found.is_point.all() or not any(map(_picks, walk(test.args, lambda node: not _moves(node)))):
            return found
        a, b = map(self._numbered, test.args)
        is_same = (a == b) & (a != _UNKNOWN) & ~self.values[test.args[0]].maybe_nan
        return select(is_same, point(np.asarray(test.function.numpy(0, 0))), found)

    def _numbered(self, node: Node) -> Array:
        if node not in self._numbers:
            self._numbers[node] = self._followed(node)
        return self._numbers[node]

    def _followed(self, node: Node) -> Array:
        grid = self.grid
        if isinstance(node, Reduce | Ordering) and _picks(node) and node.args[0].dtype is node.dtype:
            return self._picked(node)
        if is_call(node, "where"):
            test, (a, b) = self.values[node.children[0]], map(self._numbered, node.children[1:])
            return np.where(test.is_point, np.where(test.low, a, b), _UNKNOWN)
        if isinstance(node, At):
            spans = [self.values[index] for index in node.indices]
            indices = grid.moved(node, [span.low for span in spans])
            is_sure = reduce(np.logical_and, (span.is_point for span in spans), grid.inside(indices))
            return np.where(is_sure, grid.take(self._numbered(node.value), indices), _UNKNOWN)
        shape, first = grid.shape(node.axes), self._count
        self._count += math.prod(shape)
        return np.arange(first, self._count).reshape(shape)

    def _picked(self, node: Reduce | Ordering) -> Array:
        """The result is one of the elements, so it is known if only one can have its value."""

        def rows(values: Array) -> Array:
            return self.grid.rows_of(node, values)

        x, result = self.values[node.args[0]].map(rows), self.values[node]
        mask = (self.values[node.where] if node.where else point(self.grid.scalar(np.array(True)))).map(rows)
        fits = mask.high & (x.low <= result.high[..., None]) & (x.high >= result.low[..., None])
        numbers, count = rows(self._numbered(node.args[0])), mask.low.sum(-1)
        first = np.min(numbers, -1, where=fits, initial=self._count)
        is_sure = (
            (first == np.max(numbers, -1, where=fits, initial=_UNKNOWN)) & ~result.maybe_nan & (count > 0)
        )
        if node.how == "median":
            is_sure &= (count % 2 == 1) & mask.is_point.all(-1)
        return np.where(is_sure, first, _UNKNOWN)
