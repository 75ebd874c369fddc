"""Splits a nest whose row is too long to keep between its stages."""

from kgen.ir.nodes import Node
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Fold, Nest
from kgen.lower.splits import split_late_stores


def split_first_stage(nest: Nest, tag: str) -> tuple[Nest, Nest]:
    """A nest that stores what the first stage finds, and one that reads it and does the rest."""
    levels, parallel = nest.levels, set(nest.parallel)

    def is_found(node: Node) -> bool:
        inner = isinstance(node, Fold) and not nest.is_outer(node)
        return levels[node] == 1 and node.axes <= parallel and not inner

    def is_early(store: Node) -> bool:
        return levels[store] <= 1 and not nest.along_row(store)

    late = tuple(store for store in nest.stores if not is_early(store))
    first, rest = split_late_stores(nest, late, is_found, tag)
    return first, simplify_loops(rest)
