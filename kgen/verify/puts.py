"""What a put means, in NumPy."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kgen.dtypes import Array
from kgen.ir.nodes import Put
from kgen.verify.grid import Grid


def putting(grid: Grid, node: Put, indices: Sequence[Array], mask: Array) -> Callable[[Array, Array], Array]:
    """The function that writes new values into old ones, at these indices."""
    along = dict(zip(node.along, indices, strict=True))
    writes = grid.rows(mask & grid.inside(along), node.kept, node.over)
    *batch, entries = found = np.nonzero(writes)
    places = [
        grid.rows(along[axis], node.kept, node.over)[found] if axis in along else own
        for axis, own in zip(grid.axes, batch, strict=True)
    ]
    shape = grid.shape(node.axes)
    # `nonzero` lists the writes to one place in order, and `unique` finds the first of equals.
    flat = np.ravel_multi_index(tuple(places), shape)[::-1] if math.prod(shape) else entries
    written, from_end = np.unique(flat, return_index=True)
    winners = tuple(coordinates[::-1][from_end] for coordinates in found)

    def put(old: Array, new: Array) -> Array:
        result = np.array(np.broadcast_to(old, shape), np.result_type(old, new), order="C")
        result.flat[written] = grid.rows(new, node.kept, node.over)[winners]
        return result

    return put
