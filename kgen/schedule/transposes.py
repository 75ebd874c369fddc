"""Plans for maps whose reads run along another loop than their stores, and cross in shared memory.

Stores run along the `lane` loop, and the staged reads along the `cross` loop.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.formulas import estimate, gcd
from kgen.lower.loops import axes_of, label_of, with_one_loop
from kgen.lower.nest import Read, Store, position, where_of
from kgen.target import LINE_BYTES, PACK_BYTES, SECTOR_BYTES
from kgen.tile.chunks import StagedRows, Staging
from kgen.tile.job import Job, Launch, ceil_div, power_below
from kgen.tile.kernel import Needs, Sides, Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest
from kgen.tile.walks import WARP, Int, Walk

# The shortest side of a tile, and its widest vector.
_TILE_STEP = 8
# In a skewed tile, this many neighbouring threads store neighbouring packs: one cache line.
_LINE_PACKS = 8
_ASYNC_COPY_ARCH = 80
# Starting a block costs about as much as moving this many elements.
_BLOCK_COST = 2048
# Short loops of up to this many points in all are unravelled from a tile's side.
_MOST_TAPS = 256


@dataclass(frozen=True)
class TileSide:
    """How a block's threads cover a tile in packs, along one of its two loops."""

    packs: Walk
    # The packs in one row of the tile, and the rows.
    width: int
    rows: int
    # Some threads' last pack is past the end of the tile.
    has_spare: bool
    extent: Int


@dataclass(frozen=True)
class Tile(Tiling):
    """Tiles on a fixed grid, moved in the widest packs that every row's alignment allows."""

    tiles: Walk
    shape: tuple[int, int]
    staging: TileSide
    storing: TileSide
    # For each staged read, the elements after a row that spread a column over the memory banks.
    paddings: tuple[int, ...]

    def scheduled_sides(self) -> Sides:
        return [((loop,), length) for loop, length in zip(self.tiles.loops[-2:], self.shape, strict=True)]

    @property
    def gathers(self) -> bool:
        return any(patch.access.gather for patch in self.staging.packs.patches)


@dataclass(frozen=True)
class SkewedTile(Tiling):
    """Tiles of rows that are not aligned, which still move in whole aligned packs.

    Each row of the output has its tile boundaries moved back to where a memory sector starts,
    so no two blocks write parts of one sector. Tiles stage `halo` more lane points for that.
    """

    tiles: Walk
    # Along the lane and along the cross loop.
    shape: tuple[Int, Int]
    extents: tuple[Int, Int]
    sector: int
    line_packs: int
    # A tile has whole output rows that follow each other in memory, so its stores are one run.
    joined: bool
    staged: tuple[StagedRows, ...]

    def scheduled_sides(self) -> Sides:
        """A schedule's tile is on a fixed grid."""
        return [((loop,), WARP) for loop in self.tiles.loops[-2:]]

    @property
    def halo(self) -> int:
        return self.sector - 1

    def needs(self) -> Needs:
        by = self.extents[0] if self.joined else self.shape[1]
        return Needs(divisors=(by, *(rows.chunks for rows in self.staged)))


def plan_transpose(job: Job, lane: str) -> list[Launch]:
    """Nothing, unless a major read is contiguous along another loop than the stores are."""
    cross, staged = _crossing_reads(job, lane)
    return _plan_tile(job, lane, cross, staged) if cross else []


def plan_padded_transpose(job: Job, lane: str) -> list[Launch]:
    """Nothing, unless the one read is padded along short loops in which it is contiguous, as a filter's taps.

    Those make one side of a tile, with the loops around them. The read is gathered along that, from nearby.
    """
    nest, reads = job.nest, [access for access in job.nest.accesses if isinstance(access, Read)]
    if len(reads) != 1 or reads[0].gather or not reads[0].guard or job.is_small:
        return []
    at, size = where_of(reads[0]), reads[0].buffer.dtype.size
    stores = [where_of(access) for access in nest.accesses if isinstance(access, Store)]
    side: list[str] = []
    for loop in sorted({*nest.parallel} - {lane}, key=lambda loop: abs(stores[0].stride(loop))):
        continues = all(
            own.stride(loop) == own.stride([loop, *side][-1]) * nest.points(side) for own in stores
        )
        is_short = nest.points(side) <= _MOST_TAPS
        if not (continues and is_short and 0 < abs(at.stride(loop)) < abs(at.stride(lane))):
            break
        side.insert(0, loop)
    low, high = position(0, (term for term in at.strides if term[0] in side)).range(nest.extents)
    if (
        reads[0].guard.axes.isdisjoint(side[1:])
        or high - low >= nest.points(side)
        or min(nest.points(side), nest.extents[lane]) < WARP
        or abs(at.stride(lane)) * size < LINE_BYTES
    ):
        return []
    merged, cross = with_one_loop(nest, side)
    staged = tuple(access for access in merged.accesses if isinstance(access, Read))
    return _plan_tile(job.with_nest(merged), lane, cross, staged)


def _plan_tile(job: Job, lane: str, cross: str, staged: tuple[Read, ...]) -> list[Launch]:
    if not (shape := _tile_shape(job, lane, cross, [read.buffer.dtype.size for read in staged])):
        return []
    others = tuple(access for access in job.nest.accesses if access not in staged)
    tiles = _tiles(job, lane, cross, shape)
    widest = 1 if staged[0].gather else shape[1]
    along, across = (
        best_packing(Packing(job, tiles.loops, loop, (), accesses), ragged=None, most=gcd(side, _TILE_STEP))
        for loop, accesses, side in ((lane, others, shape[0]), (cross, staged, widest))
    )
    if not (is_aligned(along) and is_aligned(across)) and (launches := plan_skewed_tile(job, lane)):
        return launches

    def side(packing: Packing, length: int, rows: int) -> TileSide:
        width = length // packing.vector
        walk = packing.whole_walk if packing is across else packing.lane_walk
        packs = walk(ceil_div(width * rows, job.threads))
        return TileSide(packs, width, rows, width * rows % job.threads > 0, job.extent(packs.loops[-1]))

    paddings = tuple(max(WORD // read.buffer.dtype.size, 1) for read in staged)
    tiling = Tile(tiles, shape, side(across, shape[1], shape[0]), side(along, *shape), paddings)
    return _launches(job, tiling, shape, job.threads, "tiles are turned in shared memory")


def is_aligned(packing: Packing) -> bool:
    """Whether all the major accesses that move along the lane do so in packs of a good width."""
    patches = (p for p in packing.patches if p.access in packing.job.major and packing.lane in p.access.axes)
    return all(patch.alignment >= min(PACK_BYTES, WORD * patch.access.buffer.dtype.size) for patch in patches)


def plan_skewed_tile(job: Job, lane: str) -> list[Launch]:
    """Nothing, unless the stores all lie alike, and they and the staged reads are contiguous."""
    nest, (cross, reads) = job.nest, _crossing_reads(job, lane)
    stores = [access for access in nest.accesses if isinstance(access, Store)]
    forms = {(s.at, s.buffer.dtype.size, job.misalignment.get(s.buffer.name, 0)) for s in stores}
    at, size = where_of(stores[0]), stores[0].buffer.dtype.size
    if (
        not cross
        or len(forms) > 1
        or at.stride(lane) != 1
        or any(where_of(r).stride(cross) != 1 or r.guard for r in reads)
    ):
        return []
    if job.target.arch < _ASYNC_COPY_ARCH or job.schedule.tile or job.schedule.vector:
        return []
    vector, sector = PACK_BYTES // size, SECTOR_BYTES // size
    stagings = [Staging(job, read, lane, cross, vector) for read in reads]
    budget = min(job.target.skewed_tile_bytes, job.target.shared_bytes)
    capacity = budget // sum(read.buffer.dtype.size for read in reads) // PACK_BYTES * PACK_BYTES
    length, width = nest.extents[lane], nest.extents[cross]

    def columns(rows: int) -> int:
        """The most that fit beside this many rows, evened out over the tiles."""

        def room(columns: int) -> int:
            return max(staging.elements(rows, columns) for staging in stagings)

        if room(width) <= capacity:
            return width
        most = bisect_right(range(1, capacity), capacity, key=room)
        return most and ceil_div(width, ceil_div(width, most))

    # Whole rows need no skew, and are worth it while reads are still two sectors long.
    shape = length, columns(length)
    least = min(width, 2 * SECTOR_BYTES // reads[0].buffer.dtype.size)
    joined = at.stride(cross) == length and shape[1] >= least
    reach = length if joined else length + sector - 1
    if not joined:
        line = _LINE_PACKS * vector
        heights = {line * (n << power) for n in (1, 3) for power in range((capacity // line).bit_length())}
        shapes = [
            (rows, wide) for rows in sorted(heights) if (wide := columns(min(rows + sector - 1, length)))
        ]
        if not shapes:
            return []
        shape = min(shapes, key=lambda s: _skewed_cost(s, reach, width, sector, reads))
    threads = job.threads
    if joined and max(staging.elements(*shape) for staging in stagings) <= capacity // 3:
        # Small matrices get small blocks, so that as many bytes are in flight.
        capacity, threads = capacity // 3, job.schedule.threads or max(threads // 2, WARP)
    tiling = SkewedTile(
        tiles=_tiles(job, lane, cross, shape, reach, vector),
        shape=(job.arg(f"{label_of(lane)}_side", shape[0]), job.arg(f"{label_of(cross)}_side", shape[1])),
        extents=(job.extent(lane), job.extent(cross)),
        sector=sector,
        line_packs=_LINE_PACKS,
        joined=joined,
        staged=tuple(staging.staged(shape[1], capacity) for staging in stagings),
    )
    return _launches(
        job, tiling, shape, threads, "tiles are turned in shared memory, skewed to fit unaligned rows"
    )


def _skewed_cost(shape: tuple[int, int], reach: int, width: int, sector: int, reads: Sequence[Read]) -> int:
    """The elements that all tiles would stage if they were full, with what they read twice."""
    down, across = ceil_div(reach, shape[0]), ceil_div(width, shape[1])
    twice = SECTOR_BYTES // reads[0].buffer.dtype.size * (across > 1)
    return down * across * ((shape[0] + sector) * (shape[1] + twice) + _BLOCK_COST)


def _crossing_reads(job: Job, lane: str) -> tuple[str | None, tuple[Read, ...]]:
    """The loop that the largest such read is contiguous along, and all the major reads that are."""

    def crossing(read: Read) -> str | None:
        plain = (
            read.gather is None and (read.guard is None or read.guard.axes == {lane}) and lane in read.axes
        )
        loop = fastest(job, read, job.nest.parallel)
        at = where_of(read)
        return loop if plain and loop and abs(at.stride(lane)) > 2 * abs(at.stride(loop)) else None

    reads = [access for access in job.major if isinstance(access, Read) and not job.is_small]
    cross = next(filter(None, map(crossing, reads)), None)
    return cross, tuple(read for read in reads if crossing(read) == cross)


def _tiles(job: Job, lane: str, cross: str, shape: tuple[int, int], reach: int = 0, vector: int = 1) -> Walk:
    """Numbers the tiles, with those along the lane fastest. They cover `reach` of it, or else its extent."""
    extents = job.nest.extents
    outer = [loop for loop in job.nest.parallel if loop not in (lane, cross)]
    down = job.arg(f"{label_of(lane)}_tiles", ceil_div(reach or extents[lane], shape[0]))
    across = job.arg(f"{label_of(cross)}_tiles", ceil_div(extents[cross], shape[1]))
    return Walk((*outer, cross, lane), (*map(job.extent, outer), across, down)[1:], 0, vector)


def _launches(
    job: Job, tiling: Tile | SkewedTile, shape: tuple[int, int], threads: int, how: str
) -> list[Launch]:
    *outer, cross, lane = tiling.tiles.loops
    reason = (
        f"Reads run along `{label_of(cross)}` and stores along `{label_of(lane)}`, "
        f"so {shape[0]} x {shape[1]} {how}."
    )
    in_plane = job.value(tiling.tiles.radices[-1]) * ceil_div(job.nest.extents[cross], shape[1])
    return job.launches(tiling, blocks=job.nest.points(outer) * in_plane, threads=threads, reason=reason)


def _tile_shape(job: Job, lane: str, cross: str, sizes: list[int]) -> tuple[int, int] | None:
    """As square as the extents allow, with rows of at least a cache line, and no larger than fits."""
    extents, asked = [estimate(job.nest.extents[loop]) for loop in (lane, cross)], dict(job.schedule.tile)
    area = job.target.tile_elements * (WORD if max(sizes) == 1 else 1)
    while area >= _TILE_STEP**2:
        square = 1 << (area.bit_length() - 1) // 2
        # Half as much again takes an extent that would leave a second tile nearly empty.
        sides = (square // 4, square // 2, square, square * 3 // 2)
        side = max(next((side for side in sides if min(extents) <= side), square), _TILE_STEP)
        shape = [side, max(power_below(area // side), square)][:: 1 if extents[0] < extents[1] else -1]
        if side == square:
            wider = [square < extent <= sides[-1] and area == square**2 for extent in extents]
            shape = [sides[-1] if wider[0] else square, sides[-1] if wider[1] else area // square]
        for i, loop in enumerate((lane, cross)):
            given = [asked[axis] for axis in axes_of(loop) if axis in asked]
            shape[i] = min(power_below(given[-1]), area // _TILE_STEP) if given else shape[i]
        if sum(shape[1] * (shape[0] * size + max(size, WORD)) for size in sizes) <= job.target.shared_bytes:
            return shape[0], shape[1]
        area //= 2
    return None
