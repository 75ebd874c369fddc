"""Rewrites for a nest that works in two directions: along its rows, and across them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from kgen.ir.nodes import Node, walk
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Fold, Nest
from kgen.lower.splits import dense_position, split_late_stores, stored_states


def split_cross_folds(nest: Nest, tag: str) -> tuple[Nest, Nest]:
    """The nest without its cross folds, and then its transpose, in which they are the outer folds."""
    needed = [child for fold in nest.cross_folds for child in fold.children]
    first, rest = _split_off(nest, nest.cross_stores, needed, tag)
    return first, simplify_loops(transposed(rest))


def split_row_stores(nest: Nest, tag: str) -> tuple[Nest, Nest]:
    """The nest without its stores along the row, and then a map that makes those."""
    return _split_off(nest, nest.row_stores, nest.row_stores, tag)


def _split_off(nest: Nest, late: tuple[Node, ...], needed: Sequence[Node], tag: str) -> tuple[Nest, Nest]:
    """The first nest stores what `needed` takes from the folds of each row. It may have no stores at all."""
    inside = set(walk(needed))

    def is_found(node: Node) -> bool:
        of_row = nest.levels[node] > 0 and node.axes <= set(nest.parallel)
        return of_row and node in inside and not isinstance(node, Fold)

    return split_late_stores(nest, late, is_found, tag)


def transposed(nest: Nest) -> Nest:
    """The nest with its outer folds as cross folds, and its cross folds as outer ones."""
    return replace(nest, parallel=nest.row, row=nest.parallel)


def is_separable(nest: Nest) -> bool:
    """Whether nothing along a row waits for that row's folds, so that it can be taken in pieces."""
    waiting = [*nest.cross_folds, *nest.row_stores]
    return len(nest.stages) <= 1 and not any(nest.levels[node] for node in waiting)


@dataclass(frozen=True)
class StoredStates:
    # Stores a copy of each state for every point of `loop`, which its kernel must define.
    first: Nest
    loop: str
    # Combines the copies, and makes the stores that needed those folds.
    rest: Nest


def store_states(nest: Nest, folds: Sequence[Fold], copies: int, tag: str) -> StoredStates:
    """Leaves it to a second nest to finish some folds, which are all outer folds or all cross folds."""
    crosses = nest.is_cross(folds[0])
    kept, late = (nest.row, nest.cross_stores) if crosses else (nest.parallel, nest.result_stores)
    loop = next(name for number in count() if (name := f"part#{number}") not in nest.extents)
    nest = replace(nest, extents={**nest.extents, loop: copies})
    at = dense_position(nest, (loop, *kept))
    stores = [store for store in nest.stores if store not in late]
    merged: dict[Node, Node] = {}
    for number, fold in enumerate(folds):
        own, merged[fold] = stored_states(fold, fold, at, (loop,), f"{tag}.{number}")
        stores += own
    rest = replace(nest, parallel=kept, row=(loop,), stores=late).rewritten(merged.get, merged.__contains__)
    return StoredStates(replace(nest, stores=tuple(stores)), loop, simplify_loops(rest))
