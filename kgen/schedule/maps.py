"""Plans for nests in which each thread works alone: the plain and map skeletons."""

from dataclasses import dataclass, replace

from kgen.formulas import gcd
from kgen.lower.loops import label_of
from kgen.lower.nest import Access, Read, Store, where_of
from kgen.schedule.transposes import is_aligned, plan_padded_transpose, plan_skewed_tile, plan_transpose
from kgen.target import PACK_BYTES, SECTOR_BYTES
from kgen.tile.job import (
    Job,
    Launch,
    ceil_div,
    in_position_order,
    power_below,
    serialised,
    with_bounded_loops,
)
from kgen.tile.kernel import Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest, short_loops, unrolled_inner_loops
from kgen.tile.samples import loop_sharing_samples, most_sampled_points
from kgen.tile.walks import Int, Walk

_MOST_UNROLL, _LEAST_TILE_BYTES = 8, 2048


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


def plan_plain(job: Job, reason: str) -> list[Launch]:
    row = job.nest.row
    job = with_bounded_loops(in_position_order(serialised(job)))
    results = job.walk(job.nest.parallel, "results")
    blocks = ceil_div(job.value(results.count), job.threads)
    return job.launches(Plain(results), blocks=blocks, threads=job.threads, reason=reason, serial=row)


def plan_map(job: Job) -> list[Launch]:
    """A nest with no row, or with one so short that a thread unrolls it."""
    row = job.nest.row
    job = with_bounded_loops(in_position_order(serialised(job)))
    nest = job.nest
    inner = [*row, *(loop for loop in unrolled_inner_loops(job, nest.points(row)) if loop not in row)]
    short = short_loops(job, nest.parallel, inner)
    if len(short) == len(nest.parallel) or nest.points([*short, *inner]) > job.target.unrolled_points:
        short = []
    packing = _packing(job, [], inner)
    scattered = any(isinstance(store, Store) and store.is_scattered for store in nest.stores)
    store_lane = None if job.folds or row or scattered else packing.lane
    if store_lane and not short and (launches := plan_transpose(job, store_lane)):
        return launches
    if store_lane and (launches := plan_padded_transpose(job, store_lane)):
        return launches
    if short and (across_short := _packing(job, short, inner)).cost / nest.points(short) < packing.cost:
        packing = across_short
    if sharing := loop_sharing_samples(packing):
        packing = _packing(job, [loop for loop in packing.unrolled if loop not in inner] + [sharing], inner)
    turns = store_lane and short and not is_aligned(packing) and not _suits_words(packing, store_lane)
    if store_lane and turns and (launches := plan_skewed_tile(job, store_lane)):
        return launches
    lane, loops = packing.lane, packing.walked
    loaded = packing.bytes(patch for patch in packing.loads([lane or ""]) if patch.access in job.major)
    room = job.target.pack_registers // max(packing.registers(packing.loads()), 1)
    stored = packing.bytes(packing.patches) - packing.bytes(packing.loads())
    # Stores need no waiting for, so a map that mostly writes has enough in flight sooner.
    wanted = ceil_div(job.target.map_bytes, max(loaded, stored // 2, 1))
    # A block that only stores a word for each thread is over as soon as it has started.
    wanted = wanted if loaded else ceil_div(job.target.map_bytes * (1 + 3 * bool(job.draws)), max(stored, 1))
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


def _suits_words(packing: Packing, store_lane: str) -> bool:
    """Whole words beat a tile that is so small that starting its block would take longer."""
    job = packing.job
    patches = [patch for patch in packing.patches if patch.access in job.major]
    size = job.nest.points({store_lane, packing.lane or store_lane}) * job.major[0].buffer.dtype.size
    return size < _LEAST_TILE_BYTES and all(patch.alignment >= WORD for patch in patches)


def lane_of_map(job: Job, walked: list[str]) -> str | None:
    """Lanes follow the stores, which suffer more from being scattered than loads do."""

    def has_runs(access: Access) -> bool:
        """Where a gather chooses along the contiguous axis, no other loop keeps its elements together."""
        lane = fastest(job, access, job.nest.parallel)
        return not access.gather or abs(where_of(access).stride(lane or "")) <= job.target.short_loop

    stores, reads = ([a for a in job.major if isinstance(a, kind)] for kind in (Store, Read))
    accesses = (*filter(has_runs, (*stores, *reads, *job.nest.accesses)), *reads, *job.nest.accesses)
    return next(filter(None, (fastest(job, access, walked) for access in accesses)), None)


def _packing(job: Job, short: list[str], inner: list[str]) -> Packing:
    nest = job.nest
    walked = [loop for loop in nest.parallel if loop not in short]
    lane = lane_of_map(job, walked)
    loops = tuple(sorted(walked, key=lambda loop: loop == lane))
    base = Packing(job, loops, lane, (*short, *inner), tuple(nest.accesses), records=True)
    return best_packing(base, ragged="edges", most=min(most_sampled_points(base), _most_records(base)))


def _most_records(base: Packing) -> int:
    """A thread's run of records, such as pixels, is stored fastest if it is no longer than a sector."""
    most = PACK_BYTES
    for store in (access for access in base.job.major if isinstance(access, Store)):
        at = where_of(store)
        apart = abs(at.stride(base.lane or ""))
        inside = (loop for loop in base.unrolled if 0 < abs(at.stride(loop)) < apart)
        if 1 < apart == base.job.nest.points(inside):
            record = apart * store.buffer.dtype.size
            most = min(most, max(power_below(SECTOR_BYTES // record), WORD // gcd(record, WORD)))
    return most


def _lane_steps(walk: Walk) -> Int:
    return walk.radices[-1] if walk.radices else walk.count
