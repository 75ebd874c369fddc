"""Arrays with one dimension for each of the spec's axes, so that NumPy broadcasts them by name."""

import math
from collections.abc import Sequence

import numpy as np

from kgen.dtypes import Array
from kgen.ir.nodes import At, RowOp, Scan
from kgen.ir.shapes import Dim, Shapes


class Grid:
    def __init__(self, axes: Sequence[str], shapes: Shapes) -> None:
        self.axes, self.shapes = tuple(axes), shapes

    def shape(self, axes: Sequence[str] | frozenset[str]) -> tuple[int, ...]:
        return tuple(self.shapes.sizes[axis] if axis in axes else 1 for axis in self.axes)

    def scalar(self, value: Array) -> Array:
        return value.reshape(self.shape(()))

    def index(self, axis: str) -> Array:
        return np.arange(self.shapes.sizes[axis], dtype=np.int64).reshape(self.shape([axis]))

    def _dims(self, axes: Sequence[str]) -> list[Dim]:
        return [(a, i) for a in self.axes if a in axes for i in range(len(self.shapes.lengths[a]))]

    def _length(self, dim: Dim) -> int:
        return self.shapes.lengths[dim[0]][dim[1]]

    def from_input(self, name: str, array: Array, axes: Sequence[str]) -> Array:
        own, wanted = self.shapes.dims[name], self._dims(axes)
        order = [own.index(dim) for dim in wanted if dim in own] + [
            i for i, dim in enumerate(own) if dim is None
        ]
        array = array.reshape(self.shapes.unmerged(name))
        aligned = array.transpose(order).reshape([self._length(dim) if dim in own else 1 for dim in wanted])
        return np.broadcast_to(aligned, [self._length(dim) for dim in wanted]).reshape(self.shape(axes))

    def to_output(self, name: str, value: Array, axes: Sequence[str]) -> Array:
        dims = self._dims(axes)
        split = np.broadcast_to(value, self.shape(axes)).reshape([self._length(dim) for dim in dims])
        # A gradient has its input's rank, so it may lack dimensions of length 1.
        order = dict.fromkeys([*filter(None, self.shapes.dims[name]), *dims])
        return split.transpose([*map(dims.index, order)]).reshape(self.shapes.of(name))

    def rows(self, value: Array, kept: frozenset[str], over: Sequence[str]) -> Array:
        """The reduced axes as one more dimension at the end, flat and in the order given."""
        whole = np.broadcast_to(value, self.shape(kept | set(over)))
        moved = np.moveaxis(whole, [self.axes.index(axis) for axis in over], range(-len(over), 0))
        return moved.reshape(*self.shape(kept), math.prod(self.shapes.sizes[axis] for axis in over))

    def rows_of(self, node: RowOp, value: Array) -> Array:
        """An operand's rows, in the order that they are visited."""
        rows = self.rows(value, node.kept, node.over)
        rows = rows[..., ::-1] if isinstance(node, Scan) and node.reverse else rows
        # An exclusive scan is an inclusive one of the elements before, after one that is not selected.
        return (
            np.concatenate([np.zeros_like(rows[..., :1]), rows[..., :-1]], -1)
            if isinstance(node, Scan) and node.exclusive
            else rows
        )

    def ranks(self, node: RowOp) -> Array:
        return np.arange(math.prod(self.shapes.sizes[axis] for axis in node.into))

    def from_rows(self, node: RowOp, rows: Array) -> Array:
        """A result with its last dimension turned back into the axes of `into`."""
        if not node.into:
            return rows
        rows = np.broadcast_to(rows, (*self.shape(node.kept), rows.shape[-1]))
        others = [
            length
            for axis, length in zip(self.axes, self.shape(node.kept), strict=True)
            if axis not in node.into
        ]
        visited = rows[..., ::-1] if isinstance(node, Scan) and node.reverse else rows
        split = visited.reshape([*others, *(self.shapes.sizes[axis] for axis in node.into)])
        return np.moveaxis(split, range(-len(node.into), 0), [self.axes.index(axis) for axis in node.into])

    def take(self, value: Array, indices: dict[str, Array]) -> Array:
        """`value` at other indices, all at once. Those out of range are clipped, or give zero if all are."""
        if any(self.shapes.sizes[axis] == 0 for axis in indices):
            shape = [
                1 if axis in indices else length for axis, length in zip(self.axes, value.shape, strict=True)
            ]
            value = np.zeros(shape, value.dtype)
        places = []
        for axis, length in zip(self.axes, value.shape, strict=True):
            own = np.arange(length).reshape([-1 if other == axis else 1 for other in self.axes])
            places.append(np.clip(indices[axis], 0, length - 1) if axis in indices else own)
        return np.asarray(value[tuple(places)])

    def moved(self, at: At, indices: Sequence[Array]) -> dict[str, Array]:
        """The index that it reads along each of its axes, given the values of its own."""
        mode = at.outside if isinstance(at.outside, str) else None
        pairs = zip(at.along, indices, strict=True)
        return {axis: self.padded(axis, index, mode) if mode else index for axis, index in pairs}

    def padded(self, axis: str, index: Array, mode: str) -> Array:
        """The index that `numpy.pad` would read in place of one that is outside."""
        size = self.shapes.sizes[axis]
        if mode == "edge" or size <= 1:
            return np.clip(index, 0, max(size - 1, 0))
        there = np.arange(size)
        back = {"wrap": there[:0], "reflect": there[-2:0:-1], "symmetric": there[::-1]}[mode]
        period = np.concatenate([there, back])
        return np.asarray(period[index % len(period)])

    def inside(self, indices: dict[str, Array]) -> Array:
        checks = ((index >= 0) & (index < self.shapes.sizes[axis]) for axis, index in indices.items())
        return np.asarray(np.all(np.broadcast_arrays(*checks), axis=0))
