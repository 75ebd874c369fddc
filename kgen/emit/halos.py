"""What templates are told about a stage's tile: where its cells are, and how they are filled and padded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.emit.printer import Scope
from kgen.emit.spelling import SUM, Code, c_type, spell_sum
from kgen.ir.nodes import Node
from kgen.ir.stencils import FILL, Side, Staged
from kgen.lower.loops import label_of
from kgen.lower.nest import Read
from kgen.schedule.stencil_loops import StencilLoops
from kgen.schedule.stencils import Stencil
from kgen.tile.halos import Extent, SharedTile
from kgen.tile.packing import WORD

Term = tuple[Code | None, int]
# A variable, the items that one step of it spans, its steps, and how far each goes.
Digit = tuple[str, int, int, int]


def digits_of(steps: Sequence[tuple[str, int, int]]) -> tuple[list[Digit], int]:
    """From each variable's steps and their length. Also how many items there are."""
    counts = [count for _, count, _ in steps]
    found = [(name, math.prod(counts[i + 1 :]), count, step) for i, (name, count, step) in enumerate(steps)]
    return [digit for digit in found if digit[2] > 1], math.prod(counts)


def all_of(tests: Iterable[str]) -> str:
    return " && ".join(tests)


class Tiles:
    """The names that all parts of a stencil's kernel share."""

    def __init__(self, scope: Scope, tiling: Stencil | StencilLoops) -> None:
        self.scope, self.symbols, self.tiling = scope, scope.symbols, tiling
        self.of = {tile.stage: tile for tile in tiling.tiles}

    def named(self, key: object, label: str) -> str:
        return self.symbols.names.of((key, label), label)

    def label(self, stage: Staged) -> str:
        labels, value = self.symbols.labels, stage.value
        plain = value.buffer.name.split()[0] if isinstance(value, Read) else None
        return labels.get(value) or plain or labels.get(stage) or f"{self.symbols.wholes[stage]}_part"

    def name(self, tile: SharedTile) -> str:
        return self.named(tile.stage, f"{self.label(tile.stage)}_tile")

    def origin(self, loop: str) -> str:
        is_batch = loop in self.tiling.batch
        return self.symbols.loop(loop) if is_batch else self.named(loop, f"first_{label_of(loop)}")

    def corner(self, loop: str) -> str:
        """Where a thread is in a tile."""
        return self.named(loop, f"tile_{label_of(loop)}")

    def index(self, side: Side, terms: Iterable[Term]) -> Code:
        """In the stage, of what lies so far from the tile's first point."""
        return summed([*([(Code(self.origin(side.along)), side.scale)] if side.along else []), *terms])

    def moves(self, extent: Extent) -> bool:
        """Whether it may be outside the stage."""
        side = extent.side
        if side.along or not isinstance(extent.size, int):
            return side.along not in self.tiling.batch
        return extent.start < 0 or extent.start + extent.length > extent.size

    def typed(self, number: Code | int | str) -> str:
        """As an index. Templates deduce its type from it."""
        index = self.symbols.kernel.index
        return str(number) if index.size == WORD else f"{c_type(index)}({number})"

    def padded(self, extent: Extent, index: Code, mode: str | None) -> Code:
        if not self.moves(extent):
            return index
        size = self.symbols.number(extent.size)
        arguments = (index, size) if extent.side.along else map(self.typed, (index, size))
        return Code(f"pad_{'edge' if mode in (None, FILL) else mode}({', '.join(map(str, arguments))})")

    def inside(self, extent: Extent, index: Code | str, end: object = None) -> str:
        arguments = index, end or self.symbols.number(extent.size)
        return f"is_inside({', '.join(map(str if extent.side.along else self.typed, arguments))})"  # type: ignore[arg-type]

    def cell(self, tile: SharedTile, places: Sequence[Sequence[Term]]) -> str:
        """`places` has the terms of its position along each side."""
        line, box = tile.layout.line, tile.box
        rows = [summed(own) for own, extent in zip(places[:line], box, strict=False) if extent.length > 1]
        along = zip(places[line:], tile.line_steps, strict=True)
        terms = [(code, n * step) for own, (_, step) in along for code, n in own]
        return self.name(tile) + "".join(f"[{index}]" for index in (*rows, summed(terms)))

    def declared(self, tile: SharedTile) -> dict[str, object]:
        rows = [extent.length for extent in tile.box[: tile.layout.line] if extent.length > 1]
        dimensions = "".join(f"[{length}]" for length in (*rows, tile.line_elements))
        return {
            "name": self.name(tile),
            "type": c_type(tile.dtype),
            "dimensions": dimensions,
            "offset": tile.offset,
        }


def summed(terms: Iterable[Term]) -> Code:
    """With its numbers added up."""
    terms = list(terms)
    return spell_sum([*(term for term in terms if term[0]), (None, sum(n for code, n in terms if not code))])


@dataclass(frozen=True)
class Cells:
    """Fills one cell."""

    places: list[tuple[str, Code]]
    body: str
    # If only the cells outside the stage are filled: the members of each `TileSide`.
    sides_name: str = ""
    sides: Sequence[tuple[object, ...]] = ()


@dataclass(frozen=True)
class Pieces:
    digits: list[Digit]
    count: int
    places: list[tuple[str, Code]]
    present: str
    target: str
    array: str
    offset: Code
    elements: int
    bytes: int
    alignment: int
    zeroes: bool

    @property
    def is_async(self) -> bool:
        return self.alignment >= WORD


@dataclass(frozen=True)
class Load:
    label: str
    copy: Pieces | None
    cells: Cells | None
    digits: Sequence[Digit] = ()
    count: int = 0


def load_of(tiles: Tiles, tile: SharedTile) -> Load:
    label = tiles.label(tile.stage)
    if tile.copy:
        cells = (
            None
            if tile.copy.zeroes
            else _bordered(tiles, tile, filled_from_memory(tiles, tile, _numbered(tile)))
        )
        return Load(label, _pieces(tiles, tile), cells)
    corners = [tiles.corner(extent.side.axis) for extent in tile.box]
    places = [[(Code(name), 1)] * (extent.length > 1) for name, extent in zip(corners, tile.box, strict=True)]
    steps = [(name, extent.length, 1) for name, extent in zip(corners, tile.box, strict=True)]
    return Load(label, None, filled_from_memory(tiles, tile, places), *digits_of(steps))


def padding_of(tiles: Tiles, tile: SharedTile) -> Cells:
    return _bordered(tiles, tile, filled_from_tile(tiles, tile, _numbered(tile)))


def filled_from_tile(tiles: Tiles, tile: SharedTile, places: Sequence[Sequence[Term]]) -> Cells:
    """A computed stage is padded from its own tile."""
    stage = tile.stage
    scope, indices, sources, in_tile, is_filled = tiles.scope.block(), [], [], [], []
    for extent, place in zip(tile.box, places, strict=True):
        side, first = extent.side, tiles.index(extent.side, [(None, extent.start)])
        index = tiles.index(side, [(None, extent.start), *place])
        if side.outside in (None, FILL):
            sources.append(place)
            is_filled += [f"!{tiles.inside(extent, index)}"] * (side.outside == FILL)
            continue
        source = Code(tiles.named(side.axis, f"from_{label_of(side.axis)}"))
        indices.append(
            (source.text, Code(f"{tiles.padded(extent, index, side.outside)} - {first.inside(SUM + 1)}"))
        )
        sources.append([(source, 1)])
        in_tile.append(tiles.inside(replace(extent, side=Side(side.axis)), source, extent.length))
    cell, lines = tiles.cell(tile, places), []
    if stage.fill:
        fill = f"{cell} = {scope.values([stage.fill])[0]};"
        lines.append(f"if ({' || '.join(is_filled)}) {fill}" if in_tile else fill)
    if in_tile:
        # Further out than that, no result needs it.
        lines.append(f"{'else ' * bool(lines)}if ({all_of(in_tile)}) {cell} = {tiles.cell(tile, sources)};")
    return Cells(indices, "\n".join([scope.text(), *lines]))


def _numbered(tile: SharedTile) -> list[list[Term]]:
    """A cell's places, as `each_outside` gives them."""
    kept = [extent for extent in tile.box if _is_listed(extent)]
    return [[(Code(f"cell[{kept.index(e)}]"), 1)] if e in kept else [] for e in tile.box]


def _is_listed(extent: Extent) -> bool:
    return extent.length > 1 or not extent.is_batch


def _bordered(tiles: Tiles, tile: SharedTile, cells: Cells) -> Cells:
    number, sides = tiles.symbols.number, []
    for extent in filter(_is_listed, tile.box):
        first, end = tiles.index(extent.side, [(None, extent.start)]), extent.size
        needed: tuple[object, ...] = ()
        if tile.copy:
            end = tile.copy.end if extent.side == tile.layout.lane else end
        if not (tile.copy or extent.side.outside):
            first, end = Code("0"), extent.length
        elif extent.reach:
            (low, high, count), scale = extent.reach, extent.side.scale
            needed = low, summed([(Code(str(number(count))), scale), (None, high + 1 - scale)])
        sides.append((first, extent.length, number(end), *needed))
    name = tiles.named(tile.stage, f"{tiles.label(tile.stage)}_sides")
    return replace(cells, sides_name=name, sides=sides)


def _variables(
    tiles: Tiles, scope: Scope, indices: Mapping[Extent, Code]
) -> tuple[Scope, list[tuple[str, Code]]]:
    """A block in which a stage's loops have these values."""
    known, places = {}, []
    for extent, index in indices.items():
        loop = extent.side.axis
        if not extent.is_batch:
            name = scope.variable(label_of(loop)) if loop in tiles.tiling.batch else tiles.symbols.loop(loop)
            places.append((name, index))
            index = Code(name)
        known[loop] = index
    return replace(scope, indices=known), places


def filled_from_memory(tiles: Tiles, tile: SharedTile, places: Sequence[Sequence[Term]]) -> Cells:
    stage, cell = tile.stage, tiles.cell(tile, places)
    wanted = {
        e: tiles.index(e.side, [(None, e.start), *own]) for e, own in zip(tile.box, places, strict=True)
    }
    padded = {extent: tiles.padded(extent, index, extent.side.outside) for extent, index in wanted.items()}
    scope, indices = _variables(tiles, tiles.scope.block(), padded)

    def stored(node: Node) -> str:
        (code,) = scope.values([node])
        return code.half or f"to_{tile.dtype.name}({code})" if tile.dtype.is_narrow_float else code.text

    value = stored(stage.value)
    if stage.fill:
        inside = all_of(tiles.inside(e, index) for e, index in wanted.items() if e.side.outside == FILL)
        value = (
            f"{inside} ? ({value}) : {stored(stage.fill)}"
            if " ? " in value
            else f"{inside} ? {value} : {stored(stage.fill)}"
        )
    return Cells(indices, f"{scope.text()}\n{cell} = {value};")


def _pieces(tiles: Tiles, tile: SharedTile) -> Pieces:
    copy, layout, box = tile.copy, tile.layout, tile.box
    assert copy and isinstance(copy.read, Read)
    rows, lane, channels = box[: layout.line], box[layout.line], layout.channels
    steps = [(tiles.corner(extent.side.axis), extent.length, 1) for extent in rows]
    steps.append((tiles.corner(lane.side.axis), tile.line_elements // copy.elements, copy.elements))
    places: list[list[Term]] = [[(Code(name), 1)] * (count > 1) for name, count, _ in steps]
    indices = {e: tiles.index(e.side, [(None, e.start), *own]) for e, own in zip(rows, places, strict=False)}
    # A line is counted in elements, since a piece need not hold whole points.
    elements = replace(lane.side, scale=lane.side.scale * channels)
    indices[lane] = tiles.index(elements, [(None, lane.start * channels), *places[-1]])
    scope, variables = _variables(tiles, tiles.scope.block(), indices)
    end = spell_sum([(Code(str(tiles.symbols.number(copy.end))), channels)])
    tests = [tiles.inside(extent, scope.index(extent.side.axis)) for extent in rows if tiles.moves(extent)]
    along = {side.axis for side in layout.sides[layout.line :]}
    offset = f"{scope.address(copy.read.at, along)} + {scope.index(lane.side.axis)}".removeprefix("0 + ")
    return Pieces(
        *digits_of(steps),
        places=variables,
        present=all_of([*tests, tiles.inside(lane, scope.index(lane.side.axis), end)]),
        target=tiles.cell(tile.in_elements, places),
        array=tiles.symbols.buffer(copy.read.buffer),
        offset=Code(offset),
        elements=copy.elements,
        bytes=copy.elements * tile.dtype.size,
        alignment=copy.alignment,
        zeroes=copy.zeroes,
    )
