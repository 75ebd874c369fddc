"""Finds the two sides of a nest that works on every pair of a row and a column.

In `sum(abs(a - b), over=k)`, `a` varies along `m` but not `n`, and `b` the other way round. So `m` is the
rows, `n` the columns and `k` the depth, and each element that is loaded serves a whole line of pairs.
A nest either stores a result for each pair, or sweeps the columns, as `argmin(..., over=n)` after that does.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

from kgen.formulas import estimate
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Fold, Nest, Position, Read, Store, where_of

Loops = tuple[str, ...]


@dataclass(frozen=True)
class Pairs:
    nest: Nest
    # Each of these is outermost first.
    rows: Loops
    columns: Loops
    depth: Loops
    # The `sharing` loops, if a thread unrolls them.
    carried: Loops = ()

    @property
    def sides(self) -> tuple[Loops, Loops]:
        return self.rows, self.columns

    @property
    def sweeps(self) -> bool:
        return set(self.columns) == set(self.nest.row)

    @property
    def batch(self) -> Loops:
        taken = {*self.rows, *self.columns, *self.carried}
        return tuple(loop for loop in self.nest.parallel if loop not in taken)

    @cached_property
    def pair_work(self) -> list[Node]:
        """What is worked out for each pair, after any depth."""
        return _swept(self.nest) if self.sweeps else list(self.nest.stores)

    @cached_property
    def deep(self) -> list[Fold]:
        """The folds over the depth."""
        return [fold for fold in _folds(self.pair_work) if self.depth and set(fold.loops) == set(self.depth)]

    @cached_property
    def term_work(self) -> list[Node]:
        """What is worked out for each pair at each point of the depth."""
        return [child for fold in self.deep for child in fold.children]

    @cached_property
    def sharing(self) -> Loops:
        """The other parallel loops along which some of a pair's work is the same, as a force's parts are."""
        paired = self.paired(self.pair_work)
        return tuple(loop for loop in self.batch + self.carried if any(loop not in n.axes for n in paired))

    @cached_property
    def unrolled(self) -> Loops:
        """The carried loops, and those of every other fold that each pair has for itself."""
        own = (n for n in self.paired(self.pair_work + self.term_work) if isinstance(n, Fold))
        loops = (loop for fold in own if fold not in self.deep for loop in fold.loops)
        return tuple(dict.fromkeys([*self.carried, *loops]))

    @cached_property
    def _after_depth(self) -> set[Node]:
        found: set[Node] = set(self.deep)
        for node in self.nest.nodes:
            if not found.isdisjoint(node.children):
                found.add(node)
        return found

    def is_paired(self, node: Node) -> bool:
        on_both_sides = not (node.axes.isdisjoint(self.rows) or node.axes.isdisjoint(self.columns))
        return on_both_sides or node in self._after_depth

    def _reached(self, roots: Iterable[Node]) -> list[Node]:
        return walk(roots, lambda node: node in self.deep or not self.is_paired(node))

    def paired(self, roots: Iterable[Node]) -> list[Node]:
        """The values under the roots that need both a row and a column."""
        return list(filter(self.is_paired, self._reached(roots)))

    def one_sided(self, roots: Iterable[Node], side: Loops) -> list[Node]:
        """The largest values under the roots that vary along this side alone. Indices are cheap to find."""
        own = (node for node in self._reached(roots) if not node.axes.isdisjoint(side))
        return [node for node in own if not (self.is_paired(node) or isinstance(node, Position))]


def find_pairs(nest: Nest) -> Iterator[Pairs]:
    """Each way to see the nest as pairs."""
    if nest.scans or len(nest.stages) > (not nest.sorted) or any(map(nest.along_row, nest.stores)):
        return
    if not nest.row and (folds := [fold for fold in _folds(nest.stores) if fold.loops]):
        widest = max(reversed(folds), key=lambda fold: nest.points({*fold.axes, *fold.loops}))
        if widest.axes == set(nest.parallel) and widest.axes.isdisjoint(widest.loops):
            yield from find_pairs(replace(nest, row=widest.loops))
    elif nest.stages or nest.sorted:
        yield from filter(_is_sound, (*_matrices(nest), *_sweeps(nest)))


def _folds(roots: Iterable[Node]) -> list[Fold]:
    return [node for node in walk(roots) if isinstance(node, Fold)]


def _reads(roots: Iterable[Node]) -> list[Read]:
    return [node for node in walk(roots) if isinstance(node, Read)]


def _swept(nest: Nest) -> list[Node]:
    """What the nest takes in at each point of its row."""
    if order := nest.sorted:
        return [order.value, *filter(None, [order.where])]
    return [child for fold in nest.stages[0] for child in fold.children]


def _sides(loops: Sequence[str], seed: str, reads: Sequence[Read]) -> tuple[Loops, Loops]:
    first = _apart(loops, [seed], reads)
    rows, columns = sorted((first, _apart(loops, first, reads)), key=lambda side: loops.index(side[-1]))
    return rows, columns


def _matrices(nest: Nest) -> Iterator[Pairs]:
    """The nest's row is the depth. The columns are the side along which results are stored."""
    if nest.sorted:
        return
    every = _reads(_swept(nest))
    stored = where_of(max((a for a in nest.accesses if isinstance(a, Store)), key=nest.footprint))
    loops = sorted(nest.parallel, key=lambda loop: -abs(stored.stride(loop)))
    # A read that stays put along the depth may vary along both sides, though it is better if none does.
    for reads in (every, list(filter(nest.along_row, every))):
        seeds = [pair for pair in permutations(loops, 2) if _apart(pair[1:], pair[:1], reads)]
        if seeds:
            found = {seed: _sides(loops, seed[0], reads) for seed in seeds}
            # An image's sides give the same matrix, and comparing them would tie a replay to the longer.
            if len({*found.values()}) > 1:
                seeds.sort(key=lambda seed: -estimate(nest.points(seed)))
            yield Pairs(nest, *found[seeds[0]], _in_order(nest, nest.row))
            return


def _sweeps(nest: Nest) -> Iterator[Pairs]:
    """The nest's row is the columns. Its longest inner fold is either the depth, or unrolled."""
    work = _swept(nest)
    depths: list[Loops] = [()]
    if inner := [fold.loops for fold in _folds(work) if nest.along_row(fold) and fold.loops]:
        depths.append(_in_order(nest, max(inner, key=nest.points)))
    columns = _in_order(nest, nest.row)
    for depth in depths:
        reads = [read for read in _reads(work) if not depth or not read.axes.isdisjoint(depth)]
        rows = _apart(nest.parallel, columns, reads)
        if rows:
            yield (pairs := Pairs(nest, rows, columns, depth))
            if pairs.sharing and not nest.sorted:
                yield replace(pairs, carried=pairs.sharing)


def _apart(loops: Iterable[str], others: Collection[str], reads: Sequence[Read]) -> Loops:
    """Those of `loops` that have no read in common with `others`."""
    linked = set(others).union(*(read.axes for read in reads if not read.axes.isdisjoint(others)))
    return tuple(loop for loop in loops if loop not in linked)


def _positions(nest: Nest, loops: Loops) -> list[Node]:
    """What numbers the points of these loops, for the folds and the ordering that break ties by it."""
    ordered = (fold.args[-1] for fold in _folds(nest.stores) if fold.reducer.ordered)
    return [
        at for at in (*ordered, *([nest.sorted.position] if nest.sorted else [])) if at.axes >= set(loops)
    ]


def _in_order(nest: Nest, loops: Loops) -> Loops:
    return _by_stride(loops, positions[0]) if (positions := _positions(nest, loops)) else loops


def _by_stride(loops: Loops, at: Node) -> Loops:
    assert isinstance(at, Position)
    return tuple(sorted(loops, key=lambda loop: -at.stride(loop)))


def _is_sound(pairs: Pairs) -> bool:
    """Whether the work needs both sides, runs in one pass, and gives each loop one meaning throughout."""
    nest, depth, carried = pairs.nest, set(pairs.depth), set(pairs.carried)
    varying = frozenset().union(*(value.axes for value in _swept(nest)))
    if varying.isdisjoint(pairs.rows) or varying.isdisjoint(pairs.columns):
        return False
    inner = [fold for fold in _folds(pairs.pair_work) if fold not in pairs.deep]
    for fold in inner:
        if not depth.union(nest.parallel, nest.row).isdisjoint(fold.loops):
            return False
    for loops in (pairs.columns, pairs.depth):
        if any(_by_stride(loops, at) != loops for at in _positions(nest, loops)):
            return False
    return (
        depth.isdisjoint(nest.parallel + pairs.columns)
        and all(carried.isdisjoint(fold.axes) for fold in pairs.deep)
        and not any(fold in pairs.deep for fold in _folds(pairs.term_work))
        and all(store.children[0].axes >= set(nest.parallel) - carried for store in nest.stores)
    )
