"""Shifts the runs of a transposed convolution's results, so that all of a run read the same window.

    for q in 48, i in 2:  y[2 * q + i] = sum(x[q + i - s] * w[2 * s - i + 1])
    for q in 49, i in 2:  y[2 * q + i - 1] = sum(x[q - s] * w[2 * s + i]) if 0 <= 2 * q + i - 1 < 96

The residues `i` were a batch of narrow products. They become more columns of a wide one.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from kgen.dtypes import INT64
from kgen.ir.bounds import all_of
from kgen.ir.nodes import Apply, Node, Slot, conjuncts, is_call, rewrite, walk
from kgen.lower.nest import Fold, Nest, Position, Read, Store, position, weighted_sum, where_of
from kgen.lower.products import Product, factors_of, with_factors
from kgen.lower.ranges import Ranges
from kgen.lower.repacking import guarded, inside, masked, unmasked

_WEIGHTS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
# Stands for a position that has no affine form after a shift, though a function of it may.
_UNEVEN = Slot(INT64, "arg", "uneven")
_DIVISIONS = {"floor_divide": operator.floordiv, "remainder": operator.mod}


def with_tests_off_windows(nest: Nest, product: Product, side: int) -> Nest:
    """With the tests of the taps zeroing only the factors of the other side.

    For floats they stay in the sum's `where`, so that a zero times an infinity is done again.
    """
    windows = {factor.value for factor in product.factors(side)}

    def is_of_taps(test: Node) -> bool:
        return test.axes.isdisjoint(product.sides[side]) and not any(
            isinstance(n, Read) for n in walk([test])
        )

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(old, Fold) and old in product.folds):
            return node
        values = factors_of(old)
        order = 1 if values[0] in windows else -1
        (own, window), (others, weight) = map(unmasked, values[::order])
        moved = conjuncts(old.where) if old.where else [] if window.dtype.is_float else others
        if not (moved := [*filter(is_of_taps, moved)]):
            return node
        new = masked([test for test in own if test not in moved], window), masked(others + moved, weight)
        return with_factors(old, new[::order])

    return nest.rewritten(change)


def with_shared_windows(nest: Nest, product: Product, side: int, ranges: Ranges, longest: int) -> Nest:
    """With each loop of residues, of at most `longest` points, moved out of a side's factors if it can be."""
    stores = [where_of(store) for store in nest.stores if isinstance(store, Store)]
    values = [factor.value for factor in product.factors(side)]
    for residue in (loop for loop in product.batch if nest.extents[loop] <= longest):
        period = int(nest.extents[residue])
        for run in product.sides[side]:
            if not all(at.stride(run) == period * at.stride(residue) != 0 for at in stores):
                continue
            for shift in range(1, period):
                shifting = _Shift(run, residue, period, shift, nest.extents[run], ranges)
                if (moved := shifting.values(values)) and all(residue not in value.axes for value in moved):
                    if shifted := shifting.nest(nest):
                        nest, values = shifted, moved
                    break
    return nest


class _Shift:
    """`period * run + residue` becomes what it was plus `shift`, and there is one more run."""

    def __init__(self, run: str, residue: str, period: int, shift: int, runs: int, ranges: Ranges) -> None:
        self.run, self.residue, self.period, self.shift, self.ranges = run, residue, period, shift, ranges
        self.extents = {run: runs + 1, residue: period}
        self.tests = inside(position(-shift, [(run, period), (residue, 1)]), period * runs, self.extents)

    def values(self, roots: Sequence[Node]) -> list[Node] | None:
        new = self._rewritten(roots)
        return [new[root] for root in roots] if new else None

    def nest(self, nest: Nest) -> Nest | None:
        if not (new := self._rewritten(nest.stores)):
            return None
        labels = {new[node]: label for node, label in nest.labels.items() if node in new}
        stores = tuple(new[store] for store in nest.stores)
        return replace(nest, extents={**nest.extents, **self.extents}, stores=stores, labels=labels)

    def _rewritten(self, roots: Sequence[Node]) -> dict[Node, Node] | None:
        """None if some position is no longer affine."""

        def change(old: Node, node: Node) -> Node:
            if old.axes.isdisjoint(self.extents):
                return old
            if at := self._affine([old]):
                return at
            if isinstance(old, Read) and old.gather and (at := self._affine([old.at, old.gather])):
                assert isinstance(node, Read)
                node = replace(node, at=at, gather=None)
            if isinstance(node, Store):
                return replace(node, guard=all_of([*filter(None, [node.guard]), *self.tests]))
            if isinstance(node, Position):
                return _UNEVEN
            # With only one of the loops, it is read where some true result reads it too.
            return (
                guarded(node, self.tests) if isinstance(node, Read) and node.axes >= {*self.extents} else node
            )

        new = rewrite(roots, change)
        return None if _UNEVEN in walk(new[root] for root in roots) else new

    def _affine(self, terms: Sequence[Node]) -> Position | None:
        """The sum of some integers in the new loops, if it moves evenly from one residue to the next."""
        table = []
        for residue in range(self.period):
            found = [at for term in terms if (at := self._at(term, residue))]
            if len(found) < len(terms):
                return None
            table.append(weighted_sum((at, 1) for at in found))
        step = table[1].offset - table[0].offset
        if any(b.offset - a.offset != step or a.strides != b.strides for a, b in pairwise(table)):
            return None
        return position(table[0].offset, [*table[0].strides, (self.residue, step)])

    def _at(self, node: Node, residue: int) -> Position | None:
        """An integer at one new residue, if it is affine in the other loops."""
        if node.dtype is not INT64:
            return None
        if isinstance(node, Position):
            carry, old = divmod(residue - self.shift, self.period)
            offset = node.offset + carry * node.stride(self.run) + old * node.stride(self.residue)
            return position(offset, (term for term in node.strides if term[0] != self.residue))
        if not node.axes:
            low, high = self.ranges(node)
            return position(low) if low == high else None
        if not (isinstance(node, Apply) and is_call(node, "multiply", *_WEIGHTS, *_DIVISIONS)):
            return None
        name, args = node.function.name, [at for arg in node.args if (at := self._at(arg, residue))]
        if len(args) < len(node.args):
            return None
        if name in _WEIGHTS:
            return weighted_sum(zip(args, _WEIGHTS[name], strict=True))
        if name == "multiply":
            factor, other = sorted(args, key=lambda at: bool(at.axes))
            return None if factor.axes else weighted_sum([(other, factor.offset)])
        is_constant = not (args[0].axes or args[1].axes) and args[1].offset > 0
        return position(_DIVISIONS[name](args[0].offset, args[1].offset)) if is_constant else None
