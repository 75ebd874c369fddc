"""What the template for pairs is told: where each side's values are kept, and the statements between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from kgen.emit.dependence import invariants
from kgen.emit.orders import describe_order
from kgen.emit.parts import Part, Registers, Unrolled, bare, lane_of
from kgen.emit.printer import Scope
from kgen.emit.skips import ends_of
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Fold, Read
from kgen.schedule.pairs import PairTiles, Side
from kgen.tile.pair_work import takes_sweeps
from kgen.tile.walks import Address


@dataclass(frozen=True)
class Statements:
    text: str
    # The loops whose indices they need.
    loops: frozenset[str]


@dataclass(frozen=True)
class Array:
    name: str
    type: str
    # The extents of the short loops that the value varies along, and their variables, in brackets.
    dimensions: str
    subscripts: str


@dataclass(frozen=True)
class Kept:
    """Some values of a side: their arrays, what fills those for one element, and how each is read."""

    arrays: list[Array]
    # The loads come first, and then the statements run for each term of a pack.
    loads: list[Registers]
    in_pack: list[Unrolled]
    filling: Statements
    known: Mapping[Node, Code]


@dataclass(frozen=True)
class SideView:
    side: Side
    # "row" or "column", the variable that counts a thread's elements, and the thread's place along the side.
    noun: str
    counter: str
    thread: str
    free: Part
    held: Kept
    late: Kept
    staged: Kept


@dataclass(frozen=True)
class States:
    """A register tile of states, with one at each point of `loops`."""

    type: StateType
    name: str
    loops: Sequence[tuple[str, object]]
    # For each pass over a step: what takes in an element, and what follows the pass.
    passes: list[tuple[Statements, str]]
    # The passes make fresh states, which are then combined with these.
    in_batches: bool

    @property
    def subscripts(self) -> str:
        return _subscripts(self.loops)

    def entered(self, scope: Scope) -> Scope:
        inner = scope.block()
        inner.states.update({f: self.type.places(f, self.name + self.subscripts) for f in self.type.members})
        return inner


def _subscripts(loops: Sequence[tuple[str, object]]) -> str:
    return "".join(f"[{variable}]" for variable, _ in loops)


def _needed_loops(scope: Scope, roots: Sequence[Node]) -> frozenset[str]:
    reached = walk(roots, lambda node: node in scope.known or node in scope.states)
    return frozenset().union(*(node.axes for node in reached if isinstance(node, Address)))


def _in_loops(
    scope: Scope, loops: Sequence[str], roots: Sequence[Node], body: Callable[[Scope], None]
) -> None:
    """Prints a body inside short loops, after whatever it needs that is the same all along them."""
    if not loops:
        body(scope)
        return
    scope.values(invariants(roots, loops, scope.is_known), keep=True)
    inner = scope.block()
    body(inner)
    scope.loops(loops, inner.text())


def _kept(scope: Scope, values: Sequence[Node], packs: Part, noun: str, written: str, read: str) -> Kept:
    """`written` and `read` are formats for a value's place, from its array's `name` and its `subscripts`."""
    symbols, filling = scope.symbols, replace(packs.entered(scope), used=set())

    def short_loops(value: Node) -> list[str]:
        return [
            loop for loop in symbols.serial if loop in value.axes and isinstance(symbols.serial[loop], int)
        ]

    def array(value: Node) -> Array:
        reads = (node.buffer.name.split()[0] for node in walk([value]) if isinstance(node, Read))
        name = symbols.names.of((value, noun), f"{scope.label(value) or next(reads, 'index')}_{noun}")
        dimensions = "".join(f"[{symbols.serial[loop]}]" for loop in short_loops(value))
        subscripts = "".join(f"[{symbols.loop(loop)}]" for loop in short_loops(value))
        return Array(name, c_type(value.dtype), dimensions, subscripts)

    def assign(group: Sequence[Node], inner: Scope) -> None:
        for value, code in zip(group, inner.values(group), strict=True):
            inner.lines.append(f"{written.format(**vars(arrays[value]))} = {code};")

    # Widest first, so that a struct of them has no holes.
    arrays = {value: array(value) for value in sorted(values, key=lambda value: -value.dtype.size)}
    for loops, alike in groupby(sorted(arrays, key=short_loops), short_loops):
        group = list(alike)
        _in_loops(filling, loops, group, partial(assign, group))
    return Kept(
        list(arrays.values()),
        packs.loads(filling.used),
        packs.lane.unrolled(scope, filter(None, [packs.lane.loop])),
        Statements(filling.text(), frozenset().union(*(value.axes for value in values))),
        {value: Code(read.format(**vars(array))) for value, array in arrays.items()},
    )


def _side(scope: Scope, tiling: PairTiles, number: int) -> SideView:
    side = tiling.sides[number]
    noun, counter, thread = (("row", "r", "down"), ("column", "c", "across"))[number]
    held = (f"{noun}s", *[f"{{name}}[{counter}]{{subscripts}}"] * 2)
    staged = noun, "records[place].{name}{subscripts}", "record.{name}{subscripts}"
    if tiling.depth:
        written = f"{{name}}{{subscripts}}.at(depth{' + v' * (side.packs.vector > 1)}, place)"
        staged = "tile", written, f"{{name}}{{subscripts}}.own(depth, {thread}, {counter})"
    packs = Part(scope, side.packs, lane_of(side.packs), side.packs.patches, False, f"{noun}_pack")
    free, values = bare(scope, side.free), side.values
    return SideView(
        side,
        noun,
        counter,
        thread,
        free,
        held=_kept(scope, values.held, free, *held),
        late=_kept(scope, values.late, free, *held),
        staged=_kept(scope, values.staged, packs, *staged),
    )


def _knowing(scope: Scope, *kept: Kept) -> Scope:
    inner = scope.block()
    for values in kept:
        inner.known.update(values.known)
    return inner


def _states(
    scope: Scope,
    folds: Sequence[Fold],
    names: tuple[str, str],
    tile: Sequence[tuple[str, object]],
    carried: Sequence[str],
    passes: int,
) -> States:
    """`names` are those of the array and of its type's suffix."""
    symbols, kind = scope.symbols, state_type(scope.block(), folds, names[1])
    loops = [*tile, *((symbols.loop(loop), symbols.serial[loop]) for loop in carried)]
    place = ("fresh" if passes else names[0]) + _subscripts(loops)

    def one_pass(number: int) -> tuple[Statements, str]:
        sweeps = {
            fold: fold.reducer.sweeps if takes_sweeps(fold.reducer, passes) else [None] for fold in folds
        }
        own = {fold: sweeps[fold][number] for fold in folds if number < len(sweeps[fold])}
        roots, each, after = [child for fold in own for child in fold.children], scope.block(), scope.block()

        def take_in(inner: Scope) -> None:
            for fold, sweep in own.items():
                inner.take_in(fold, fold.reducer, sweep, kind.places(fold, place))

        _in_loops(each, carried, roots, take_in)
        for fold, sweep in own.items():
            if sweep and sweep.then:
                after.update(fold.reducer, sweep.then, kind.places(fold, place), {})
        return Statements(each.text(), _needed_loops(scope, roots)), after.text()

    return States(kind, names[0], loops, [*map(one_pass, range(max(passes, 1)))], passes > 0)


def describe_pairs(scope: Scope, tiling: PairTiles) -> dict[str, Any]:
    nest, own_rows = scope.symbols.kernel.nest, [("r", "OWN_ROWS")]
    rows, columns = sides = [_side(scope, tiling, number) for number in range(2)]
    told: dict[str, Any] = {"sides": sides, "batch": bare(scope, tiling.batch)}
    told["ends"] = ends_of(scope.block(), tiling.bounds)
    pair = _knowing(scope, rows.held, columns.held, rows.staged, columns.staged)
    if tiling.depth:
        deep = _states(
            pair,
            tiling.deep,
            ("pairs", "2" * tiling.sweeps),
            [*own_rows, ("c", "OWN_COLUMNS")],
            (),
            tiling.passes,
        )
        pair = deep.entered(_knowing(scope, rows.held, columns.held, rows.late, columns.late))
        told |= {"deep": deep, "terms": bare(scope, tiling.depth)}
    needed = _needed_loops(pair, tiling.pair_work)
    if tiling.order:
        told |= describe_order(scope, tiling, reading=pair)
        return told | {"each_pair": Statements(told["operand_setup"], needed)}
    if not tiling.sweeps:
        pair.stores(nest.stores)
        return told | {"each_pair": Statements(pair.text(), needed)}
    passes = 0 if tiling.depth else tiling.passes
    swept = _states(pair, nest.stages[0], ("states", ""), own_rows, tiling.carried, passes)
    finishing = swept.entered(scope)
    for fold in swept.type.members:
        # It has the same state all along a carried loop that it lacks, and may be needed outside that loop.
        place = [*own_rows, *((scope.symbols.loop(n) if n in fold.axes else "0", 0) for n in tiling.carried)]
        finishing.states[fold] = swept.type.places(fold, swept.name + _subscripts(place))
    finishing.stores(nest.stores, tiling.carried)
    return told | {"swept": swept, "each_pair": swept.passes[0][0], "epilogue": finishing.text()}
