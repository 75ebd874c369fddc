"""What the stencil template is told about each phase of the work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.halos import Cells, Digit, Term, Tiles, digits_of, load_of, padding_of, summed
from kgen.emit.neighbourhoods import Array, Neighbourhood, dimensions, subscripts
from kgen.emit.parts import Unrolled, element_type, points
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type
from kgen.ir.nodes import Node
from kgen.lower.nest import Fold, Store
from kgen.schedule.stencils import Phase, Stencil
from kgen.target import PACK_BYTES
from kgen.tile.packing import WORD
from kgen.tile.patches import Step


@dataclass(frozen=True)
class Window:
    """Folds whose loops go around a patch's points."""

    states: list[str]
    points: list[Unrolled]
    start: str
    rolled: list[Unrolled]
    arrays: list[Array]
    loops: list[Unrolled]
    body: str


@dataclass(frozen=True)
class Line:
    """One line of a patch, on its way to a tile or an array."""

    declaration: str
    elements: str
    alignment: int
    memory: str
    # Stores one of its elements.
    single: str = ""
    # If the store has a guard: whether the whole line passes it, and the statements that that needs.
    is_inside: str = ""
    testing: str = ""


@dataclass(frozen=True)
class Place:
    """Where a patch of results is, and the tests of how much of it exists."""

    indices: list[tuple[str, Code]]
    is_past: str
    row_exists: str
    line_exists: str
    point_exists: str


@dataclass(frozen=True)
class Work:
    labels: list[str]
    shape: str
    is_paired: bool
    reloads: bool
    digits: list[Digit]
    count: int
    windows: list[Window]
    arrays: list[Array]
    rows: list[Unrolled]
    # The loops that work a line out, and those over its elements.
    across: list[Unrolled]
    elements: list[Unrolled]
    body: str
    lines: list[Line]
    # Results have the one, and tiles the other.
    place: Place | None = None
    paddings: Sequence[Cells] = ()

    @property
    def width(self) -> int:
        return points(self.elements)


def describe_stencil(scope: Scope, tiling: Stencil) -> dict[str, Any]:
    tiles = Tiles(scope, tiling)
    loads = [load_of(tiles, tile) for tile in tiling.loaded]
    return {
        "shape": _shape([extent.length for extent in tiling.phases[-1].box]),
        "tiles": [tiles.declared(tile) for tile in tiling.tiles],
        "origins": [(tiles.origin(loop), length) for loop, length in tiling.tile],
        "loads": loads,
        "awaits": any(load.copy and load.copy.is_async for load in loads),
        "phases": [_Patch(tiles, tiling, phase).work() for phase in tiling.phases],
    }


def _shape(lengths: Sequence[int]) -> str:
    return " x ".join(str(length) for length in lengths if length > 1) or "1"


def _counting(loops: Sequence[Unrolled]) -> Code:
    return summed((Code(name), points(loops[i + 1 :])) for i, (name, _) in enumerate(loops))


class _Patch(Neighbourhood):
    def __init__(self, tiles: Tiles, tiling: Stencil, phase: Phase) -> None:
        super().__init__(tiles, tiling, phase)
        self.rows = [side.axis for side in phase.layout.rows]
        self.across, self.elements = (
            self.loops({loop: span for loop, span in spans.items() if loop not in self.rows})
            for spans in (self.frame, self.patch)
        )

    def work(self) -> Work:
        phase, tiles = self.phase, self.tiles
        windows, arrays = [self._window(step) for step in phase.steps[:-1]], self.arrays(phase.steps[-1])
        stores = [store for store in self.symbols.kernel.stores if isinstance(store, Store)]
        roots = self.worked([tile.stage.value for tile in phase.tiles] or [store.value for store in stores])
        inner = self.entered(roots, phase.box, self.frame, phase.steps[-1])
        labels = [tiles.label(tile.stage) for tile in phase.tiles] or [
            s.buffer.name.split()[0] for s in stores
        ]
        names = [self.scope.variable(f"{label}_{'pairs' if phase.is_paired else 'line'}") for label in labels]
        inner.variables |= {*names}
        targets = [f"{name}[{_counting(self.across)}]" for name in names]
        place, lines = (
            (None, self._into_tiles(names, targets)) if phase.tiles else self._into_arrays(stores, names)
        )
        values = inner.values(roots, unnamed=True)
        steps = [
            (tiles.corner(e.side.axis), e.length // n, n) for e, n in zip(phase.box, phase.patch, strict=True)
        ]
        return Work(
            labels,
            _shape(phase.patch),
            phase.is_paired,
            phase.reloads,
            *digits_of(steps),
            windows,
            arrays,
            self.loops({loop: self.frame[loop] for loop in self.rows}),
            self.across,
            self.elements,
            "\n".join(
                [inner.text(), *(f"{to} = {value};" for to, value in zip(targets, values, strict=True))]
            ),
            lines,
            place,
            [padding_of(tiles, tile) for tile in phase.tiles if tile.stage.is_padded],
        )

    def _window(self, step: Step) -> Window:
        folds = [fold for fold in self.worked(step.folds) if isinstance(fold, Fold)]
        loops, declared, starting, states = (
            self.loops(self.frame),
            [],
            self.scope.block(),
            dict[Node, State](),
        )
        for fold in folds:
            reducer = fold.reducer
            names = {slot.name: self.scope.variable(slot.name) for slot in reducer.fields}
            declared += [
                f"{c_type(slot.dtype)} {names[slot.name]}{dimensions(loops)}" for slot in reducer.fields
            ]
            states[fold] = {field: name + subscripts(loops) for field, name in names.items()}
            starting.variables |= {*names.values()}
            empty = zip(states[fold].values(), starting.rule(reducer, reducer.empty, {}), strict=True)
            starting.lines += [f"{place} = {code};" for place, code in empty]
        arrays, operands = self.arrays(step), [child for fold in folds for child in fold.children]
        inner = self.entered(operands, self.phase.box, self.frame, step)
        inner.values(operands * (len(folds) > 1), keep=True)
        for fold in folds:
            sweeps = fold.reducer.sweeps
            is_single = len(sweeps) == 1 and not sweeps[0].then
            inner.take_in(fold, fold.reducer, sweeps[0] if is_single else None, states[fold])
        self.scope.states.update(states)
        own, count = (
            [(self.symbols.loop(loop), self.windows[loop]) for loop in folds[0].loops],
            len(step.rolled),
        )
        self.leave(starting, loops)
        self.leave(inner, [*own, *loops])
        return Window(declared, loops, starting.text(), own[:count], arrays, own[count:], inner.text())

    def _line(self, name: str, element: str, alignment: int, memory: str) -> Line:
        if self.phase.is_paired:
            return Line(f"int {name}[{points(self.across)}]", f"unpaired({name})", alignment, memory)
        return Line(f"{element} {name}[{points(self.across)}]", name, alignment, memory)

    def _into_tiles(self, names: Sequence[str], targets: list[str]) -> list[Line]:
        """Where a line fills no whole words, its target becomes the tile itself."""
        lines = []
        for number, (tile, name) in enumerate(zip(self.phase.tiles, names, strict=True)):
            if (size := points(self.elements) * tile.dtype.size) % WORD:
                targets[number] = self.in_tile(tile, self.patch, [*self.patch])
            else:
                first = self.in_tile(tile, self.patch, self.rows)
                lines.append(self._line(name, c_type(tile.dtype), math.gcd(size, PACK_BYTES), first))
        return lines

    def _tested(self, line: Line, guard: Node, ends: Sequence[dict[str, Code]]) -> Line:
        """A guard bounds indices that ascend along a line, so it holds throughout if it does at both ends."""
        tests = dict[tuple[str, str], None]()
        for end in ends:
            here = self.scope.block()
            here.indices = end
            (test,) = here.values([guard])
            tests[here.text(), test.text] = None
        if not any(setup for setup, _ in tests):
            return replace(line, is_inside=" && ".join(test for _, test in tests))
        flag = self.scope.variable("is_whole")
        blocks = (f"{{\n{setup}\n{flag} &= {test};\n}}" for setup, test in tests)
        return replace(line, is_inside=flag, testing="\n".join([f"bool {flag} = true;", *blocks]))

    def _into_arrays(self, stores: Sequence[Store], names: Sequence[str]) -> tuple[Place, list[Line]]:
        phase, tiling, symbols = self.phase, self.tiling, self.symbols
        indices, first, last, point, past, exists = [], {}, {}, {}, [], {}
        for extent in phase.box:
            side, span, size = extent.side, self.patch[extent.side.axis], symbols.number(extent.size)
            name, loop = symbols.loop(side.axis), side.axis
            corner: list[Term] = [(Code(name), 1)] * bool(side.along)
            if side.along and not extent.is_batch:
                indices.append((name, self.tiles.index(side, self.start(span.start))))
            point[loop] = summed([*corner, *self.stepped(loop, span)])
            first[loop] = point[loop] if loop in self.rows else summed(corner)
            last[loop] = point[loop] if loop in self.rows else summed([*corner, (None, span.length - 1)])
            past += [f"{name} >= {size}"] * bool(span.start.steps)
            exists[loop] = f"{point[loop]} < {size}" * bool(side.along and span.length > 1)
        lines, lane = [], phase.box[phase.layout.line]
        for store, name, alignment in zip(stores, names, tiling.packs, strict=True):
            memory = f"{symbols.buffer(store.buffer)}[{replace(self.scope, indices=first).address(store.at)}]"
            line, single = self._line(name, element_type(store), alignment, memory), self.scope.block()
            single.known[store.value] = Code(f"{line.elements}[{_counting(self.elements)}]")
            single.indices = point
            single.stores([store])
            line = replace(line, single=single.text())
            lines.append(
                self._tested(line, store.guard, [first, last]) if store.guard and alignment else line
            )
        is_whole = (
            f"{first[lane.side.axis]} + {phase.patch[phase.layout.line]} <= {symbols.number(lane.size)}"
        )
        ragged = (test * tiling.is_ragged for test in (is_whole, exists.pop(lane.side.axis)))
        return Place(indices, " || ".join(past), " && ".join(filter(None, exists.values())), *ragged), lines
