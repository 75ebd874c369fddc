"""What the stencil template is told about each thread's patches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.halos import (
    Cells,
    Digit,
    Term,
    Tiles,
    all_of,
    digits_of,
    element_of,
    load_of,
    padding_of,
    summed,
)
from kgen.emit.parts import Unrolled, element_type
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type
from kgen.ir.nodes import Node, walk
from kgen.ir.stencils import Shift, Tap, is_tap
from kgen.lower.loops import label_of
from kgen.lower.nest import Fold, Store
from kgen.schedule.stencils import Phase, Stencil
from kgen.target import PACK_BYTES
from kgen.tile.halos import Extent, SharedTile
from kgen.tile.packing import WORD
from kgen.tile.patches import Held, Span, Step, frame_of, span_of


@dataclass(frozen=True)
class Array:
    """In registers."""

    type: str
    name: str
    loops: list[Unrolled]
    body: str

    @property
    def dimensions(self) -> str:
        return _dimensions(self.loops)


@dataclass(frozen=True)
class Window:
    states: list[str]
    points: list[Unrolled]
    start: str
    rolled: list[Unrolled]
    arrays: list[Array]
    loops: list[Unrolled]
    body: str

    @property
    def dimensions(self) -> str:
        return _dimensions(self.points)


@dataclass(frozen=True)
class Pack:
    """One line of a patch, on its way to a tile or an array."""

    type: str
    name: str
    alignment: int
    memory: str
    # Stores one of its elements.
    single: str = ""


@dataclass(frozen=True)
class Work:
    title: str
    shape: str
    tile: SharedTile | None
    digits: list[Digit]
    count: int
    windows: list[Window]
    arrays: list[Array]
    rows: list[Unrolled]
    line: list[Unrolled]
    body: str
    packs: list[Pack]
    padding: Cells | None = None
    # Where a patch of results is, and the tests of whether it, a row, a whole line and a point exist.
    places: Sequence[tuple[str, Code]] = ()
    is_past: str = ""
    row_exists: str = ""
    is_whole: str = ""
    point_exists: str = ""

    @property
    def width(self) -> int:
        return math.prod(extent for _, extent in self.line)


def describe_stencil(scope: Scope, tiling: Stencil) -> dict[str, Any]:
    tiles = Tiles(scope, tiling)
    loads = [load_of(tiles, tile) for tile in tiling.loaded]
    return {
        "shape": _shape([extent.length for extent in tiling.phases[-1].box]),
        "tiles": [tiles.declared(tile) for tile in tiling.tiles],
        "origins": [(tiles.origin(loop), length) for loop, length in tiling.tile],
        "loads": loads,
        "awaits": any(load.copy and load.copy.is_async for load in loads),
        "phases": [_Patch(tiles, phase).work() for phase in tiling.phases],
    }


def _shape(lengths: Sequence[int]) -> str:
    return " x ".join(str(length) for length in lengths if length > 1) or "1"


def _dimensions(loops: Sequence[Unrolled]) -> str:
    return "".join(f"[{extent}]" for _, extent in loops)


def _subscripts(loops: Sequence[Unrolled]) -> str:
    return "".join(f"[{variable}]" for variable, _ in loops)


class _Patch:
    def __init__(self, tiles: Tiles, phase: Phase) -> None:
        self.tiles, self.phase, self.symbols = tiles, phase, tiles.symbols
        self.scope, self.frame = tiles.scope.block(), dict(frame_of(phase.box, phase.patch))
        self.windows = {loop: n for loop, n in self.symbols.serial.items() if isinstance(n, int)}
        # The multiple that each variable moves by.
        self.units = {loop: span.length for loop, span in self.frame.items()}
        self.names: dict[Held, str] = {}

    def step_variable(self, loop: str) -> str:
        return self.tiles.named(loop, f"d{label_of(loop)}")

    def loops(self, frame: Mapping[str, Span]) -> list[Unrolled]:
        return [(self.step_variable(loop), span.length) for loop, span in frame.items() if span.length > 1]

    def stepped(self, loop: str, span: Span) -> list[Term]:
        return [(Code(self.step_variable(loop)), 1)] * (span.length > 1)

    def start(self, start: Shift) -> list[Term]:
        """Of a span, from the tile's first point."""
        names = (
            self.tiles.corner(loop) if loop in self.frame else self.symbols.loop(loop)
            for loop, _ in start.steps
        )
        return [
            *((Code(name), n) for name, (_, n) in zip(names, start.steps, strict=True)),
            (None, start.offset),
        ]

    def entered(
        self, roots: Sequence[Node], box: Sequence[Extent], frame: Mapping[str, Span], step: Step
    ) -> Scope:
        """A block for one point of a frame, in which taps read registers."""
        tiles, inner = self.tiles, self.scope.block()
        indices = {}
        for extent in box:
            loop, span = extent.side.axis, frame[extent.side.axis]
            terms = [(Code(tiles.origin(extent.side.along)), extent.side.scale)] if extent.side.along else []
            index = summed([*terms, *self.start(span.start), *self.stepped(loop, span)])
            indices[loop] = tiles.padded(extent, index, None)
        around = {**frame, **{loop: Span(Shift(((loop, 1),)), 1) for loop in step.rolled}}
        for tap in walk(roots, lambda node: is_tap(node) or node in inner.states):
            if isinstance(tap, Tap):
                inner.known[tap] = inner.known[tap.source] = self.element(tap, around, step)
        return replace(inner, indices=indices)

    def element(self, tap: Tap, frame: Mapping[str, Span], step: Step) -> Code:
        spans = [span_of(index, frame, self.windows) for index in tap.shifts]
        held = next(held for held in step.held if held.stage is tap.source and held.has(spans))
        places: dict[str, list[Term]] = {}
        for side, index, own in zip(tap.source.sides, tap.shifts, held.spans, strict=True):
            terms: list[Term] = [(None, index.offset - own.start.offset)]
            for loop, n in index.steps:
                inside = (
                    [(None, frame[loop].start.offset), *self.stepped(loop, frame[loop])]
                    if loop in frame
                    else [(Code(self.symbols.loop(loop)), 1)]
                )
                terms += [(code, own * n) for code, own in inside]
            places[side.axis] = terms
        if not held.is_loaded:
            indices = (summed(places[loop]) for loop, span in held.frame if span.length > 1)
            return Code(self.names[held] + "".join(f"[{index}]" for index in indices))
        tile, spans_of = self.tiles.of[held.stage], dict(held.frame)
        if held not in self.names:
            return element_of(tile, self.in_tile(tile, spans_of, places))
        line, steps = tile.box[tile.layout.line :], self._line_steps(tile)
        rows = (
            summed(places[e.side.axis])
            for e in tile.box[: tile.layout.line]
            if spans_of[e.side.axis].length > 1
        )
        terms = [
            (code, n * step) for e, step in zip(line, steps, strict=True) for code, n in places[e.side.axis]
        ]
        terms += [
            (None, (spans_of[e.side.axis].start.offset - e.start) * step)
            for e, step in zip(line, steps, strict=True)
        ]
        terms.append((None, -self.run(held)[0]))
        return element_of(tile, self.names[held] + "".join(f"[{i}]" for i in (*rows, summed(terms))))

    def _line_steps(self, tile: SharedTile) -> list[int]:
        line = tile.box[tile.layout.line :]
        return [math.prod(extent.length for extent in line[i + 1 :]) for i in range(len(line))]

    def in_tile(self, tile: SharedTile, spans: Mapping[str, Span], places: Mapping[str, list[Term]]) -> str:
        """The cell that is so far into these spans."""
        found = []
        for extent in tile.box:
            loop = extent.side.axis
            terms = [*self.start(spans[loop].start), (None, -extent.start), *places.get(loop, ())]
            found.append(
                [*(term for term in terms if term[0]), (None, sum(n for code, n in terms if not code))]
            )
        return self.tiles.cell(tile, found)

    def run(self, held: Held) -> tuple[int, int, int]:
        """Of the aligned packs that cover a line: their start and length in elements, and their alignment."""
        tile, spans = self.tiles.of[held.stage], dict(held.frame)
        lane, channels, size = tile.box[tile.layout.line], tile.layout.channels, tile.dtype.size
        span = spans[lane.side.axis]
        moves = (step * self.units.get(loop, 1) * channels * size for loop, step in span.start.steps)
        is_fixed = not any(spans[side.axis].start.steps for side in tile.layout.packed)
        alignment = math.gcd(PACK_BYTES, tile.line_elements * size, *moves) if is_fixed else 0
        unit, first = max(alignment // size, 1), (span.start.offset - lane.start) * channels
        end = first + span.length * channels
        return first - first % unit, end + -end % unit - (first - first % unit), alignment

    def arrays(self, step: Step) -> list[Array]:
        found = []
        for held in step.held:
            label, frame = self.tiles.label(held.stage), dict(held.frame)
            if not held.is_loaded:
                name, loops = self.scope.variable(f"{label}_near"), self.loops(frame)
                inner = self.entered([held.stage.value], self.tiles.tiling.extents[held.stage], frame, step)
                (value,) = inner.values([held.stage.value])
                found.append(
                    Array(
                        c_type(held.stage.dtype),
                        name,
                        loops,
                        f"{inner.text()}\n{name}{_subscripts(loops)} = {value};",
                    )
                )
                self.names[held] = name
            elif (run := self.run(held))[2] >= WORD:
                found.append(self.loaded(held, *run))
        return found

    def loaded(self, held: Held, first: int, length: int, alignment: int) -> Array:
        tile, frame = self.tiles.of[held.stage], dict(held.frame)
        name = self.names[held] = self.scope.variable(f"{self.tiles.label(held.stage)}_near")
        line, lane = tile.layout.line, tile.box[tile.layout.line]
        rows = {extent.side.axis: frame[extent.side.axis] for extent in tile.box[:line]}
        moving = [(loop, n * tile.layout.channels) for loop, n in frame[lane.side.axis].start.steps]
        flat = replace(tile, box=(*tile.box[:line], replace(lane, start=0, length=tile.line_elements)))
        spans = {**rows, lane.side.axis: Span(Shift(tuple(moving), first), length)}
        cell = self.in_tile(flat, spans, {loop: self.stepped(loop, span) for loop, span in rows.items()})
        body = f"{name}{_subscripts(self.loops(rows))} = load<{length}, {alignment}>(&{cell});"
        return Array(f"Pack<{c_type(tile.dtype)}, {length}>", name, self.loops(rows), body)

    def window(self, step: Step) -> Window:
        folds, points = [fold for fold in step.folds if isinstance(fold, Fold)], self.loops(self.frame)
        declared, starting, states = [], self.scope.block(), dict[Node, State]()
        for fold in folds:
            names = {slot.name: self.scope.variable(slot.name) for slot in fold.reducer.fields}
            declared += [f"{c_type(slot.dtype)} {names[slot.name]}" for slot in fold.reducer.fields]
            states[fold] = {field: name + _subscripts(points) for field, name in names.items()}
            starting.variables |= {*names.values()}
            empty = starting.rule(fold.reducer, fold.reducer.empty, {})
            starting.lines += [
                f"{place} = {code};" for place, code in zip(states[fold].values(), empty, strict=True)
            ]
        arrays, operands = self.arrays(step), [child for fold in folds for child in fold.children]
        inner = self.entered(operands, self.phase.box, self.frame, step)
        inner.values(operands * (len(folds) > 1), keep=True)
        for fold in folds:
            sweeps = fold.reducer.sweeps
            is_simple = len(sweeps) == 1 and not sweeps[0].then
            inner.take_in(fold, fold.reducer, sweeps[0] if is_simple else None, states[fold])
        self.scope.states.update(states)
        loops = [(self.symbols.loop(loop), self.windows[loop]) for loop in folds[0].loops]
        count = len(step.rolled)
        return Window(declared, points, starting.text(), loops[:count], arrays, loops[count:], inner.text())

    def work(self) -> Work:
        phase, tiles, tile = self.phase, self.tiles, self.phase.tile
        windows = [self.window(step) for step in phase.steps[:-1]]
        arrays, sides = self.arrays(phase.steps[-1]), list(self.frame.items())
        roots = [tile.stage.value] if tile else self.symbols.kernel.stores
        inner = self.entered(roots, phase.box, self.frame, phase.steps[-1])
        rows, line = (
            self.loops(dict(part)) for part in (sides[: phase.layout.line], sides[phase.layout.line :])
        )
        within = summed(
            (Code(name), math.prod(n for _, n in line[i + 1 :])) for i, (name, _) in enumerate(line)
        )
        steps = [
            (tiles.corner(e.side.axis), e.length // n, n) for e, n in zip(phase.box, phase.patch, strict=True)
        ]
        common = Work("", _shape(phase.patch), tile, *digits_of(steps), windows, arrays, rows, line, "", [])
        return (
            self._of_stage(common, tile, inner, within) if tile else self._of_results(common, inner, within)
        )

    def _of_stage(self, work: Work, tile: SharedTile, inner: Scope, within: Code) -> Work:
        label, line = self.tiles.label(tile.stage), self.phase.layout.line
        name, size = self.tiles.named(tile.stage, f"{label}_pack"), work.width * tile.dtype.size
        stepped = [(loop, self.stepped(loop, span)) for loop, span in self.frame.items()]
        (value,) = inner.values([tile.stage.value])
        if size % WORD:
            place, packs = self.in_tile(tile, self.frame, dict(stepped)), []
        else:
            first = self.in_tile(tile, self.frame, dict(stepped[:line]))
            place, packs = (
                f"{name}[{within}]",
                [Pack(c_type(tile.dtype), name, math.gcd(size, PACK_BYTES), first)],
            )
        body = f"{inner.text()}\n{place} = {value};"
        return replace(
            work, title=f"Work out `{label}`", body=body, packs=packs, padding=padding_of(self.tiles, tile)
        )

    def _of_results(self, work: Work, inner: Scope, within: Code) -> Work:
        phase, tiles, symbols = self.phase, self.tiles, self.symbols
        stores = [store for store in symbols.kernel.stores if isinstance(store, Store)]
        names = {store: tiles.named(store, f"{store.buffer.name.split()[0]}_pack") for store in stores}
        replace(inner, targets={store: f"{name}[{within}]" for store, name in names.items()}).stores(stores)
        places, first, point, past, exists = [], {}, {}, [], dict[str, str]()
        for extent in phase.box:
            loop, span, size = extent.side.axis, self.frame[extent.side.axis], symbols.number(extent.size)
            corner = [(Code(symbols.loop(loop)), 1)] * bool(extent.side.along or span.start.steps)
            if corner and not extent.is_batch:
                places.append(
                    (
                        symbols.loop(loop),
                        summed(
                            [
                                *[(Code(tiles.origin(loop)), 1)] * bool(extent.side.along),
                                *self.start(span.start),
                            ]
                        ),
                    )
                )
            point[loop] = summed([*corner, *self.stepped(loop, span)])
            first[loop] = (
                summed(corner) if extent.side in phase.layout.sides[phase.layout.line :] else point[loop]
            )
            past += [f"{symbols.loop(loop)} >= {size}"] * bool(extent.side.along and span.start.steps)
            exists |= {loop: f"{point[loop]} < {size}"} if extent.side.along and span.length > 1 else {}
        lane = phase.box[phase.layout.line]
        lane_exists, packs = exists.pop(lane.side.axis, ""), []
        for store, alignment in zip(stores, tiles.tiling.packs, strict=True):
            single = replace(self.scope.block(), indices=point)
            single.known[store.value] = Code(f"{names[store]}[{within}]")
            single.stores([store])
            memory = f"{symbols.buffer(store.buffer)}[{replace(single, indices=first).address(store.at)}]"
            packs.append(Pack(element_type(store), names[store], alignment, memory, single.text()))
        is_ragged, width = tiles.tiling.is_ragged, phase.patch[phase.layout.line]
        return replace(
            work,
            title=f"Work out {', '.join(f'`{symbols.buffer(store.buffer)}`' for store in stores)}",
            body=inner.text(),
            packs=packs,
            places=places,
            is_past=" || ".join(past),
            row_exists=all_of(exists.values()),
            is_whole=f"{symbols.loop(lane.side.axis)} + {width} <= {symbols.number(lane.size)}" * is_ragged,
            point_exists=lane_exists * is_ragged,
        )
