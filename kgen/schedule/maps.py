"""Plans for nests in which each thread works alone: the plain, map and tile skeletons."""

import math
from dataclasses import dataclass, replace

from kgen.lower.loops import axes_of, label_of
from kgen.lower.nest import Read, Store, where_of
from kgen.tile.job import Job, Launch, ceil_div, in_position_order, power_below, serialised
from kgen.tile.kernel import Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest, short_loops, unrolled_inner_loops
from kgen.tile.walks import Int, Patch, Walk

_MOST_UNROLL = 8
# The shortest side of a tile, and its widest vector.
_TILE_STEP = 8


@dataclass(frozen=True)
class Plain(Tiling):
    """One thread for each result, and serial loops inside."""

    results: Walk


@dataclass(frozen=True)
class Map(Tiling):
    packs: Walk
    edges: Walk | None
    # The packs and the edge points in one row of the lane.
    row_packs: Int = 0
    row_edges: Int = 0


@dataclass(frozen=True)
class Tile(Tiling):
    """A map whose operands run along different loops. Reads cross over in shared memory."""

    tiles: Walk
    # Along the loop that stores follow, and along the one that staged reads follow.
    shape: tuple[int, int]
    extents: tuple[Int, Int]
    vectors: tuple[int, int]
    staged: tuple[Patch, ...]
    patches: tuple[Patch, ...]


def plan_plain(job: Job, reason: str) -> list[Launch]:
    row = job.nest.row
    job = in_position_order(serialised(job))
    results = job.walk(job.nest.parallel, "results")
    blocks = ceil_div(job.value(results.count), job.threads)
    return job.launches(Plain(results), blocks=blocks, threads=job.threads, reason=reason, serial=row)


def plan_map(job: Job) -> list[Launch]:
    """A nest with no row, or with one so short that a thread unrolls it."""
    row = job.nest.row
    job = in_position_order(serialised(job))
    nest = job.nest
    inner = [*row, *(loop for loop in unrolled_inner_loops(job, nest.points(row)) if loop not in row)]
    short = short_loops(job, nest.parallel, inner)
    if len(short) == len(nest.parallel) or nest.points([*short, *inner]) > job.target.unrolled_points:
        short = []
    packing = _packing(job, [], inner)
    if (
        packing.lane
        and not short
        and not job.folds
        and not row
        and (launches := _plan_tile(job, packing.lane))
    ):
        return launches
    if short and (across_short := _packing(job, short, inner)).cost / nest.points(short) < packing.cost:
        packing = across_short
    lane, loops = packing.lane, packing.walked
    loaded = packing.bytes(patch for patch in packing.loads([lane or ""]) if patch.access in job.major)
    room = job.target.pack_registers // max(packing.registers(packing.loads()), 1)
    stored = packing.bytes(packing.patches) - packing.bytes(packing.loads())
    # Stores need no waiting for, so a map that mostly writes has enough in flight sooner.
    wanted = ceil_div(job.target.map_bytes, max(loaded, stored // 2, 1))
    # A block that only stores a word for each thread is over as soon as it has started.
    wanted = wanted if loaded else ceil_div(job.target.map_bytes, max(stored, 1))
    unroll = 1 if job.is_small else power_below(min(wanted, room, _MOST_UNROLL))
    packs, edges = packing.walks(loops, unroll)
    tiling = Map(packs, edges)
    if edges:
        tiling = Map(packs, edges, _lane_steps(packs), _lane_steps(edges))
        tiling = replace(tiling, edges=replace(edges, radices=(), count=0))
    blocks = ceil_div(job.value(packs.count), job.threads * unroll)
    reason = (
        f"Each thread takes {unroll} x {packing.vector} points along `{label_of(lane)}`, "
        "where memory is nearest to contiguous."
        if lane
        else "One point."
    )
    return job.launches(tiling, blocks=blocks, threads=job.threads, reason=reason, unrolled=packing.unrolled)


def _packing(job: Job, short: list[str], inner: list[str]) -> Packing:
    """Lanes follow the stores, which suffer more from being scattered than loads do."""
    nest = job.nest
    walked = [loop for loop in nest.parallel if loop not in short]
    stores = [access for access in job.major if isinstance(access, Store)]
    lane = next(filter(None, (fastest(job, a, walked) for a in (*stores, *job.major, *nest.accesses))), None)
    loops = tuple(sorted(walked, key=lambda loop: loop == lane))
    return best_packing(Packing(job, loops, lane, (*short, *inner), tuple(nest.accesses)), ragged="edges")


def _lane_steps(walk: Walk) -> Int:
    return walk.radices[-1] if walk.radices else walk.count


def _plan_tile(job: Job, lane: str) -> list[Launch]:
    """Nothing, unless a major read is contiguous along another loop than the stores are."""
    nest = job.nest

    def crossing(read: Read) -> str | None:
        plain = read.gather is None and read.guard is None and lane in read.axes
        loop = fastest(job, read, nest.parallel)
        at = where_of(read)
        return loop if plain and loop and abs(at.stride(lane)) > 2 * abs(at.stride(loop)) else None

    reads = [access for access in job.major if isinstance(access, Read)]
    cross = next(filter(None, map(crossing, reads)), None)
    if job.is_small or not cross:
        return []
    staged = tuple(read for read in reads if crossing(read) == cross)
    loops = (*(loop for loop in nest.parallel if loop not in (lane, cross)), cross, lane)
    others = tuple(access for access in nest.accesses if access not in staged)
    shape = _tile_shape(job, lane, cross, [read.buffer.dtype.size for read in staged])
    if not shape:
        return []
    along, across = (
        best_packing(Packing(job, loops, loop, (), accesses), ragged=None, most=math.gcd(side, _TILE_STEP))
        for loop, accesses, side in ((lane, others, shape[0]), (cross, staged, shape[1]))
    )
    counts = [ceil_div(nest.extents[loop], side) for loop, side in zip((lane, cross), shape, strict=True)]
    radices = [job.arg(f"{label_of(loop)}_tiles", n) for loop, n in zip((lane, cross), counts, strict=True)]
    tiles = Walk(loops, (*map(job.extent, loops[:-2]), radices[1], radices[0])[1:], 0)
    extents = (job.extent(lane), job.extent(cross))
    tiling = Tile(tiles, shape, extents, (along.vector, across.vector), across.patches, along.patches)
    reason = (
        f"Reads run along `{label_of(cross)}` and stores along `{label_of(lane)}`, "
        f"so {shape[0]} x {shape[1]} tiles are turned in shared memory."
    )
    blocks = nest.points(loops[:-2]) * counts[0] * counts[1]
    return job.launches(tiling, blocks=blocks, threads=job.threads, reason=reason)


def _tile_shape(job: Job, lane: str, cross: str, sizes: list[int]) -> tuple[int, int] | None:
    """As square as the extents allow, with rows of at least a cache line, and no larger than fits."""
    extents, asked = [job.nest.extents[lane], job.nest.extents[cross]], dict(job.schedule.tile)
    area = job.target.tile_elements * (WORD if max(sizes) == 1 else 1)
    while area >= _TILE_STEP**2:
        square = 1 << (area.bit_length() - 1) // 2
        # Half as much again takes an extent that would leave a second tile nearly empty.
        sides = (square // 4, square // 2, square, square * 3 // 2)
        side = max(next((side for side in sides if min(extents) <= side), square), _TILE_STEP)
        shape = [side, max(power_below(area // side), square)][:: 1 if extents[0] < extents[1] else -1]
        shape = shape if side != square else [square, area // square]
        for i, loop in enumerate((lane, cross)):
            given = [asked[axis] for axis in axes_of(loop) if axis in asked]
            shape[i] = min(power_below(given[-1]), area // _TILE_STEP) if given else shape[i]
        if sum(shape[1] * (shape[0] * size + max(size, WORD)) for size in sizes) <= job.target.shared_bytes:
            return shape[0], shape[1]
        area //= 2
    return None
