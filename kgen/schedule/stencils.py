"""Plans a nest of stages: the block's tile, and then all that its kernel is made of."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, permutations
from operator import itemgetter

from kgen.formulas import gcd, surely_equal
from kgen.ir.nodes import constant, walk
from kgen.ir.stencils import FILL, Staged, is_tap
from kgen.lower.loops import label_of
from kgen.lower.nest import Read
from kgen.lower.stencils import with_exact_floats
from kgen.schedule.phases import Phases, stalling
from kgen.target import LINE_BYTES, PACK_BYTES, REGISTERS, RESERVED_BYTES
from kgen.tile.boxes import Box, Boxes
from kgen.tile.halos import Copy, Extent, Layout, SharedTile
from kgen.tile.job import Job, Launch, ceil_div, in_position_order
from kgen.tile.kernel import Needs, Sides, Tiling
from kgen.tile.packing import WORD
from kgen.tile.patches import Step, frame_of, steps_for
from kgen.tile.stages import Siblings, Stages, with_results_staged
from kgen.tile.typical import Typical
from kgen.tile.walks import WARP, Walk

# A multiprocessor's cycles for starting a thread, copying a piece, fetching or padding one element by itself,
# waiting for a line of a tile, and writing one. These, and the shares below, are fitted to an H100.
_START, _PIECE, _ELEMENT, _LINE, _WRITTEN = 0.2, 0.25, 0.12, 0.4, 0.5
# For each weight that a thread loads once, ahead of its patches.
_WEIGHT = 0.06
# What an idle lane and an idle warp cost beside a busy one, and the weight of memory's own time.
_IDLE_LANE, _IDLE_WARP, _MEMORY = 0.4, 0.35, 0.5
# A side is fitted to its length only if that makes it this much shorter, so that most shapes share a kernel.
_FITTED = 0.92
# The search for a tile goes on from so many that are estimated to be within this of its best.
_LEVEL_STEPS, _LEVEL = 3, 1.03
# The registers that a kernel may be held to.
_LIMITS = (64, 80, 128)


@dataclass(frozen=True)
class Phase:
    """The block's threads share out the patches of some tiles, or with none those of the results."""

    tiles: tuple[SharedTile, ...]
    layout: Layout
    box: tuple[Extent, ...]
    patch: tuple[int, ...]
    steps: tuple[Step, ...]
    # Whether it works on pairs of bytes.
    is_paired: bool
    # Whether every patch reads more of the same weights than registers could keep between patches.
    reloads: bool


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
        return [*self.loaded, *(tile for phase in self.phases for tile in phase.tiles)]

    @property
    def extents(self) -> dict[Staged, tuple[Extent, ...]]:
        return dict(self.unstored)

    def scheduled_sides(self) -> Sides:
        return [((loop,), length) for loop, length in self.tile if length > 1]

    def needs(self) -> Needs:
        return Needs(shared_bytes=max(tile.offset + tile.bytes for tile in self.tiles))


def plan_stencil(job: Job) -> list[Launch]:
    job = in_position_order(job.with_nest(with_exact_floats(job.nest, job.ranges)))
    windows = frozenset(loop for fold in job.folds for loop in fold.loops)
    planner = _Planner(with_results_staged(Stages(replace(job, fixed_loops=windows))))
    return planner.launches(*planner.best())


class _Planner:
    def __init__(self, stages: Stages) -> None:
        self.job, self.extents, self.stages = stages.job, stages.extents, stages
        # Any tile is right for any lengths.
        channels = {stages.lane} - stages.reused
        self.typical = Typical(self.job, (loop for loop in self.job.nest.parallel if loop not in channels))
        self.phases = Phases(self.stages)
        self.patchings = self.phases.patchings
        self.registers = max(patching.registers for patching in self.patchings.values())
        sides = zip(self.stages.results.sides, self.patchings[()].lengths, strict=True)
        self.units = {side.axis: length for side, length in sides if side.along}
        self._boxes: dict[tuple[int, ...], Boxes] = {}
        self._held_weights = min(sum(map(self._weights, self.patchings)), self.job.target.patch_registers)

    def boxes(self, tile: Mapping[str, int]) -> Boxes:
        if (key := tuple(tile.values())) not in self._boxes:
            phases = [(siblings, own.lengths, own.reads) for siblings, own in self.patchings.items()]
            self._boxes[key] = Boxes(self.stages, tile, phases)
        return self._boxes[key]

    def cycles(self, tile: Mapping[str, int], threads: int) -> float:
        target, stages, boxes = self.job.target, self.stages, self.boxes(tile)
        size, each = boxes.shared_bytes, (_START + _WEIGHT * self._held_weights) * threads
        if size > max(target.stencil_bytes, target.block_shared_bytes // 2):
            return math.inf
        counts = {loop: self.typical.tiles(loop, length) for loop, length in tile.items()}
        blocks = math.prod(counts.values())
        for siblings, patching in self.patchings.items():
            patches = _points(boxes.of[siblings[0]] if siblings else boxes.results) // math.prod(
                patching.lengths
            )
            # Patches of results that lie past the end are skipped.
            busy = (
                patches
                if siblings
                else self.typical.points(self.job.nest.parallel) / blocks / math.prod(patching.lengths)
            )
            lanes, warps = ceil_div(patches, WARP) * WARP, ceil_div(patches, threads) * threads
            each += (busy + _IDLE_LANE * (lanes - busy) + _IDLE_WARP * (warps - lanes)) * patching.cycles
        lines, width = (
            _points(boxes.results[: stages.results.line]),
            _points(boxes.results[stages.results.line :]),
        )
        # Memory is slow to take lines that fill only part of a line of the cache.
        is_cut = counts.get(stages.results.lane.axis, 1) > 1
        narrowness = max(LINE_BYTES * is_cut / (width * stages.stores[0].buffer.dtype.size), 1)
        each += lines * _WRITTEN * narrowness**2
        for stage, box in boxes.of.items():
            each += self._overhang(stage, box, tile) * _ELEMENT
            if not stage.taps:
                piece, lines = boxes.piece(stage), _points(box[: stages.layouts[stage].line])
                each += lines * _LINE + (
                    boxes.bytes(stage) / piece[0] * _PIECE if piece else _points(box) * _ELEMENT
                )
        resident = (
            min(
                target.block_shared_bytes // (size + RESERVED_BYTES),
                REGISTERS // (threads * self.registers),
                target.threads_per_multiprocessor // threads,
            )
            or 1
        )
        # The last blocks have a multiprocessor to themselves.
        total = each * (blocks / target.multiprocessors + 1.5)
        total += _MEMORY * self.typical.traffic / (target.memory_rate * target.multiprocessors)
        return total * stalling(resident * threads / WARP) * (1 + 0.2 / resident**2)

    def _overhang(self, stage: Staged, box: Box, tile: Mapping[str, int]) -> float:
        """The cells that an average block pads one by one."""
        cells = 0.0
        for side, (low, length) in zip(self.stages.layouts[stage].sides, box, strict=True):
            if side.along and not _needs_only_zeros(stage):
                count = self.typical.tiles(side.along, tile[side.along])
                end = (count - 1) * tile[side.along] * side.scale + low + length
                past = end - self.typical.length_beside(side.axis, side.along, side.scale)
                cells += (max(-low, 0) + max(past, 0)) / count * _points(box) / length
        return cells

    def tile(self, doublings: Mapping[str, int]) -> dict[str, int]:
        """With each side so many times doubled from the patch's."""
        tile = {}
        for loop, unit in self.units.items():
            length = tile[loop] = unit << doublings[loop]
            if self.typical.is_rounded(loop):
                continue
            extent = self.typical.length(loop)
            # A fitted line still starts at a whole piece, if the array's lines do.
            step = (
                max(unit, gcd(extent, PACK_BYTES // min(d.size for d in self.stages.dtypes.values())))
                if loop == self.stages.lane
                else unit
            )
            fitted = ceil_div(extent, ceil_div(extent, length) * step) * step
            tile[loop] = int(fitted) if fitted < _FITTED * length else length
        return tile

    def _neighbours(self, doublings: Mapping[str, int]) -> Iterator[dict[str, int]]:
        longer = [loop for loop, n in doublings.items() if self.units[loop] << n < self.typical.length(loop)]
        # Of the loops that tiles gain nothing along, the last is enough to fill a block.
        plain = [loop for loop in longer if loop not in self.stages.reused and loop != self.stages.lane]
        longer = [loop for loop in reversed(longer) if loop not in plain[:-1]]
        if 2 * math.prod(self.units.values()) << sum(doublings.values()) <= self.job.target.stencil_points:
            yield from ({**doublings, loop: doublings[loop] + 1} for loop in longer)
        for up, down in permutations(doublings, 2):
            if up in longer and doublings[down]:
                yield {**doublings, up: doublings[up] + 1, down: doublings[down] - 1}

    def best(self) -> tuple[dict[str, int], int]:
        """The tile and the threads. It doubles a side, perhaps at another's cost, while that gains."""
        given, most = self.job.schedule.threads, self.job.target.threads

        def tried(doublings: dict[str, int]) -> tuple[tuple[bool, float, float], int, dict[str, int]]:
            tile = self.tile(doublings)
            cycles, threads = min(
                (self.cycles(tile, n), n) for n in ([given] if given else [most // 2, most])
            )
            misfit = self.job.misfit([((loop,), length) for loop, length in tile.items()])
            return (cycles == math.inf, misfit, cycles), threads, doublings

        best = tried(dict.fromkeys(self.units, 0))
        while True:
            near = sorted(map(tried, self._neighbours(best[2])), key=itemgetter(0))
            if not near or near[0][0] >= best[0]:
                # A step that barely loses may lead on to one that gains.
                level = (own for rank, _, own in near if rank < (*best[0][:2], _LEVEL * best[0][2]))
                further = (
                    tried(step) for own in islice(level, _LEVEL_STEPS) for step in self._neighbours(own)
                )
                near = sorted(further, key=itemgetter(0))
            if not near or near[0][0] >= best[0]:
                return self.tile(best[2]), best[1]
            best = near[0]

    def launches(self, tile: Mapping[str, int], threads: int) -> list[Launch]:
        job, stages, boxes, batch = self.job, self.stages, self.boxes(tile), self.stages.batch(tile)

        extents = partial(stages.placed, batch=batch)
        tiles, unstored, phases = {}, [], []
        for stage, layout in stages.layouts.items():
            if stage in boxes.of:
                box, copy = extents(layout.sides, boxes.of[stage]), self._copy(stage, boxes)
                box = tuple(self._with_reach(stage, extent) for extent in box)
                tiles[stage] = SharedTile(
                    stage, stages.dtypes[stage], layout, box, copy, boxes.offsets[stage]
                )
            else:
                reach = [(low, high - low + 1) for low, high in stages.reaches[stage].values()]
                unstored.append((stage, extents(stage.sides, reach)))
        for siblings, patching in self.patchings.items():
            box = tiles[siblings[0]].box if siblings else extents(stages.results.sides, boxes.results)
            frame = frame_of(box, patching.lengths)
            steps = steps_for(job, stages.roots(siblings), frame, self.phases.in_registers)
            own = tuple(map(tiles.__getitem__, siblings))
            reloads = bool(siblings) and self._weights(siblings) > job.target.patch_registers // 2
            layout = stages.layout(siblings)
            phases.append(Phase(own, layout, box, patching.lengths, steps, patching.is_paired, reloads))
        counts = {loop: ceil_div(self.extents[loop], length) for loop, length in tile.items()}
        radices = tuple(job.arg(f"{label_of(loop)}_tiles", count) for loop, count in counts.items())
        width = self.patchings[()].lengths[stages.results.line]
        tiling = Stencil(
            blocks=Walk(tuple(counts), radices[1:], 0),
            tile=tuple(tile.items()),
            batch=batch,
            unstored=tuple(unstored),
            loaded=tuple(own for stage, own in tiles.items() if not stage.taps),
            phases=tuple(phases),
            packs=tuple(stages.pack(store, width) for store in stages.stores),
            is_ragged=not surely_equal(self.extents[stages.results.lane.axis] % width, 0),
        )
        shape = " x ".join(str(length) for length in tile.values() if length > 1)
        limit = next((limit for limit in _LIMITS if self.registers <= limit), math.inf)
        return job.launches(
            tiling,
            blocks=math.prod(counts.values()),
            threads=threads,
            reason=f"A block takes a tile of {shape} points. Of its stages, it keeps {len(tiles)}"
            f" in shared memory with their halos, and {len(unstored)} in registers.",
            unrolled=job.fixed_loops,
            resident=min(
                int(REGISTERS // (threads * limit)),
                job.target.block_shared_bytes // (boxes.shared_bytes + RESERVED_BYTES),
                job.target.threads_per_multiprocessor // max(threads, 128),
            ),
        )

    def _with_reach(self, stage: Staged, extent: Extent) -> Extent:
        if not (along := extent.side.along) or extent.is_batch:
            return extent
        return replace(extent, reach=(*self.stages.reaches[stage][extent.side], self.job.extent(along)))

    def _weights(self, siblings: Siblings) -> int:
        """The elements that a window reads from memory, and not from a tile."""
        reads = (node for node in walk(self.stages.roots(siblings), is_tap) if isinstance(node, Read))
        return sum(self.job.nest.points(own) for read in reads if (own := read.axes & self.job.fixed_loops))

    def _copy(self, stage: Staged, boxes: Boxes) -> Copy | None:
        if not (piece := boxes.piece(stage)):
            return None
        job, lane = self.job, self.stages.layouts[stage].lane.axis
        rest = self.extents[lane] % self.stages.unit(stage, piece[0])
        is_whole = surely_equal(rest, 0)
        end = job.extent(lane) if is_whole else job.arg(f"{label_of(lane)}_end", self.extents[lane] - rest)
        zeroes = _needs_only_zeros(stage) and is_whole and piece[1] >= WORD
        return Copy(stage.value, piece[0] // self.stages.dtypes[stage].size, piece[1], end, zeroes)


def _points(box: Box) -> int:
    return math.prod(length for _, length in box)


def _needs_only_zeros(stage: Staged) -> bool:
    outsides = {side.outside for side in stage.sides} - {None}
    return not outsides or (outsides == {FILL} and stage.fill is constant(0, stage.dtype) and not stage.taps)
