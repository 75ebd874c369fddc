"""What the template for pairs is told: where each side's values are kept, and the statements between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from kgen.emit.orders import describe_order
from kgen.emit.parts import Part, bare
from kgen.emit.printer import Scope, invariants
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Read
from kgen.schedule.pairs import PairTiles, Side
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
    staged: Kept
    late: Kept


def _statements(scope: Scope, roots: Sequence[Node], print_into: Callable[[Scope], object]) -> Statements:
    inner = scope.block()
    reached = walk(roots, lambda node: node in scope.known or node in scope.states)
    print_into(inner)
    return Statements(inner.text(), frozenset().union(*(n.axes for n in reached if isinstance(n, Address))))


def _in_loops(
    scope: Scope, loops: Sequence[str], roots: Sequence[Node], body: Callable[[Scope], object]
) -> None:
    """Prints a body inside short loops, after whatever it needs that is the same all along them."""
    if not loops:
        body(scope)
        return
    scope.values(invariants(roots, loops), keep=True)
    inner = scope.block()
    body(inner)
    scope.loops(loops, inner.text())


def _kept(scope: Scope, values: Sequence[Node], noun: str, written: str, read: str) -> Kept:
    """`written` and `read` are formats for a value's place, from its array's `name` and its `subscripts`."""
    symbols = scope.symbols

    def short_loops(value: Node) -> list[str]:
        return [
            loop for loop, extent in symbols.serial.items() if isinstance(extent, int) and loop in value.axes
        ]

    def array(value: Node) -> Array:
        reads = (node.buffer.name.split()[0] for node in walk([value]) if isinstance(node, Read))
        name = symbols.names.of((value, noun), f"{scope.label(value) or next(reads, 'index')}_{noun}")
        dimensions = "".join(f"[{symbols.serial[loop]}]" for loop in short_loops(value))
        subscripts = "".join(f"[{symbols.loop(loop)}]" for loop in short_loops(value))
        return Array(name, c_type(value.dtype), dimensions, subscripts)

    # Widest first, so that a struct of them has no holes.
    arrays = {value: array(value) for value in sorted(values, key=lambda value: -value.dtype.size)}

    def assign(inner: Scope, group: Sequence[Node]) -> None:
        for value, code in zip(group, inner.values(group), strict=True):
            inner.lines.append(f"{written.format(**vars(arrays[value]))} = {code};")

    def fill(inner: Scope) -> None:
        for loops, alike in groupby(sorted(arrays, key=short_loops), short_loops):
            group = list(alike)
            _in_loops(inner, loops, group, lambda innermost, group=group: assign(innermost, group))  # type: ignore[misc]

    known = {value: Code(read.format(**vars(array))) for value, array in arrays.items()}
    return Kept(list(arrays.values()), _statements(scope, values, fill), known)


def _side(scope: Scope, tiling: PairTiles, number: int) -> SideView:
    side = tiling.sides[number]
    noun, counter, thread = (("row", "r", "down"), ("column", "c", "across"))[number]
    held = f"{{name}}[{counter}]{{subscripts}}"
    staged = (
        ("{name}{subscripts}.at(depth, place)", f"{{name}}{{subscripts}}.own(depth, {thread}, {counter})")
        if tiling.depth
        else ("records[place].{name}{subscripts}", "record.{name}{subscripts}")
    )
    return SideView(
        side,
        noun,
        counter,
        thread,
        bare(scope, side.free),
        held=_kept(scope, side.values.held, f"{noun}s", held, held),
        staged=_kept(scope, side.values.staged, "tile" if tiling.depth else noun, *staged),
        late=_kept(scope, side.values.late, f"{noun}s", held, held),
    )


def _knowing(scope: Scope, *kept: Kept) -> Scope:
    inner = scope.block()
    for values in kept:
        inner.known.update(values.known)
    return inner


def _with_states(scope: Scope, states: StateType, place: str) -> Scope:
    inner = scope.block()
    inner.states.update({fold: states.places(fold, place) for fold in states.members})
    return inner


def _taking_in(scope: Scope, states: StateType, place: str, loops: Sequence[str] = ()) -> Statements:
    roots = [child for fold in states.members for child in fold.children]

    def take_in(inner: Scope) -> None:
        for fold in states.members:
            # Several sweeps need a whole batch of elements, and here they come one at a time.
            sweep = fold.reducer.sweeps[0] if len(fold.reducer.sweeps) == 1 else None
            inner.take_in(fold, fold.reducer, sweep, states.places(fold, place))

    return _statements(scope, roots, lambda inner: _in_loops(inner, loops, roots, take_in))


def describe_pairs(scope: Scope, tiling: PairTiles) -> dict[str, Any]:
    symbols, nest = scope.symbols, scope.symbols.kernel.nest
    rows, columns = sides = [_side(scope, tiling, number) for number in range(2)]
    each_term = _knowing(scope, rows.held, columns.held, rows.staged, columns.staged)
    told: dict[str, Any] = {"sides": sides, "batch": bare(scope, tiling.batch), "deep": None, "swept": None}
    each_pair = each_term
    if tiling.depth:
        deep = state_type(scope, tiling.deep, "OfPair")
        told |= {
            "deep": deep,
            "terms": bare(scope, tiling.depth),
            "each_term": _taking_in(each_term, deep, "pairs[r][c]"),
        }
        each_pair = _with_states(
            _knowing(scope, rows.held, columns.held, rows.late, columns.late), deep, "pairs[r][c]"
        )
    if tiling.order:
        told |= describe_order(scope, tiling, reading=each_pair)
        return told | {
            "each_pair": replace(_statements(each_pair, tiling.pair_work, id), text=told["operand_setup"])
        }
    if not tiling.sweeps:
        return told | {
            "each_pair": _statements(each_pair, nest.stores, lambda inner: inner.stores(nest.stores))
        }
    swept = state_type(scope, nest.stages[0])
    carried = [(symbols.loop(loop), symbols.serial[loop]) for loop in tiling.carried]
    place = "states[r]" + "".join(f"[{variable}]" for variable, _ in carried)
    finishing = _with_states(scope, swept, place)
    for fold in (fold for fold in swept.members if fold.axes.isdisjoint(tiling.carried)):
        finishing.states[fold] = swept.places(fold, "states[r]" + "[0]" * len(carried))
    finishing.stores(nest.stores, tiling.carried)
    return told | {
        "swept": swept,
        "carried": carried,
        "state": place,
        "each_pair": _taking_in(each_pair, swept, place, tiling.carried),
        "epilogue": finishing.text(),
    }
