"""Plans for scans whose states are folded as they run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import UINT8
from kgen.ir.nodes import Node
from kgen.lower.folded_scans import Stage, without_idle_fields
from kgen.lower.loops import label_of
from kgen.lower.nest import Access, Buffer, Nest, Read
from kgen.tile.folded_scans import Sided, Tile, tiles_of
from kgen.tile.job import Job, Launch, Step, ceil_div, power_above, power_below
from kgen.tile.kernel import PARTIALS, Moves, Needs, Sides, Tiling
from kgen.tile.packing import WORD, Packing, best_packing
from kgen.tile.rows import state_bytes
from kgen.tile.walks import ONE_POINT, Int, Walk

# The most rows of the CPU's tiles, and the states that those usually keep on a thread's stack.
_CPU_LANES, _CPU_STATES = 32, 4096


@dataclass(frozen=True)
class Pass:
    """Once over some loops of a tile: to work out `values` ahead of the steps, or to store after them."""

    # Each loop's points in the tile. Packs run along the last.
    sides: tuple[tuple[str, int], ...]
    values: tuple[Node, ...]
    packs: Walk

    @property
    def count(self) -> int:
        return math.prod(points for _, points in self.sides) // self.packs.vector


@dataclass(frozen=True)
class Parts:
    """Rows are cut into parts of `steps`. A first kernel finds the total of each part but the last."""

    steps: Int
    tiles: Int
    only_totals: bool = False


@dataclass(frozen=True)
class FoldedTiles(Tiling):
    # A step of this walk is a tile of rows, if there is a `side` for those to lie along.
    results: Walk
    side: str | None
    states: str
    # The loops of a tile, each with its points there and its whole length.
    sides: tuple[tuple[str, int, Int], ...]
    stages: tuple[Pass, ...]
    # As in `Sided.outlets`, for those that store anything.
    outlets: tuple[Pass | None, ...]


@dataclass(frozen=True)
class FoldedScan(FoldedTiles):
    rows: int
    # The states of one thread.
    each: int
    # The runs of steps that it takes before it stores what they leave.
    runs: int
    # The last tile has steps past the row's end.
    overhangs: bool
    parts: Parts | None
    shared_bytes: int
    # The reads that come from memory, which are asked for early.
    prefetched: tuple[Access, ...]

    def scheduled_sides(self) -> Sides:
        return [((loop,), length) for loop, length, _ in self.sides if loop != self.states]

    def needs(self) -> Needs:
        return Needs(shared_bytes=self.shared_bytes)

    def moves(self) -> Moves | None:
        if not self.parts:
            return None
        totals = self.parts.only_totals
        return Moves(True, not totals, {PARTIALS: (not totals, totals)}, skips=totals)


@dataclass(frozen=True)
class FoldedLoops(FoldedTiles):
    """For the CPU, whose vector lanes take a row each."""


def plan_folded_scan(job: Job, tag: str) -> tuple[Step, list[Nest]]:
    """With the nests that finish the folds of which each block has only a part."""
    if job.target.is_cpu:
        return _plan_loops(job.with_nest(without_idle_fields(job.nest)), tag)
    tiles = (tile for sided in Sided.options(job) for tile in tiles_of(sided))
    tile = min(tiles, key=lambda tile: tile.rank)
    length = tile.sided.length(tile.sided.nest.steps)
    part_steps = ceil_div(length, tile.steps * tile.parts) * tile.steps
    parts = ceil_div(length, part_steps)
    sided, rests = _split(tile.sided, tile.row_tiles, parts, tag)
    return _plan_tiles(replace(tile, sided=sided, parts=parts), part_steps), rests


def _split(sided: Sided, tiles: int, parts: int, tag: str) -> tuple[Sided, list[Nest]]:
    nest, rests = sided.nest.split(sided.side, tiles, parts, tag)
    return (Sided(sided.job.with_nest(nest), sided.side) if rests else sided), rests


def _tiles(
    sided: Sided,
    sides: Mapping[str | None, int],
    stages: Sequence[Stage],
    packs: Callable[[Stage, str], Walk],
    has_outlets: bool = True,
) -> FoldedTiles:
    job, nest, rows = sided.job, sided.nest, sides[sided.side]

    def over(stage: Stage, values: tuple[Node, ...]) -> Pass:
        lane = sided.lane(stage)
        loops = sorted(stage.loops, key=lambda loop: loop == lane)
        return Pass(tuple((loop, sides[loop]) for loop in loops), values, packs(stage, lane))

    def length(loop: str) -> Int:
        is_whole = loop == nest.states and sided.length(loop) == sides[loop]
        return sides[loop] if is_whole else job.extent(loop)

    outer = sorted(nest.rows, key=lambda loop: loop == sided.side)
    return FoldedTiles(
        job.walk(outer, "tiles", ("tiles", ceil_div(sided.length(sided.side), rows))),
        sided.side,
        nest.states,
        tuple((loop, points, length(loop)) for loop, points in sides.items() if loop),
        tuple(over(stage, stage.values) for stage in stages),
        tuple(over(stage, ()) if stage.values and has_outlets else None for stage in sided.outlets),
    )


def _plan_tiles(tile: Tile, part_steps: int) -> Step:
    sided, job, nest = tile.sided, tile.sided.job, tile.sided.nest

    def packs(stage: Stage, lane: str) -> Walk:
        # The stores of every state stand in their stage without their values.
        accesses = nest.state_stores if stage is sided.outlets[2] else stage.accesses
        base = Packing(job, tuple(job.nest.extents), lane, (), accesses)
        packing = best_packing(base, ragged=None, most=tile.widest(stage, lane))
        return packing.lane_walk(ceil_div(tile.points(stage) // packing.vector, tile.threads))

    def launches(parts: Parts | None, count: int, reason: str) -> list[Launch]:
        only_totals = bool(parts and parts.only_totals)
        stages = nest.stages(sided.side, only_totals) * tile.is_staged
        tiling = FoldedScan(
            **vars(_tiles(sided, tile.sides, stages, packs, not only_totals)),
            rows=tile.rows,
            each=tile.each,
            runs=tile.runs,
            overhangs=sided.length(nest.steps) % tile.steps > 0,
            parts=parts,
            shared_bytes=tile.shared_bytes,
            prefetched=tuple(a for a in job.major if isinstance(a, Read) and nest.steps in a.axes),
        )
        workspace = (Buffer(PARTIALS, UINT8),) if parts else ()
        return job.launches(
            tiling, blocks=tile.blocks * count, threads=tile.threads, reason=reason, workspace=workspace
        )

    reason = (
        f"A block takes {tile.rows} rows, {tile.steps} steps at a time. Each thread keeps {tile.each} "
        f"of a row's states along `{label_of(nest.states)}` in registers."
    )
    if tile.parts == 1:
        return launches(None, 1, reason), {}
    parts = Parts(job.arg("part_steps", part_steps), job.arg("row_tiles", tile.blocks))
    first = launches(
        replace(parts, only_totals=True),
        tile.parts - 1,
        f"Rows are long or few, so they are cut into {tile.parts} parts. This totals each.",
    )
    totals = tile.blocks * (tile.parts - 1) * tile.threads * tile.each * state_bytes(job, job.nest.scans)
    return first + launches(parts, tile.parts, reason), {PARTIALS: totals}


def _plan_loops(job: Job, tag: str) -> tuple[Step, list[Nest]]:
    target = job.target
    states = power_above(job.nest.points(job.nest.folded))
    rows = min(target.lanes_across, _CPU_LANES, max(_CPU_STATES // states, target.short_loop))

    def bytes_of_step(sided: Sided) -> int:
        sides = {sided.side: rows, sided.nest.states: states, sided.nest.steps: 1}
        staged = (
            math.prod(sides[loop] for loop in s.loops) * v.dtype.size for s in sided.stages for v in s.values
        )
        return sum(staged) + rows * (max(sided.share_bytes, WORD) + states * sided.cell_bytes)

    sided = min(Sided.options(job), key=lambda own: bytes_of_step(own) / min(own.length(own.side), rows))
    steps = min(target.folded_steps, power_below(target.cached_tile_bytes // bytes_of_step(sided)))
    sided, rests = _split(sided, ceil_div(sided.length(sided.side), rows), 1, tag)
    sides = {sided.side: rows, sided.nest.states: states, sided.nest.steps: steps}
    tiling = FoldedLoops(**vars(_tiles(sided, sides, sided.stages, lambda *_: ONE_POINT)))
    reason = (
        f"Vector lanes run across the rows, whose states along `{label_of(tiling.states)}` stay in the cache."
    )
    threads = 2 if job.points >= target.threaded_points else 1
    return (sided.job.launches(tiling, blocks=1, threads=threads, reason=reason), {}), rests
