"""Finds the matrix products in a nest.

In `sum(x.at(h=p + r) * filter, over=(r, c))`, only the first factor varies along `p`, so those are the
product's rows. Only the second varies along `o`, its columns, and `r` and `c` are its depth.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kgen.formulas import estimate
from kgen.ir.nodes import Apply, Const, Node, apply, conjuncts, constant, is_call, walk
from kgen.ir.products import is_matrix_product
from kgen.lower.limits import Limits
from kgen.lower.nest import Field, Fold, Nest, Read, where_of
from kgen.lower.parts import Parted


@dataclass(frozen=True)
class Factor:
    # What is loaded. If the factor's parts are stored, this is the first of them.
    value: Node
    # The loops that the other factor does not vary along, outermost first.
    free: tuple[str, ...]
    # Its largest read, and the loop along which that is contiguous.
    lead: Read | None
    contiguous: str | None
    # The loops along which its tiles take their terms.
    depth: tuple[str, ...]
    parted: Parted | None = None
    # Threads may copy it though its lines are gathered one by one.
    gathers_lines: bool = False
    # What multiplies its sums, a run of terms at a time, and the factor before that was taken from it.
    scale: Node | None = None
    written: Node | None = None

    @property
    def is_picked(self) -> bool:
        """Whether its lead is gathered a whole matrix at a time, as in `w.at(e=owner)`."""
        gather = self.lead.gather if self.lead else None
        return gather is not None and gather.axes.isdisjoint(self.free + self.depth)

    @property
    def whole(self) -> Node:
        return self.parted.value if self.parted else self.written or self.value

    @property
    def is_copy(self) -> bool:
        """Whether it is its lead as that lies in memory, with zeros where the read is guarded."""
        value, lead = self.value, self.lead
        if lead is None or (lead.gather is not None and not (self.is_picked or self.gathers_lines)):
            return False
        if lead.guard is None:
            return value is lead
        if not (isinstance(value, Apply) and is_call(value, "where")):
            return False
        condition, inside, outside = value.args
        is_zero = isinstance(outside, Const) and outside.value == 0
        return inside is lead and is_zero and {*conjuncts(condition)} == {*conjuncts(lead.guard)}


@dataclass(frozen=True)
class Groups:
    """Each section may count for one run of a side's loop."""

    loop: str
    # Each section's part of that loop, or else the sections that each of its points keeps.
    start: Node
    stop: Node

    @property
    def by_rows(self) -> bool:
        return self.loop in self.start.axes


@dataclass(frozen=True)
class Mask:
    """What lets a product skip tiles."""

    # The terms of a section that count.
    limits: Limits
    # The sums are used only where these hold.
    wanted: tuple[Node, ...]
    # About what share of the terms count for one result.
    share: float
    groups: Groups | None


@dataclass(frozen=True)
class Product:
    """One product, or several with the same rows, columns and depth."""

    totals: tuple[Field, ...]
    # For each total, the factor along the rows and the one along the columns.
    pairs: tuple[tuple[Factor, Factor], ...]
    batch: tuple[str, ...]
    depth: tuple[str, ...]
    # The nest's outer folds run along the columns. Otherwise the products are its outer folds.
    reduced: bool
    # The tests of `where` that all the products have, and those of them that zero no factor.
    tests: tuple[Node, ...] = ()
    unapplied: tuple[Node, ...] = ()
    # The sums run over `depth` once for each point of these.
    sections: tuple[str, ...] = ()
    mask: Mask | None = None

    @property
    def sides(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The loops of the rows and of the columns."""
        return self.pairs[0][0].free, self.pairs[0][1].free

    @property
    def loops(self) -> tuple[str, ...]:
        return (*self.batch, *self.sides[0], *self.sides[1], *self.summed)

    @property
    def summed(self) -> tuple[str, ...]:
        return self.sections + self.depth

    @property
    def scales(self) -> list[Node]:
        return [factor.scale for pair in self.pairs for factor in pair if factor.scale]

    @property
    def unsolved(self) -> list[Node]:
        """The tests that no kernel obeys, until they zero a factor."""
        return [test for test in self.unapplied if not self.mask or test in self.mask.limits.unsolved]

    def side_of(self, node: Node) -> int | None:
        """The first side that it varies along."""
        return next((side for side in range(2) if not node.axes.isdisjoint(self.sides[side])), None)

    def erased(self, side: int) -> tuple[Node, ...]:
        """The tests that may fail for some of a side's staged elements."""
        return tuple(
            test
            for test in self.unapplied
            if self.side_of(test) == side or (self.side_of(test) is None and test.axes & {*self.depth})
        )

    @property
    def splits_sections(self) -> bool:
        """Whether blocks that share a tile take whole sections, as they do unless rows keep their own."""
        gates = self.mask.limits.gates if self.mask else ()
        return bool(self.sections) and all(self.side_of(gate) is None for gate in gates)

    def with_sections(self, count: int) -> "Product":
        """With the first so many loops of its depth as sections."""
        return replace(self.with_depth(self.depth[count:]), sections=self.depth[:count])

    def with_side(self, side: int, loops: tuple[str, ...]) -> "Product":
        if side:
            return self.transposed().with_side(0, loops).transposed()
        return replace(self, pairs=tuple((replace(a, free=loops), b) for a, b in self.pairs))

    def with_depth(self, depth: tuple[str, ...]) -> "Product":
        pairs = tuple((replace(a, depth=depth), replace(b, depth=depth)) for a, b in self.pairs)
        return replace(self, pairs=pairs, depth=depth)

    @property
    def folds(self) -> list[Fold]:
        return [total.fold for total in self.totals if isinstance(total.fold, Fold)]

    def factors(self, side: int) -> tuple[Factor, ...]:
        return tuple(dict.fromkeys(pair[side] for pair in self.pairs))

    def transposed(self) -> "Product":
        return replace(self, pairs=tuple((b, a) for a, b in self.pairs))


@dataclass(frozen=True)
class _Shape:
    """What products must have in common to share a kernel."""

    rows: frozenset[str]
    columns: frozenset[str]
    depth: frozenset[str]
    is_float: bool
    size: int
    unapplied: frozenset[Node]


def find_product(nest: Nest) -> Product | None:
    """The products that all else in the nest is an epilogue of."""
    if nest.scans or nest.sorted or not nest.stages:
        return None
    is_last = len(nest.stages) == 1 and not any(map(nest.along_row, nest.stores))
    return (product_of(nest, nest.stages[0]) if is_last else None) or _reduced_product(nest)


def found_again(nest: Nest, old: Product, depth: tuple[str, ...] = ()) -> Product | None:
    """The product in a nest that has been rewritten, with its sides as they were, and its depth in order."""
    found = find_product(nest)
    if not found or found.unapplied or (len(found.totals), found.reduced) != (len(old.totals), old.reduced):
        return None
    found = found if {*found.sides[0]} & {*old.sides[0]} else found.transposed()
    if not all(factor.lead for pair in found.pairs for factor in pair):
        return None
    return found.with_depth(depth or found.depth)


def factors_of(fold: Fold) -> tuple[Node, ...]:
    """The two values whose products a fold sums, or none. No test may vary along axes of both alone."""
    values = _multiplied(fold)
    tests = _unapplied(fold)
    return values if values and (not tests or is_matrix_product(values, tests, fold.loops)) else ()


def _tests(fold: Fold) -> list[Node]:
    return conjuncts(fold.where) if fold.where else []


def _unapplied(fold: Fold) -> list[Node]:
    """The tests of its `where` that zero neither factor."""
    zeroed = [test for mask in map(_mask_of, _multiplied(fold)) if mask for test in conjuncts(mask)]
    return [test for test in _tests(fold) if test not in zeroed]


def _multiplied(fold: Fold) -> tuple[Node, ...]:
    # Only built-in reducers have sweeps, so a user's own `sum` is not mistaken for ours.
    if fold.reducer.name != "sum" or not fold.reducer.sweeps or fold.running:
        return ()
    whole = fold.args[0]
    if is_call(whole, "multiply") and whole.dtype.is_int and len(fold.args) == 1:
        return whole.children
    return fold.args if len(fold.args) == 2 else ()


def _mask_of(factor: Node) -> Node | None:
    value = factor.value if isinstance(factor, Parted) else factor
    return (
        value.children[0]
        if is_call(value, "where") and value.children[2] is constant(0, value.dtype)
        else None
    )


def with_factors(fold: Fold, values: Sequence[Node]) -> Fold:
    is_dot = len(fold.args) == 2
    return replace(fold, args=tuple(values) if is_dot else (apply("multiply", values[0].dtype, *values),))


def product_of(nest: Nest, folds: Sequence[Fold]) -> Product | None:
    """Outer folds as products of one shape, in which each factor varies along loops of its own."""
    for shape, found in _by_shape(folds).items():
        if len(found) == len(folds):
            return _product(nest, shape, found, reduced=False)
    return None


def _reduced_product(nest: Nest) -> Product | None:
    """Inner folds as products whose columns the outer folds run along."""
    loops, row = {*nest.parallel, *nest.row}, set(nest.row)
    # A thread that runs along the row by itself needs more of it than its tile holds.
    serial = (n for n in nest.nodes if isinstance(n, Fold) and nest.is_inner(n) and row.intersection(n.loops))
    revisited = {*walk(serial, nest.is_outer)}
    inner = [
        node
        for node in nest.nodes
        if isinstance(node, Fold) and node.axes <= loops and loops.isdisjoint(node.loops)
        if not (nest.levels[node] or (node in revisited and node.axes & row))
    ]
    shapes = {
        replace(shape, columns=shape.columns & row): found
        for shape, found in _by_shape(inner).items()
        if row <= shape.columns or (shape.columns & row and not needs_whole_rows(nest))
    }
    if not shapes:
        return None
    shape = max(shapes, key=lambda s: (nest.points(s.rows | s.columns | s.depth), nest.points(s.columns)))
    return _product(nest, shape, shapes[shape], reduced=True)


def needs_whole_rows(nest: Nest) -> bool:
    """Whether anything along the row waits for a fold of that row."""
    return len(nest.stages) > 1 or any(nest.levels[store] for store in filter(nest.along_row, nest.stores))


def _by_shape(folds: Sequence[Fold]) -> dict[_Shape, dict[Fold, tuple[Node, Node]]]:
    """Each product comes twice, with either factor along the rows."""
    groups: dict[_Shape, dict[Fold, tuple[Node, Node]]] = {}
    for fold in folds:
        for a, b in _either_way(factors_of(fold)):
            depth = frozenset(fold.loops)
            rows, columns = a.axes - b.axes - depth, b.axes - a.axes - depth
            if rows and columns:
                shape = _Shape(
                    rows, columns, depth, a.dtype.is_float, a.dtype.size, frozenset(_unapplied(fold))
                )
                groups.setdefault(shape, {})[fold] = a, b
    return groups


def _either_way(values: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    if values:
        yield values[0], values[1]
        yield values[1], values[0]


def _product(nest: Nest, shape: _Shape, found: dict[Fold, tuple[Node, Node]], reduced: bool) -> Product:
    first = next(iter(found))
    loops, depth = nest.parallel + nest.row * reduced, first.loops
    sides = [tuple(loop for loop in loops if loop in own) for own in (shape.rows, shape.columns)]
    pairs = [
        (factor_of(nest, a, sides[0], depth), factor_of(nest, b, sides[1], depth)) for a, b in found.values()
    ]
    # The first product's factors say in which order all of them number their loops.
    rows, columns = (outermost_first(factor.free, factor.lead) for factor in pairs[0])
    deepest = min(pairs[0], key=lambda factor: factor.contiguous not in depth)
    fields = {node.fold: node for node in nest.nodes if isinstance(node, Field)}
    return Product(
        totals=tuple(fields[fold] for fold in found),
        pairs=tuple((replace(a, free=rows), replace(b, free=columns)) for a, b in pairs),
        batch=tuple(loop for loop in loops if loop not in rows + columns),
        depth=outermost_first(depth, deepest.lead),
        reduced=reduced,
        tests=tuple(test for test in _tests(first) if all(test in _tests(fold) for fold in found)),
        unapplied=tuple(_unapplied(first)),
    )


def factor_of(nest: Nest, value: Node, free: tuple[str, ...], depth: tuple[str, ...]) -> Factor:
    if isinstance(value, Parted):
        return replace(factor_of(nest, value.parts[0], free, depth), parted=value)
    reads = (node for node in walk([value]) if isinstance(node, Read))
    lead = max(reads, key=nest.footprint, default=None)
    units = (loop for loop, stride in (where_of(lead).strides if lead else ()) if abs(stride) == 1)
    contiguous = max(
        (loop for loop in units if loop in free + depth),
        key=lambda loop: estimate(nest.extents[loop]),
        default=None,
    )
    return Factor(value, free, lead, contiguous, depth)


def outermost_first(loops: tuple[str, ...], read: Read | None) -> tuple[str, ...]:
    strides = dict(where_of(read).strides) if read else {}
    return tuple(sorted(loops, key=lambda loop: (loop in strides, -abs(strides.get(loop, 0)))))
