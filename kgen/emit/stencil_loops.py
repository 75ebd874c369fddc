"""What the CPU's stencil template is told about each phase of a tile."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kgen.emit.dependence import invariants
from kgen.emit.halos import Cells, Term, Tiles, filled_from_memory, filled_from_tile, summed
from kgen.emit.parts import Unrolled, points
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type, spell_element
from kgen.ir.nodes import Node, walk
from kgen.ir.stencils import FILL, Tap, is_tap
from kgen.lower.loops import label_of
from kgen.lower.nest import Fold, Store
from kgen.schedule.stencil_loops import Lines, StencilLoops
from kgen.tile.byte_pairs import in_bytes
from kgen.tile.halos import Extent

# A loop's variable, start, end and step.
Loop = tuple[str, object, object, int]


@dataclass(frozen=True)
class Sweep:
    """Inside the `rolled` loops: some statements, some other sweeps, and then a body for every lane."""

    body: str
    before: str = ""
    inside: Sequence["Sweep"] = ()
    rolled: Sequence[Loop] = ()


@dataclass(frozen=True)
class Border:
    """The cells of a line that lie outside their stage."""

    # Where the line starts in the stage and where the stage ends, and the test that the line is inside it.
    first: Code
    size: int | str
    has_inside: str
    cells: list[Cells]


@dataclass(frozen=True)
class Work:
    labels: list[str]
    is_loaded: bool
    # Each loop's variable and its end.
    rows: list[tuple[str, Code]]
    lane: tuple[str, Code]
    channels: list[Unrolled]
    # The lanes for each point of the line, and the channels that each lane takes by itself.
    spread: int
    unrolled: list[Unrolled]
    lanes: int
    places: list[tuple[str, Code]] = field(default_factory=list)
    sweep: Sweep | None = None
    border: Border | None = None


def describe_stencil_loops(scope: Scope, tiling: StencilLoops) -> dict[str, Any]:
    tiles = Tiles(scope, tiling)
    origins = [
        (tiles.origin(loop), _count(tiles, loop), length, scope.symbols.number(extent.size))
        for loop, length in tiling.tile
        for extent in tiling.phases[-1].box
        if extent.side.axis == loop
    ]
    return {
        "tiles": [tiles.declared(tile) for tile in tiling.tiles],
        "origins": origins,
        "phases": [_Phase(tiles, tiling, phase).work() for phase in tiling.phases],
    }


def _count(tiles: Tiles, loop: str) -> str:
    """How many of a tile's points exist."""
    return tiles.named(loop, f"{label_of(loop)}_count")


class _Phase:
    def __init__(self, tiles: Tiles, tiling: StencilLoops, phase: Lines) -> None:
        self.tiles, self.tiling, self.phase, self.symbols = tiles, tiling, phase, tiles.symbols
        line = phase.layout.line
        self.rows, self.lane, self.packed = phase.box[:line], phase.box[line], phase.box[line + 1 :]
        self.line = [extent.side.axis for extent in phase.box[line:]]
        self.channels = [(self._corner(extent), extent.length) for extent in self.packed if extent.length > 1]
        self.unrolled = [] if phase.is_flat else self.channels
        # From the box's start to a cell, and to the cell of lane `v`.
        self.cell: dict[Extent, list[Term]] = {
            e: [(Code(self._corner(e)), 1)] * (e.length > 1 or e == self.lane) for e in phase.box
        }
        self.places: dict[Extent, list[Term]] = self.cell | {
            extent: [] for extent in phase.box[line:] if phase.is_flat
        }
        self.places[phase.box[-1] if phase.is_flat else self.lane] = [(Code("v"), 1)]
        self.wide = dict(phase.wide)

    def _corner(self, extent: Extent) -> str:
        return self.tiles.corner(extent.side.axis)

    def _end(self, extent: Extent) -> tuple[str, Code]:
        """A tile at the far end is cut short, and its stages with it."""
        side, terms = extent.side, list[Term]([(None, extent.length)])
        if side.along and (length := dict(self.tiling.tile)[side.along]) > 1:
            terms += [(Code(_count(self.tiles, side.along)), side.scale), (None, -length * side.scale)]
        return self._corner(extent), summed(terms)

    def _index(self, extent: Extent, place: Sequence[Term]) -> Code:
        return self.tiles.index(extent.side, [(None, extent.start), *place])

    def work(self) -> Work:
        phase, tiles = self.phase, self.tiles
        stores = [store for store in self.symbols.kernel.stores if isinstance(store, Store)]
        is_loaded = any(not tile.stage.taps for tile in phase.tiles)
        scope, places = self._entered(is_loaded)
        return Work(
            [tiles.label(tile.stage) for tile in phase.tiles] or [s.buffer.name.split()[0] for s in stores],
            is_loaded,
            [self._end(extent) for extent in self.rows if extent.length > 1],
            self._end(self.lane),
            self.channels,
            points(self.channels) // points(self.unrolled),
            self.unrolled,
            phase.lanes,
            places,
            self._sweep(scope, [tile.stage.value for tile in phase.tiles] or stores),
            self._border(is_loaded),
        )

    def _entered(self, is_loaded: bool) -> tuple[Scope, list[tuple[str, Code]]]:
        """A block for one line, and the indices of that line."""
        scope, indices, places = self.tiles.scope.block(), {}, list[tuple[str, Code]]()
        for extent, place in self.places.items():
            loop, index = extent.side.axis, self._index(extent, place)
            # Only a stage's own cells come from memory in vectors, but all of a halo is worked out.
            if self.phase.tiles and (extent in self.rows or not (is_loaded or self.phase.is_flat)):
                index = self.tiles.padded(extent, index, extent.side.outside if is_loaded else None)
            if extent in self.rows and not extent.is_batch:
                places.append((self.symbols.loop(loop), index))
            else:
                indices[loop] = index
        return replace(scope, indices=indices), places

    def _element(self, tap: Tap) -> Code:
        tile, shifts = self.tiles.of[tap.source], dict(zip(tap.source.sides, tap.shifts, strict=True))
        own = {e.side.axis: [*place, (None, e.start)] for e, place in self.places.items()}
        places = []
        for extent in tile.box:
            index = shifts[extent.side]
            terms: list[Term] = [(None, index.offset - extent.start)]
            for loop, step in index.steps:
                terms += [(code, n * step) for code, n in own.get(loop, [(Code(self.symbols.loop(loop)), 1)])]
            places.append(terms)
        cell = self.tiles.cell(tile, places)
        return Code(cell) if self.phase.in_bytes else spell_element(cell, tile.dtype, tile.stage.dtype)

    def _sweep(self, scope: Scope, roots: Sequence[Node]) -> Sweep:
        roots = list(map(in_bytes(roots).__getitem__, roots)) if self.phase.in_bytes else roots
        for tap in walk(roots, is_tap):
            if isinstance(tap, Tap):
                scope.known[tap] = scope.known[tap.source] = self._element(tap)
        bound = {extent.side.axis for extent in self.phase.box}
        before, inside = self._prepared(scope, roots, bound)
        inner = scope.block()
        if not self.phase.tiles:
            inner.stores(roots)
        for tile, value in zip(
            self.phase.tiles, inner.values(roots, unnamed=True) if self.phase.tiles else (), strict=True
        ):
            cell = self.tiles.cell(tile, [*self.places.values()])
            inner.lines.append(f"{cell} = {value};")
        return Sweep(inner.text(), before, inside)

    def _prepared(
        self, scope: Scope, roots: Sequence[Node], bound: Collection[str]
    ) -> tuple[str, list[Sweep]]:
        """What is the same for every lane, and then the wide folds, into arrays of states."""
        values = [
            child for root in roots for child in (root.children[1:] if isinstance(root, Store) else [root])
        ]
        same = [node for node in invariants(values, self.line) if node.axes <= {*bound}]
        scope.values([n for n in same if any(isinstance(own, Fold) for own in walk([n], is_tap))], keep=True)
        before, sweeps = scope.text(), []
        while ready := self._ready(scope, roots, bound):
            sweeps += self._folded(scope, ready, bound)
        return before, sweeps

    def _ready(self, scope: Scope, roots: Sequence[Node], bound: Collection[str]) -> list[Fold]:
        """The next wide folds, which can share their loops."""

        def waiting(nodes: Sequence[Node]) -> list[Fold]:
            below = walk(nodes, lambda node: is_tap(node) or node in scope.states)
            folds = (node for node in below if isinstance(node, Fold) and node not in scope.states)
            return [fold for fold in folds if fold in self.wide and fold.axes <= {*bound}]

        ready = [fold for fold in waiting(roots) if not waiting(fold.children)]
        return [f for f in ready if (f.loops, self.wide[f]) == (ready[0].loops, self.wide[ready[0]])]

    def _started(self, scope: Scope, folds: Sequence[Fold], prefix: str) -> tuple[dict[Node, State], Sweep]:
        """Empty states for all the lanes."""
        place = "".join(f"[{name}]" for name, _ in self.unrolled) + "[v - vectors.first]"
        shape = "".join(f"[{length}]" for _, length in self.unrolled) + "[MOST_LANES]"
        declared, states = [], dict[Node, State]()
        for fold in folds:
            fields = fold.reducer.fields
            names = {slot.name: scope.variable(prefix + slot.name) for slot in fields}
            declared += [f"alignas(64) {c_type(slot.dtype)} {names[slot.name]}{shape};" for slot in fields]
            states[fold] = {name: array + place for name, array in names.items()}
        starting = scope.block()
        for fold in folds:
            empty = starting.rule(fold.reducer, fold.reducer.empty, {})
            starting.lines += [
                f"{own} = {code};" for own, code in zip(states[fold].values(), empty, strict=True)
            ]
        return states, Sweep(starting.text(), "\n".join(declared))

    def _folded(self, scope: Scope, folds: Sequence[Fold], bound: Collection[str]) -> list[Sweep]:
        (states, start), rolled, symbols = self._started(scope, folds, ""), self.wide[folds[0]], self.symbols
        loops: list[Loop] = [(symbols.loop(loop), 0, symbols.serial[loop], 1) for loop in rolled.loops]
        if rolled.batch:
            inner, (name, _, end, _) = scope.block(), loops[0]
            first = inner.variable(f"first_{name}")
            parts, fresh = self._started(inner, folds, "batch_")
            loops[0] = name, first, f"min({first} + {rolled.batch}, {end})", 1
            inside, merging = [fresh, *self._sweeps(inner, folds, bound, parts, loops)], inner.block()
            for fold in folds:
                merging.merge(
                    fold.reducer, states[fold], {name: Code(own) for name, own in parts[fold].items()}
                )
            sweeps = [Sweep(merging.text(), "", inside, [(first, 0, end, rolled.batch)])]
        else:
            sweeps = self._sweeps(scope, folds, bound, states, loops)
        scope.states.update(states)
        return [start, *sweeps]

    def _sweeps(
        self,
        scope: Scope,
        folds: Sequence[Fold],
        bound: Collection[str],
        states: Mapping[Node, State],
        loops: Sequence[Loop],
    ) -> list[Sweep]:
        rolled, sweeps = self.wide[folds[0]].loops, []
        for i in range(max(len(fold.reducer.sweeps) or 1 for fold in folds)):
            now = [(fold, sweep) for fold in folds for sweep in (fold.reducer.sweeps or (None,))[i : i + 1]]
            around, then = scope.block(), scope.block()
            operands = [child for fold, _ in now for child in fold.children]
            before, inside = self._prepared(around, operands, {*bound, *rolled})
            lane = around.block()
            inner = lane.block()
            inner.values(operands * (len(now) > 1), keep=True)
            for fold, sweep in now:
                inner.take_in(fold, fold.reducer, sweep, states[fold])
                if sweep and sweep.then:
                    then.update(fold.reducer, sweep.then, states[fold], {})
            lane.loops([loop for loop in folds[0].loops if loop not in rolled], inner.text())
            sweeps.append(Sweep(lane.text(), before, inside, loops))
            if then.lines:
                sweeps.append(Sweep(then.text()))
        return sweeps

    def _border(self, is_loaded: bool) -> Border | None:
        tiles, places = self.tiles, [*self.cell.values()]
        fill = filled_from_memory if is_loaded else filled_from_tile
        padded = [tile for tile in self.phase.tiles if is_loaded or tile.stage.is_padded]
        if not padded:
            return None
        # A line that is padded by a mode is still a line of the array.
        apart = (e for e in self.rows if e.side.outside == FILL or (e.side.outside and not is_loaded))
        tests = [tiles.inside(extent, self._index(extent, self.cell[extent])) for extent in apart]
        first, size = self._index(self.lane, []), self.symbols.number(self.lane.size)
        if not (is_loaded or self.lane.side.outside):
            first, size = Code("0"), self.lane.length
        return Border(
            first, size, " && ".join(tests) or "true", [fill(tiles, tile, places) for tile in padded]
        )
