"""The registers that hold the neighbourhood of a thread's patch, and how a tap reads them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import UINT8
from kgen.emit.halos import Term, Tiles, summed
from kgen.emit.parts import Unrolled
from kgen.emit.printer import Scope
from kgen.emit.spelling import Code, c_type, spell_element
from kgen.ir.nodes import Node, walk
from kgen.ir.stencils import Shift, Side, Tap, is_tap, unshifted
from kgen.lower.loops import label_of
from kgen.schedule.stencils import Phase, Stencil
from kgen.target import PACK_BYTES
from kgen.tile.byte_pairs import in_pairs
from kgen.tile.halos import Extent, SharedTile
from kgen.tile.packing import WORD
from kgen.tile.patches import Held, Span, Step, frame_of, span_of

Spans = Mapping[str, Span]


def dimensions(loops: Sequence[Unrolled]) -> str:
    return "".join(f"[{extent}]" for _, extent in loops)


def subscripts(loops: Sequence[Unrolled]) -> str:
    return "".join(f"[{variable}]" for variable, _ in loops)


@dataclass(frozen=True)
class Array:
    declaration: str
    loops: list[Unrolled]
    body: str


@dataclass(frozen=True)
class _Run:
    """The aligned packs that cover a line of a neighbourhood, in elements."""

    first: int
    length: int
    alignment: int


class Neighbourhood:
    def __init__(self, tiles: Tiles, tiling: Stencil, phase: Phase) -> None:
        self.tiling = tiling
        self.tiles, self.phase, self.symbols, self.scope = tiles, phase, tiles.symbols, tiles.scope.block()
        self.patch = dict(frame_of(phase.box, phase.patch))
        # The points that are worked out one by one.
        self.frame = self._halved(self.patch, phase.layout.sides)
        self.windows = {loop: n for loop, n in self.symbols.serial.items() if isinstance(n, int)}
        self._names: dict[Held, str] = {}

    def worked(self, roots: Sequence[Node]) -> Sequence[Node]:
        """The values as the thread works them out."""
        return list(map(in_pairs(roots).__getitem__, roots)) if self.phase.is_paired else roots

    def _apart(self, side: Side) -> int:
        """How far the second byte of a pair is from the first."""
        lane = self.phase.layout.lane
        is_paired = self.phase.is_paired and side.along == lane.along
        return self.patch[lane.axis].length // 2 * side.scale // lane.scale if is_paired else 0

    def _halved(self, spans: Spans, sides: Sequence[Side]) -> Spans:
        less = {side.axis: self._apart(side) for side in sides}
        return {loop: replace(span, length=span.length - less[loop]) for loop, span in spans.items()}

    def loops(self, spans: Spans) -> list[Unrolled]:
        return [(self._step(loop), span.length) for loop, span in spans.items() if span.length > 1]

    def _step(self, loop: str) -> str:
        return self.tiles.named(loop, f"d{label_of(loop)}")

    def stepped(self, loop: str, span: Span) -> list[Term]:
        """From a span's start to the current point."""
        return [(Code(self._step(loop)), 1)] * (span.length > 1)

    def start(self, start: Shift) -> list[Term]:
        """From the tile's first point to a span's start."""
        moving = [
            (Code(self.tiles.corner(loop) if loop in self.patch else self.symbols.loop(loop)), step)
            for loop, step in start.steps
        ]
        return [*moving, (None, start.offset)]

    def in_tile(self, tile: SharedTile, spans: Spans, stepped: Sequence[str]) -> str:
        """The cell at the start of these spans, or along the `stepped` loops at the current point."""
        return self._cell(tile, spans, {loop: self.stepped(loop, spans[loop]) for loop in stepped})

    def _cell(self, tile: SharedTile, spans: Spans, places: Mapping[str, list[Term]]) -> str:
        starts = ((e.side.axis, [*self.start(spans[e.side.axis].start), (None, -e.start)]) for e in tile.box)
        return self.tiles.cell(tile, [[*start, *places.get(loop, ())] for loop, start in starts])

    def entered(self, roots: Sequence[Node], box: Sequence[Extent], frame: Spans, step: Step) -> Scope:
        """A block for one point of a frame, in which taps read registers."""
        inner, indices = self.scope.block(), {}
        for extent in box:
            loop, span = extent.side.axis, frame[extent.side.axis]
            index = self.tiles.index(extent.side, [*self.start(span.start), *self.stepped(loop, span)])
            indices[loop] = self.tiles.padded(extent, index, None)
        around = {**frame, **{loop: Span(unshifted(loop), 1) for loop in step.rolled}}
        for tap in walk(roots, lambda node: is_tap(node) or node in inner.states):
            if isinstance(tap, Tap):
                inner.known[tap] = inner.known[tap.source] = self._element(tap, around, step)
        return replace(inner, indices=indices)

    def leave(self, inner: Scope, loops: Sequence[Unrolled]) -> None:
        """With no loop around a block there are no braces, and its variables stay."""
        self.scope.variables |= set() if loops else inner.variables

    def _place(self, index: Shift, frame: Spans) -> list[Term]:
        """Of the current point, short of what moves with the thread."""
        terms: list[Term] = [(None, index.offset)]
        for loop, step in index.steps:
            own: list[Term] = [(Code(self.symbols.loop(loop)), 1)]
            if loop in frame:
                own = [(None, frame[loop].start.offset), *self.stepped(loop, frame[loop])]
            terms += [(code, n * step) for code, n in own]
        return terms

    def _element(self, tap: Tap, frame: Spans, step: Step) -> Code:
        wanted = [span_of(index, frame, self.windows) for index in tap.shifts]
        held = next(held for held in step.held if held.stage is tap.source and held.has(wanted))
        spans = dict(held.frame)
        places = {
            loop: [*self._place(index, frame), (None, -span.start.offset)]
            for (loop, span), index in zip(held.frame, tap.shifts, strict=True)
        }

        def named(loops: Spans) -> str:
            return self._names[held] + "".join(f"[{summed(places[x])}]" for x in loops if loops[x].length > 1)

        if not held.is_loaded:
            return Code(named(self._halved(spans, held.stage.sides)))
        tile = self.tiles.of[held.stage]
        if held not in self._names:
            return spell_element(self._cell(tile, spans, places), tile.dtype, tile.stage.dtype)
        terms: list[Term] = [(None, -self._run(held).first)]
        for extent, apart in tile.line_steps:
            start = None, spans[extent.side.axis].start.offset - extent.start
            terms += [(code, n * apart) for code, n in (*places[extent.side.axis], start)]
        line = named({side.axis: spans[side.axis] for side in tile.layout.rows})
        if self.phase.is_paired:
            return Code(
                f"pair_of({line}, {summed(terms)}, {self._apart(tile.layout.lane) * tile.layout.channels})"
            )
        return spell_element(f"{line}[{summed(terms)}]", tile.dtype, tile.stage.dtype)

    def _run(self, held: Held) -> _Run:
        tile, spans = self.tiles.of[held.stage], dict(held.frame)
        lane, channels, size = tile.box[tile.layout.line], tile.layout.channels, tile.dtype.size
        span = spans[lane.side.axis]
        moves = (n * (self.patch[x].length if x in self.patch else 1) * channels for x, n in span.start.steps)
        is_fixed = not any(spans[side.axis].start.steps for side in tile.layout.packed)
        unit = math.gcd(PACK_BYTES // size, tile.line_elements, *moves)
        first = (span.start.offset - lane.start) * channels
        end = first + span.length * channels
        return _Run(first - first % unit, end + -end % unit - first + first % unit, unit * size * is_fixed)

    def arrays(self, step: Step) -> list[Array]:
        """A line that is not aligned to a word gets none, and is read from its tile."""
        wanted = (held for held in step.held if not held.is_loaded or self._run(held).alignment >= WORD)
        return [self._loaded(held) if held.is_loaded else self._worked_out(held, step) for held in wanted]

    def _named(self, held: Held) -> str:
        self._names[held] = self.scope.variable(f"{self.tiles.label(held.stage)}_near")
        return self._names[held]

    def _worked_out(self, held: Held, step: Step) -> Array:
        stage, name, roots = held.stage, self._named(held), self.worked([held.stage.value])
        frame = self._halved(dict(held.frame), stage.sides)
        inner, loops = self.entered(roots, self.tiling.extents[stage], frame, step), self.loops(frame)
        (value,) = inner.values(roots, unnamed=True)
        self.leave(inner, loops)
        body = f"{inner.text()}\n{name}{subscripts(loops)} = {value};"
        return Array(f"{c_type(stage.dtype)} {name}{dimensions(loops)}", loops, body)

    def _loaded(self, held: Held) -> Array:
        tile, spans, name, run = (
            self.tiles.of[held.stage],
            dict(held.frame),
            self._named(held),
            self._run(held),
        )
        rows, lane = {side.axis: spans[side.axis] for side in tile.layout.rows}, tile.layout.lane.axis
        moving = tuple((loop, n * tile.layout.channels) for loop, n in spans[lane].start.steps)
        cell = self.in_tile(
            tile.in_elements, {**rows, lane: Span(Shift(moving, run.first), run.length)}, [*rows]
        )
        loops = self.loops(rows)
        body = f"{name}{subscripts(loops)} = load<{run.length}, {run.alignment}>(&{cell});"
        kind = "Bytes<" if tile.dtype is UINT8 else f"Pack<{c_type(tile.dtype)}, "
        return Array(f"{kind}{run.length}> {name}{dimensions(loops)}", loops, body)
