"""Gives the folds that run across a nest's rows a nest of their own."""

from dataclasses import replace

from kgen.ir.nodes import Node, walk
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Buffer, Fold, Nest, Read, Store, dense_strides, position


def split_cross_folds(nest: Nest, tag: str) -> tuple[Nest, Nest]:
    """The nest without its cross folds, and then its transpose, in which they are the outer folds.

    The first stores whatever the second needs from the folds of each row. It may have no stores at all.
    """
    inside = set(walk(child for fold in nest.cross_folds for child in fold.children))
    stores = [store for store in nest.stores if store not in nest.cross_stores]
    strides = dense_strides(nest.extents[loop] for loop in nest.parallel)
    at = position(0, zip(nest.parallel, strides, strict=True))

    def is_found(node: Node) -> bool:
        of_row = nest.levels[node] > 0 and node.axes <= set(nest.parallel)
        return of_row and node in inside and not isinstance(node, Fold)

    def read_back(old: Node, node: Node) -> Node:
        if not is_found(old):
            return node
        buffer = Buffer(f"{nest.labels.get(old, 'found')} {tag}.{len(stores)}", old.dtype)
        stores.append(Store(old.dtype, buffer, at, old))
        return Read(old.dtype, buffer, at)

    across = replace(nest, stores=nest.cross_stores).rewritten(read_back, is_found)
    along = replace(nest, stores=tuple(stores))
    if not along.stages:
        along = replace(along, parallel=nest.parallel + nest.row, row=())
    return simplify_loops(along), simplify_loops(replace(across, parallel=nest.row, row=nest.parallel))
