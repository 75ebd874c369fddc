"""Takes a fold out of a nest, so that a nest of its own stores it first.

for m:  y[m] = max over n of (sum over k of a[m, k] * b[n, k])

for m, n:  sums[m, n] = sum over k of a[m, k] * b[n, k]
for m:     y[m] = max over n of sums[m, n]
"""

from dataclasses import replace

from kgen.ir.nodes import Node
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Buffer, Field, Fold, Nest, Position, Read, Store, dense_strides, position


def dense_position(nest: Nest, loops: tuple[str, ...]) -> Position:
    """Counts the points of these loops, in C order."""
    return position(0, zip(loops, dense_strides(nest.extents[loop] for loop in loops), strict=True))


def storing_fold(nest: Nest, fold: Fold, tag: str) -> Nest:
    """A nest that stores the fields of the fold that are used, in the order in which `nest` reads them."""
    loops = tuple(
        loop for loop in dict.fromkeys([*nest.parallel, *nest.row, *nest.extents]) if loop in fold.axes
    )
    at = dense_position(nest, loops)
    stores = tuple(
        Store(
            node.dtype, Buffer(f"{nest.labels.get(node, node.name)} {tag}.{node.name}", node.dtype), at, node
        )
        for node in nest.nodes
        if isinstance(node, Field) and node.fold is fold
    )
    return replace(nest, parallel=loops, row=fold.loops, stores=stores)


def split_fold(nest: Nest, fold: Fold, tag: str) -> tuple[Nest, Nest]:
    """A nest that stores the fold, and one that reads it and does the rest."""
    first = storing_fold(nest, fold, tag)
    reads: dict[Node, Node] = {
        store.value: Read(store.dtype, store.buffer, store.at)
        for store in first.stores
        if isinstance(store, Store)
    }
    rest = nest.rewritten(reads.get, reads.__contains__)
    if not (rest.stages or rest.scans or rest.sorted):
        along = any(map(rest.along_row, rest.stores))
        rest = replace(rest, parallel=nest.parallel + nest.row * along, row=())
    return simplify_loops(first), simplify_loops(rest)
