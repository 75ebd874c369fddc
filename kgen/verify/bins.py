"""Lets the evaluator and the bounds take a large scatter in memory that grows with entries plus bins.

Each bin's entries become a row of their own. Rows of about one length make a batch, so little is padding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kgen.dtypes import INT64, Array
from kgen.ir.bounds import all_of
from kgen.ir.nodes import TRUE, Index, Node, Reduce, Scatter, conjuncts, constant, is_call, is_zero
from kgen.ir.products import is_indicator, terms_of
from kgen.ir.shapes import Shapes
from kgen.verify.grid import Grid

# Up to this many pairs of an entry and a result, a mask is evaluated just as it is written.
_MOST_MASKED = 2**24


def as_written_scatter(node: Node, shapes: Shapes) -> Node:
    """A large reduction as a scatter, if its mask plainly says `index == b`, and nothing else names `b`."""
    if (
        not isinstance(node, Reduce)
        or math.prod(shapes.sizes[a] for a in {*node.axes, *node.over}) <= _MOST_MASKED
    ):
        return node
    x, tests = node.args[0], conjuncts(node.where) if node.where else []
    if node.how == "sum" and (masked := _mask_and_value(x)):
        x, tests = masked[1], tests + conjuncts(masked[0])
    places = {
        place.axis: (index, test)
        for test in tests
        if is_call(test, "equal")
        for place, index in (test.children, test.children[::-1])
        if isinstance(place, Index) and place.axis in node.axes and index.axes & {*node.over}
    }
    rest = all_of(test for test in tests if test not in [used for _, used in places.values()])
    args, indices = (x, *node.args[1:]), tuple(index for index, _ in places.values())
    is_product = terms_of(Reduce(node.dtype, node.how, args, node.over))
    if not places or is_product or any(part.axes & {*places} for part in (*args, *indices, rest)):
        return node
    where = None if rest is TRUE else rest
    return Scatter(
        node.dtype, node.how, args, node.over, where, node.empty, node.ddof, tuple(places), indices
    )


def _mask_and_value(term: Node) -> tuple[Node, Node] | None:
    if is_indicator(term):
        return term.children[0], constant(1, term.dtype)
    if is_call(term, "where") and is_zero(term.children[2]):
        return term.children[0], term.children[1]
    pairs = (term.children, term.children[::-1]) if is_call(term, "multiply") else ()
    return next(((mask.children[0], value) for mask, value in pairs if is_indicator(mask)), None)


@dataclass(frozen=True)
class Batch:
    """Bins with about as many entries each. The empty ones share one row."""

    results: Array
    # For each row: the row of the operands that it comes from, its entries there, and which are no padding.
    sources: Array
    entries: Array
    present: Array

    def rows(self, operand: Array) -> Array:
        return np.asarray(operand.reshape(-1, operand.shape[-1])[self.sources[:, None], self.entries])

    def positions(self, found: Array) -> Array:
        """Indices within these rows, as indices among all the entries."""
        found = found.reshape(-1, 1)
        inside = np.take_along_axis(self.entries, np.clip(found, 0, self.entries.shape[-1] - 1), -1)
        return np.asarray(inside[:, 0])


@dataclass(frozen=True)
class Bins:
    grid: Grid
    node: Scatter
    indices: Sequence[Array]

    @property
    def count(self) -> int:
        return len(self.grid.ranks(self.node))

    def batches(self) -> Iterator[Batch]:
        grid, node = self.grid, self.node
        flat, inside = np.zeros((), INT64.numpy), grid.inside(dict(zip(node.bins, self.indices, strict=True)))
        for axis, index in zip(node.bins, self.indices, strict=True):
            flat = flat * grid.shapes.sizes[axis] + np.where(inside, index, 0)
        flat, inside = (grid.rows_of(node, np.asarray(value)) for value in (flat, inside))
        sources, entries = np.nonzero(inside.reshape(-1, flat.shape[-1]))
        keys = sources * self.count + flat.reshape(-1, flat.shape[-1])[sources, entries]
        entries = np.append(entries[np.argsort(keys, stable=True)], 0)
        counts = np.bincount(keys, minlength=math.prod(flat.shape[:-1]) * self.count)
        starts, sizes = np.cumsum(counts) - counts, np.frexp(counts)[1]
        for size in np.unique(sizes):
            results = np.flatnonzero(sizes == size)
            own = results if size else results[:1]
            steps = np.arange(max(counts[own].max(), 1))
            places = starts[own, None] + np.clip(steps, 0, np.maximum(counts[own, None] - 1, 0))
            yield Batch(results, own // self.count, entries[places], steps < counts[own, None])

    def joined(self, batches: Sequence[Batch], parts: Sequence[Array]) -> Array:
        """The batches' results as rows along the bins."""
        shape = (*self.grid.shape(self.node.kept), self.count)
        whole = np.empty(math.prod(shape), np.result_type(*parts))
        for batch, part in zip(batches, parts, strict=True):
            whole[batch.results] = part.reshape(-1)
        return whole.reshape(shape)
