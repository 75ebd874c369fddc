"""Plans a nest of stages: which stay in registers, a thread's patch of the others, and the tile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from kgen.ir.nodes import Node, constant
from kgen.ir.ranges import Range, hull
from kgen.ir.stencils import FILL, Side, Staged, Tap, reaches, shift, taps_of
from kgen.lower.loops import label_of
from kgen.lower.nest import Store, where_of
from kgen.target import PACK_BYTES
from kgen.tile.halos import (
    Copy,
    Extent,
    Layout,
    SharedTile,
    alignment_of,
    held_in,
    is_dense,
    layout_of,
    plain_read,
    whole_sides,
)
from kgen.tile.job import Job, Launch, ceil_div, in_position_order
from kgen.tile.kernel import Needs, Tiling
from kgen.tile.packing import WORD
from kgen.tile.patches import Frame, Held, Span, Step, every_held, frame_of, steps_for, work
from kgen.tile.walks import WARP, Walk

# In instructions: what a thread spends on starting, on finding a patch, on copying a piece, and on
# fetching or padding one element by itself.
_START, _PATCH, _PIECE, _ELEMENT = 80, 24, 16, 16
# In a multiprocessor's cycle: the bytes that shared memory moves, and that the L2 cache does.
_SHARED_RATE, _CACHE_RATE = 128, 48
# How much longer it takes when so few blocks fit on a multiprocessor that loading and working do not overlap.
_CROWDING = {1: 1.8, 2: 1.3, 3: 1.12, 4: 1.05}
# A smaller patch compiles sooner, so it may be this much slower. A tile is fitted to the lengths only if
# that gains this much, so that most shapes share their kernel.
_SMALLER, _FITTED = 1.04, 1.08
_HEIGHTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Phase:
    """The block's threads share out the patches of a tile, or with none those of the results."""

    tile: SharedTile | None
    layout: Layout
    box: tuple[Extent, ...]
    patch: tuple[int, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Stencil(Tiling):
    blocks: Walk
    # The points of a block's tile along each loop.
    tile: tuple[tuple[str, int], ...]
    # Those along which every stage has just the block's own point.
    batch: tuple[str, ...]
    # The sides of the stages that stay in registers.
    unstored: tuple[tuple[Staged, tuple[Extent, ...]], ...]
    # The tiles that come from memory, and then the work on them, with the results last.
    loaded: tuple[SharedTile, ...]
    phases: tuple[Phase, ...]
    # For each store, the bytes that its packs are aligned to. With 0, it takes one element at a time.
    packs: tuple[int, ...]
    # Whether a patch may hang over the end of the results' lines.
    is_ragged: bool

    @property
    def tiles(self) -> list[SharedTile]:
        return [*self.loaded, *(phase.tile for phase in self.phases if phase.tile)]

    @property
    def extents(self) -> dict[Staged, tuple[Extent, ...]]:
        return dict(self.unstored)

    def needs(self) -> Needs:
        return Needs(shared_bytes=max(tile.offset + tile.bytes for tile in self.tiles))


def plan_stencil(job: Job) -> list[Launch]:
    job = in_position_order(job)
    windows = frozenset(loop for fold in job.folds for loop in fold.loops)
    planner = _Planner(replace(job, fixed_loops=windows))
    return planner.launches(planner.best_tile())


@dataclass(frozen=True)
class _Patch:
    lengths: tuple[int, ...]
    instructions: float
    shared_bytes: float


# For each tile, and with None for the results: its first index and its length along each side.
_Boxes = dict[Staged | None, list[tuple[int, int]]]


class _Planner:
    def __init__(self, job: Job) -> None:
        self.job, self.nest, self.target = job, job.nest, job.target
        self.stores = [store for store in job.nest.stores if isinstance(store, Store)]
        self.reaches = reaches(self.stores, job.nest.extents)
        moving = {side.along for stage in job.stages for side in stage.sides}
        first = where_of(self.stores[0])
        loops = sorted(job.nest.parallel, key=lambda loop: -abs(first.stride(loop)))
        # Taps may take any element along a short loop, so a tile has them all.
        whole = [loop for loop in loops if loop not in moving and self._is_short(loop)]
        sides, still = (
            [Side(loop) if loop in whole else Side(loop, loop, 1) for loop in loops],
            whole_sides(job),
        )
        results = layout_of(job, sides, [side for side in sides if not side.along])
        self.layouts: dict[Staged | None, Layout] = {None: results}
        self.layouts |= {s: layout_of(job, self._in_order(s, loops), still[s]) for s in job.stages}
        self.dtypes = {stage: held_in(job, stage) for stage in job.stages}
        self.lane = next(side.axis for side in reversed(results.sides) if side.along)
        self.in_registers = {stage for stage in job.stages if stage.taps and not stage.is_padded}
        while costly := next(self._costly_in_registers(), None):
            self.in_registers.remove(costly)
        self.patches = {owner: self._best_patch(owner) for owner in self.computed}

    def _is_short(self, loop: str) -> bool:
        return self.nest.extents[loop] <= self.target.repeated_points

    def _in_order(self, stage: Staged, loops: Sequence[str]) -> list[Side]:
        """As its array lies, or else as the results do."""
        if read := plain_read(stage):
            return sorted(stage.sides, key=lambda side: -abs(where_of(read).stride(side.axis)) or -math.inf)
        places = {loop: place for place, loop in enumerate(loops)}
        return sorted(stage.sides, key=lambda side: places.get(side.along or side.axis, -1))

    @property
    def computed(self) -> list[Staged | None]:
        """What has a phase, in running order."""
        return [*(stage for stage in self.job.stages if stage.taps and stage not in self.in_registers), None]

    def _roots(self, owner: Staged | None) -> Sequence[Node]:
        return [owner.value] if owner else self.stores

    @cached_property
    def _reused(self) -> set[str]:
        """The loops along which neighbouring results have some taps in common."""
        found = set()
        for stage, spans in self.reaches.items():
            sides = zip(stage.sides, spans, strict=True)
            found |= {side.along for side, (low, high) in sides if side.along and high - low >= side.scale}
            if any(side.along == self.lane for side in stage.sides) and len(stage.sides) > 1:
                found |= {*self.nest.parallel} - {side.along for side in stage.sides}
        return found

    def _choices(self, owner: Staged | None) -> list[tuple[int, ...]]:
        """The lengths that a patch may have along each side, with the usual one last."""
        layout, found = self.layouts[owner], list[tuple[int, ...]]()
        size = self.dtypes[owner].size if owner else max(store.buffer.dtype.size for store in self.stores)
        for number, side in enumerate(layout.sides):
            length = self.nest.extents[side.axis]
            if not side.along:
                is_whole = number > layout.line or (owner is None and self._is_short(side.axis))
                found.append((int(length) if is_whole else 1,))
            elif number == layout.line:
                widths = (
                    n
                    for n in (16, 8, 4, 2, 1)
                    if n * size <= PACK_BYTES and n * size * layout.channels % WORD == 0
                )
                found.append(tuple(n for n in widths if n >= 4 or size > WORD))
            else:
                found.append(
                    tuple(n for n in _HEIGHTS if n <= length) if side.along in self._reused else (1,)
                )
        return found

    def _steps(self, owner: Staged | None, patch: Sequence[int]) -> tuple[Frame, tuple[Step, ...]]:
        sides = zip(self.layouts[owner].sides, patch, strict=True)
        frame = tuple(
            (side.axis, Span(shift([(side.axis, 1)] * bool(side.along or n == 1)), n)) for side, n in sides
        )
        return frame, steps_for(self.job, self._roots(owner), frame, self.in_registers)

    def _costly_in_registers(self) -> Iterator[Staged]:
        """The stages that threads would repeat too much of, from the results backwards."""
        target = self.target
        for owner in reversed(self.computed):
            choices = self._choices(owner)
            tall = [
                n for n, lengths in enumerate(choices) if n != self.layouts[owner].line and len(lengths) > 1
            ]
            patch = [
                min(own[-1], _HEIGHTS[-1] >> len(tall) - 1) if n in tall else own[-1]
                for n, own in enumerate(choices)
            ]
            frame, steps = self._steps(owner, patch)
            for held, times in reversed([*every_held(steps, self.nest.extents)]):
                if not held.is_loaded:
                    needed = self._needed(held, frame)
                    repeated = work(self.job, [held.stage.value], held.frame) * (times - needed / held.points)
                    if repeated > target.staging_cost * needed or held.points > target.patch_registers:
                        yield held.stage

    def _needed(self, held: Held, frame: Frame) -> float:
        """The points of a stage that a patch would answer for, if the block shared them out."""
        lengths, shares = dict(frame), []
        for side, span in zip(held.stage.sides, held.spans, strict=True):
            own = [step * lengths[loop].length for loop, step in span.start.steps if loop in lengths]
            shares.append(min(max(own, default=span.length), span.length) if side.along else span.length)
        return math.prod(shares)

    def _patch(self, owner: Staged | None, lengths: tuple[int, ...]) -> _Patch | None:
        frame, steps = self._steps(owner, lengths)
        points, layout = math.prod(lengths), self.layouts[owner]
        size = self.dtypes[owner].size if owner else sum(store.buffer.dtype.size for store in self.stores)
        width = lengths[layout.line] * layout.channels
        count = _PATCH + work(self.job, self._roots(owner), frame) + points * (size < WORD)
        count += points / width * (ceil_div(width * size, PACK_BYTES) + 3 * (owner is None))
        moved, registers = float(points * size), points * sum(len(step.folds) for step in steps)
        for held, times in every_held(steps, self.nest.extents):
            if held.is_loaded:
                loads, bytes_moved = self._loading(
                    held, dict(zip((s.axis for s in layout.sides), lengths, strict=True))
                )
                count, moved = count + times * loads, moved + times * bytes_moved
                rows = held.points / max(lengths[: layout.line], default=1)
                registers = max(
                    registers, int(rows * self.dtypes[held.stage].size / WORD / 2) * (len(steps) == 1)
                )
            else:
                count += times * work(self.job, [held.stage.value], held.frame)
                registers = max(registers, held.points)
        unrolled = count / max(self.nest.points(step.rolled) for step in steps)
        limit = self.target.patch_instructions / max(len(self.computed) / 2, 1)
        is_least = lengths == tuple(map(min, self._choices(owner)))
        fits = is_least or (unrolled <= limit and registers <= self.target.patch_registers)
        return _Patch(lengths, count, moved) if fits else None

    def _loading(self, held: Held, patch: Mapping[str, int]) -> tuple[float, float]:
        """The instructions and the bytes of shared memory's time."""
        layout, size = self.layouts[held.stage], self.dtypes[held.stage].size
        span = dict(held.frame)[layout.lane.axis]
        apart = (
            math.gcd(*(step * patch.get(loop, 1) for loop, step in span.start.steps)) * layout.channels * size
        )
        each = math.gcd(apart, PACK_BYTES)
        line = span.length * layout.channels * size
        loads = held.points * size / line * (ceil_div(line, each) + (line % each > 0) / 2)
        # Threads whose loads lie further apart than they are long wait for each other's banks.
        conflicts = math.gcd(apart, _SHARED_RATE) // each if apart else 0
        return loads + held.points * (size < WORD), loads * max(each, WORD) * conflicts

    def _best_patch(self, owner: Staged | None) -> _Patch:
        def cycles(patch: _Patch) -> float:
            return _overlapped(patch.instructions, patch.shared_bytes) / math.prod(patch.lengths)

        most = self.target.patch_registers
        choices = list(product(*self._choices(owner)))
        small = [own for own in choices if math.prod(own) <= most] or [min(choices, key=math.prod)]
        found = [patch for lengths in small if (patch := self._patch(owner, lengths))]
        least = min(map(cycles, found))
        return min(
            (p for p in found if cycles(p) <= least * _SMALLER),
            key=lambda p: (math.prod(p.lengths), cycles(p)),
        )

    def _piece(self, stage: Staged, tile: Mapping[str, int]) -> tuple[int, int] | None:
        """If its lines can be copied: the bytes of a piece, and their alignment."""
        layout, read = self.layouts[stage], plain_read(stage)
        if not (read and is_dense(self.job, read, layout)):
            return None
        size = read.buffer.dtype.size
        piece = math.gcd(
            tile.get(layout.lane.along or "", 0) * layout.lane.scale * layout.channels * size, PACK_BYTES
        )
        alignment = alignment_of(self.job, read, layout, piece)
        return (alignment, alignment) if alignment >= WORD else (piece, alignment) if piece > WORD else None

    def _unit(self, stage: Staged, size: int) -> int:
        """The fewest points of a line that fill a multiple of these bytes."""
        return size // math.gcd(size, self.layouts[stage].channels * self.dtypes[stage].size)

    def _boxes(self, tile: Mapping[str, int]) -> _Boxes:
        """Each is large enough for all the patches that read it, and is made of whole patches itself."""
        extents = self.nest.extents
        boxes: _Boxes = {
            None: [(0, tile.get(s.axis) or int(extents[s.axis])) for s in self.layouts[None].sides]
        }
        needed: dict[Staged, dict[str, Range]] = {}

        def spread(owner: Staged | None, ranges: Mapping[str, Range]) -> None:
            for tap in owner.taps if owner else self._taps:
                known = {loop: ranges.get(loop) or (0, int(extents[loop]) - 1) for loop in tap.axes}
                own = needed.setdefault(tap.source, {})
                for side, index in zip(tap.source.sides, tap.shifts, strict=True):
                    span = index.range(known)
                    own[side.axis] = hull(own.get(side.axis, span), span)

        spread(
            None,
            {s.axis: (0, n - 1) for s, (_, n) in zip(self.layouts[None].sides, boxes[None], strict=True)},
        )
        for stage in reversed(self.job.stages):
            ranges = needed[stage]
            if stage not in self.in_registers:
                boxes[stage] = box = self._box(stage, ranges, tile)
                sides = zip(self.layouts[stage].sides, box, strict=True)
                ranges = {side.axis: (start, start + length - 1) for side, (start, length) in sides}
            spread(stage, ranges)
        return boxes

    @cached_property
    def _taps(self) -> list[Tap]:
        return taps_of(self.stores)

    def _box(
        self, stage: Staged, ranges: Mapping[str, Range], tile: Mapping[str, int]
    ) -> list[tuple[int, int]]:
        layout, reach, box = self.layouts[stage], dict(zip(stage.sides, self.reaches[stage], strict=True)), []
        piece = self._piece(stage, tile)
        for number, side in enumerate(layout.sides):
            last = reach[side][1] + (tile[side.along] - 1) * side.scale if side.along else reach[side][1]
            low, high = hull(ranges[side.axis], (reach[side][0], last))
            unit = self.patches[stage].lengths[number] if stage.taps else 1
            if number > layout.line:
                low, high = 0, int(self.nest.extents[side.axis]) - 1
            elif number == layout.line and (side.along or piece):
                unit = math.lcm(unit, self._unit(stage, PACK_BYTES))
                low -= low % self._unit(stage, piece[0]) if piece else 0
            box.append((low, ceil_div(high - low + 1, unit) * unit))
        return box

    def _offsets(self, boxes: _Boxes) -> tuple[dict[Staged, int], int]:
        """Where each tile lies, and the bytes in all. A tile may take the place of one that is spent."""
        phases = self.computed
        born = {stage: phases.index(stage) if stage.taps else -1 for stage in boxes if stage}
        placed: list[tuple[int, int, Staged]] = []
        for stage in sorted(born, key=born.__getitem__):
            size = math.prod(length for _, length in boxes[stage]) * self.dtypes[stage].size
            size, start = size + -size % PACK_BYTES, 0
            for first, end, other in sorted(placed, key=lambda place: place[0]):
                if self._last_read[other] >= born[stage] and first < start + size:
                    start = max(start, end)
            placed.append((start, start + size, stage))
        return {stage: start for start, _, stage in placed}, max(end for _, end, _ in placed)

    @cached_property
    def _last_read(self) -> dict[Staged, int]:
        steps = (self._steps(owner, self.patches[owner].lengths)[1] for owner in self.computed)
        return {held.stage: number for number, own in enumerate(steps) for step in own for held in step.held}

    def _cycles(self, tile: Mapping[str, int]) -> float:
        target, threads, boxes = self.target, self.job.threads, self._boxes(tile)
        size = self._offsets(boxes)[1]
        count, moved, fetched = float(_START * threads), 0.0, 0.0
        for owner, box in boxes.items():
            points = math.prod(length for _, length in box)
            if patch := self.patches.get(owner):
                patches = points // math.prod(patch.lengths)
                # An idle warp takes no instructions, but leaves fewer to hide the others' waits.
                busy = (2 * ceil_div(patches, WARP) * WARP + ceil_div(patches, threads) * threads) / 3
                count, moved = count + busy * patch.instructions, moved + patches * patch.shared_bytes
            elif owner:
                piece, own = self._piece(owner, tile), points * self.dtypes[owner].size
                count += own / piece[0] * _PIECE if piece else points * _ELEMENT
                moved, fetched = moved + own, fetched + own
        counts = [ceil_div(self.nest.extents[loop], length) for loop, length in tile.items()]
        blocks, resident = math.prod(counts), target.block_shared_bytes // (size + 1024)
        if size > max(target.stencil_bytes, target.block_shared_bytes // 2):
            return math.inf
        each = _overlapped(count, moved) + fetched / _CACHE_RATE
        # The last blocks have a multiprocessor to themselves.
        return each * _CROWDING.get(resident, 1) * (blocks / target.multiprocessors + 1.5)

    def best_tile(self) -> dict[str, int]:
        """Doubles whichever side gains most, and then fits the sides to the lengths."""
        results, extents = self.layouts[None], self.nest.extents
        units = {s.axis: n for s, n in zip(results.sides, self.patches[None].lengths, strict=True) if s.along}
        tile, cycles = dict(units), self._cycles(units)

        def best_of(tiles: list[dict[str, int]]) -> tuple[float, dict[str, int]]:
            return min(
                ((self._cycles(own), own) for own in tiles), key=lambda x: x[0], default=(math.inf, {})
            )

        while True:
            grown = [tile | {loop: 2 * n} for loop, n in reversed(tile.items()) if n < extents[loop]]
            if (found := best_of(grown))[0] >= cycles:
                break
            cycles, tile = found
        for loop in reversed(tile):
            unit, counts = units[loop], [ceil_div(extents[loop], tile[loop]) + more for more in (-1, 0, 1)]
            unit *= 1 + (
                loop == self.lane
                and unit * results.channels * min(d.size for d in self.dtypes.values()) < PACK_BYTES
            )
            found = best_of(
                [tile | {loop: int(ceil_div(extents[loop], n * unit) * unit)} for n in counts if n]
            )
            if found[0] * _FITTED < cycles:
                cycles, tile = found
        return tile

    def launches(self, tile: Mapping[str, int]) -> list[Launch]:
        job, extents, boxes = self.job, self.nest.extents, self._boxes(tile)
        offsets, results = self._offsets(boxes)[0], self.layouts[None]

        sides = [
            (s, reach)
            for stage in job.stages
            for s, reach in zip(stage.sides, self.reaches[stage], strict=True)
        ]
        moved = {
            side.along
            for side, reach in sides
            if side.along
            and (
                reach != (0, 0) or side.scale > 1 or side.outside or extents[side.axis] < extents[side.along]
            )
        }
        lanes = {layout.lane.along for layout in self.layouts.values()}
        batch = tuple(loop for loop, length in tile.items() if length == 1 and loop not in moved | lanes)

        def extent(side: Side, start: int, length: int) -> Extent:
            is_known = not side.along and self._is_short(side.axis)
            size = int(extents[side.axis]) if is_known else job.extent(side.axis)
            return Extent(side, start, length, size, side.along in batch)

        def box_of(owner: Staged | None) -> tuple[Extent, ...]:
            return tuple(
                extent(s, *own) for s, own in zip(self.layouts[owner].sides, boxes[owner], strict=True)
            )

        def sides_of(stage: Staged) -> tuple[Extent, ...]:
            reach = zip(stage.sides, self.reaches[stage], strict=True)
            return tuple(extent(side, low, high - low + 1) for side, (low, high) in reach)

        tiles = {
            stage: SharedTile(
                stage,
                self.dtypes[stage],
                self.layouts[stage],
                box_of(stage),
                self._copy(stage, tile),
                offsets[stage],
            )
            for stage in job.stages
            if stage in boxes
        }
        phases = []
        for owner in self.computed:
            box, patch = box_of(owner), self.patches[owner].lengths
            steps = steps_for(job, self._roots(owner), frame_of(box, patch), self.in_registers)
            phases.append(Phase(tiles[owner] if owner else None, self.layouts[owner], box, patch, steps))
        counts = {loop: ceil_div(extents[loop], length) for loop, length in tile.items()}
        blocks, width = math.prod(counts.values()), self.patches[None].lengths[results.line]
        radices = tuple(job.arg(f"{label_of(loop)}_tiles", count) for loop, count in counts.items())
        tiling = Stencil(
            blocks=Walk(tuple(counts), radices[1:], 0),
            tile=tuple(tile.items()),
            batch=batch,
            unstored=tuple((stage, sides_of(stage)) for stage in job.stages if stage not in tiles),
            loaded=tuple(own for stage, own in tiles.items() if not stage.taps),
            phases=tuple(phases),
            packs=tuple(self._pack(store, width) for store in self.stores),
            is_ragged=extents[results.lane.axis] % width > 0,
        )
        shape = " x ".join(str(length) for length in tile.values() if length > 1)
        reason = (
            f"A block takes a tile of {shape} points, with {len(tiles)} stages in shared memory"
            f" and {len(self.in_registers)} more in registers."
        )
        return job.launches(
            tiling, blocks=blocks, threads=job.threads, reason=reason, unrolled=job.fixed_loops
        )

    def _copy(self, stage: Staged, tile: Mapping[str, int]) -> Copy | None:
        if not (piece := self._piece(stage, tile)):
            return None
        lane = self.layouts[stage].lane.axis
        rest = self.nest.extents[lane] % self._unit(stage, piece[0])
        end = (
            self.job.arg(f"{label_of(lane)}_end", self.nest.extents[lane] - rest)
            if rest
            else self.job.extent(lane)
        )
        fills = {side.outside for side in stage.sides} - {None}
        is_plus_zero = stage.fill is constant(0, stage.dtype)
        zeroes = not rest and piece[1] >= WORD and (not fills or (fills == {FILL} and is_plus_zero))
        return Copy(stage.value, piece[0] // self.dtypes[stage].size, piece[1], end, zeroes)

    def _pack(self, store: Store, width: int) -> int:
        layout = self.layouts[None]
        size = math.gcd(width * layout.channels * store.buffer.dtype.size, PACK_BYTES)
        alignment = alignment_of(self.job, store, layout, size) if is_dense(self.job, store, layout) else 0
        return alignment if alignment >= WORD else 0


def _overlapped(instructions: float, shared_bytes: float) -> float:
    """The cycles of a multiprocessor."""
    issue, moving = instructions / 128, shared_bytes / _SHARED_RATE
    return max(issue, moving) + min(issue, moving) / 3
