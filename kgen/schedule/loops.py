"""Plans for the CPU: which loop the vector lanes follow, and which the threads share."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

from kgen.dtypes import INT8, INT16, INT32, INT64, UINT8, UINT16, DType
from kgen.formulas import isqrt
from kgen.ir.nodes import Node, Reducer, merges_by, walk
from kgen.ir.ranges import within
from kgen.lower.bounds import span_of, with_bounds
from kgen.lower.loops import label_of
from kgen.lower.nest import Access, Buffer, Fold, Read, where_of
from kgen.lower.products import factors_of
from kgen.lower.ranges import Ranges
from kgen.lower.slots import with_slots_written_out
from kgen.schedule.orders import Order, Ordering
from kgen.tile.job import (
    Job,
    Step,
    ceil_div,
    in_position_order,
    power_above,
    power_below,
    serialised,
    with_bounded_loops,
)
from kgen.tile.kernel import KEYS, Tiling
from kgen.tile.packing import fastest, short_loops, unrolled_inner_loops
from kgen.tile.rows import trusting_order
from kgen.tile.walks import ONE_POINT, Int, Walk

# What an access costs a lane, if it is contiguous, a few elements apart or gathered, or far apart.
_NEAR, _FAR = 3, 16
# With fewer steps of results than this, threads share each row instead.
_FEW_RESULTS = 16
_NARROW = (UINT8, INT8, UINT16, INT16, INT32)
_FEWEST_PART_BATCHES = 16
# So that few lengths need a kernel of their own.
_FEWEST_LEVELS = 16
# The most that the lanes' states may take of a thread's stack.
_STACK_BYTES = 2**20
_MOST_STAGED = 16
_FEWEST_LANES = 16
_DEEP_PRODUCT = 128


@dataclass(frozen=True)
class Turn:
    """Square tiles over the last two loops of the results. Stores run along the last, and reads the other."""

    length: Int
    # These are copied into the tile along their own rows first. Walking down memory in steps of a power of
    # two, they would keep evicting each other from one set of the cache.
    staged: tuple[Access, ...]


@dataclass(frozen=True)
class Loops(Tiling):
    """Any nest, for the CPU. Threads share the steps of `results`, or else the parts of each row."""

    results: Walk
    # Vector lanes follow the last loop of `results`, the last of `batches`, or neither.
    across: bool = False
    along: bool = False
    lanes: int = 1
    lane_length: Int = 1
    # The row, in batches of up to `batch` points of its last loop, whose length is `run`.
    batches: Walk = ONE_POINT
    batch: int = 1
    run: Int = 1
    part_batches: Int = 1
    shares_rows: bool = False
    # If not 0, the states of a long row are combined in pairs, on a stack of this many levels. A chain of
    # them would round at every link. Each leaf of that tree is `leaf_batches` batches.
    levels: int = 0
    leaf_batches: int = 1
    # For each outer fold, the narrowest types that hold a batch's fields. More of those fit in a vector.
    batch_types: tuple[tuple[Node, tuple[DType, ...]], ...] = ()
    # The folds whose batches keep the number of a step, in place of the far wider position.
    stepped: tuple[Node, ...] = ()
    # Contiguous reads that are asked for ahead of the lanes.
    prefetched: tuple[Access, ...] = ()
    order: Order | None = None
    turn: Turn | None = None


def plan_loops(job: Job) -> Step:
    job = job if job.is_small else job.with_nest(with_slots_written_out(job.nest, job.target.short_loop))
    job = replace(in_position_order(job), fixed_stride=job.target.short_loop)
    nest, target = job.nest, job.target
    threads = 2 if job.points >= target.threaded_points else 1
    if nest.sorted:
        ordering = Ordering(job)
        tiling = Loops(ordering.order.results, order=ordering.order)
        if "start" in ordering.picks:
            reason = "A thread walks each sorted row, and notes where each bin starts."
            return job.launches(tiling, blocks=1, threads=threads, reason=reason), {}
        reason = "A thread sorts each row."
        launches = job.launches(
            tiling, blocks=1, threads=threads, reason=reason, workspace=(Buffer(KEYS, UINT8),)
        )
        return launches, {KEYS: max(ordering.rows * ordering.length, 1) * _key_bytes(ordering)}
    own = (
        list(nest.row)
        if not nest.scans and (not nest.stages or nest.points(nest.row) <= target.short_loop)
        else []
    )
    if own:
        job = in_position_order(serialised(job))
    job = with_bounded_loops(job)
    unrolled = [] if job.is_small else own if nest.points(own) <= target.short_loop else []
    unrolled = [*dict.fromkeys([*unrolled, *unrolled_inner_loops(job, nest.points(unrolled))])]
    nest = job.nest
    short = [] if nest.row or nest.scans else short_loops(job, nest.parallel, unrolled)
    short = short if len(short) < len(nest.parallel) else []
    parallel = [loop for loop in nest.parallel if loop not in short]
    crossing = _crossing(job, [*parallel, *nest.row])
    if crossing and not nest.row and not nest.scans:
        return _plan_turn(job, parallel, crossing, threads, [*short, *unrolled], own)
    row = job.in_order(nest.scans[0].running) if nest.scans and nest.scans[0].running else list(nest.row)
    spans = {
        folds: span for folds in nest.stages if (span := span_of(folds, job.ranges, target.unrolled_points))
    }
    # Lanes share their bounds.
    uneven = {loop for span in spans.values() if span.is_sparse for loop in span.axes}
    # Only the row's last loop can follow bounds.
    bounded = [span.loop for span in spans.values() if span.is_sparse][:1]
    row = sorted(row, key=lambda loop: loop in bounded)
    candidates = [loop for loop in (*parallel, *([] if nest.scans else bounded or row)) if loop not in uneven]
    # A ragged row is short and may be gathered, so its columns suit lanes better.
    columns = [loop for loop in candidates if uneven and loop in parallel and _is_contiguous(job, loop)]
    lane = min((columns or candidates)[::-1], key=lambda loop: _cost(job, loop), default=None)
    if nest.scans and lane and row and _cost(job, row[-1]) < _cost(job, lane):
        lane = None
    # With a few rows at a time, the lines that run across them stay in the cache until they are used up.
    narrow = crossing and len({*crossing} & {*parallel}) == 1 and not uneven
    lane = next(loop for loop in crossing if loop in parallel) if narrow else lane
    if deep := _along_depth(job, lane):
        lane, narrow = deep, False
    parallel, row = (sorted(loops, key=lambda loop: loop == lane) for loops in (parallel, row))
    usable = {f: s for folds, s in spans.items() for f in folds if lane not in s.axes and s.loop == row[-1]}
    if usable:
        # Every row pays for combining its lanes, however short it is.
        usual = max(power_above(span.usual) // 2 for span in usable.values())
        target = replace(target, lanes_along=min(max(usual, _FEWEST_LANES), target.lanes_along))
        job = replace(job.with_nest(with_bounds(nest, usable)), target=target)
    job = job if nest.scans else trusting_order(job, row)
    across, along = lane in parallel, lane in row
    if deep:
        # Lanes that a short run leaves empty would still be started and merged for each.
        target = replace(target, lanes_along=min(power_below(nest.extents[deep]), target.lanes_along))
    batch, run = target.batch_steps * (target.lanes_along if along else 1), nest.points(row[-1:])
    count = nest.points(row[:-1]) * ceil_div(run, batch)
    part_batches = max(isqrt(count), min(_FEWEST_PART_BATCHES, target.batch_steps))
    folds = [fold for stage in job.nest.stages for fold in stage]
    levels = _levels(job, count, part_batches)
    lanes = _lanes_across(job, levels) if across else target.lanes_along if along else 1
    lanes = min(lanes, target.lanes_crossing) if narrow else lanes
    steps = ("chunks", ceil_div(nest.extents[parallel[-1]], lanes)) if across else None
    results = replace(job.walk(parallel, "results", steps), vector=lanes if across else 1)
    batches = job.walk(row, "batches", ("batches", ceil_div(run, batch)))
    unmasked = (fold for fold in folds if not (fold.where or fold.bounded))
    stepped = tuple(f for f in unmasked if along and f.reducer.ordered and f.reducer.sweeps)
    # A selection compiles to masked loads, which some processors' prefetchers cannot follow.
    selects = along and any(fold.reducer.ordered for fold in folds)
    reads = (a for a in job.major if isinstance(a, Read) and a.gather is None and a.axes <= {*parallel, *row})
    tiling = Loops(
        prefetched=tuple(read for read in reads if selects and where_of(read).stride(row[-1]) == 1),
        batch_types=tuple((fold, _batch_types(job, fold, fold in stepped)) for fold in folds),
        stepped=stepped,
        results=results,
        across=across,
        along=along,
        lanes=lanes,
        lane_length=job.extent(parallel[-1]) if across else 1,
        batches=batches,
        batch=batch,
        run=job.extent(row[-1]) if row else 1,
        part_batches=job.arg("part_batches", part_batches),
        levels=levels,
        leaf_batches=max(target.batch_steps // 8, 2),
        shares_rows=threads > 1 and bool(nest.stages) and job.value(results.count) < _FEW_RESULTS,
    )
    reason = f"Vector lanes run {'along' if along else 'across'} the rows."
    return job.launches(
        tiling, blocks=1, threads=threads, reason=reason, unrolled=[*short, *unrolled], serial=own
    ), {}


def takes_few_pairs(job: Job) -> bool:
    """Whether its rows are ragged, and need an inner sum for only their own few pairs of row and entry."""
    nest = job.nest
    spans = (span_of(folds, job.ranges, job.target.unrolled_points) for folds in nest.stages)
    inner = [fold for fold in job.folds if nest.is_inner(fold)]
    return bool(nest.stages and inner) and all(
        span
        and span.is_data
        and span.usual * _FEWEST_LANES < span.extent
        and all(span.loop in fold.axes and fold.axes & span.axes for fold in inner)
        for span in spans
    )


def _is_contiguous(job: Job, loop: str) -> bool:
    is_long = job.nest.extents[loop] >= job.target.short_loop
    return is_long and all(abs(where_of(access).stride(loop)) <= 1 for access in job.major)


def _along_depth(job: Job, lane: str | None) -> str | None:
    """A loop that all of a deep product's factors run along, unless they do so along this lane of results."""
    nest, folds = job.nest, job.folds
    if nest.row_stores or nest.stages != (tuple(folds),) or nest.points(nest.row) < _DEEP_PRODUCT:
        return None
    reads = [access for access in nest.accesses if {*nest.row} <= access.axes and not access.gather]

    def is_near(loop: str) -> bool:
        return all(abs(where_of(read).stride(loop)) <= job.target.short_loop for read in reads)

    if not all(factors_of(fold) and not fold.where for fold in folds) or (
        lane in nest.parallel and is_near(lane)
    ):
        return None
    return next(
        (loop for loop in nest.row if reads and is_near(loop) and nest.extents[loop] >= _FEWEST_LANES), None
    )


def _crossing(job: Job, loops: list[str]) -> tuple[str, ...]:
    """Two long loops, if a major access runs along each and jumps along the other. The stores' comes last."""

    def runs(access: Access, along: str, other: str) -> bool:
        at, short = where_of(access), job.target.short_loop
        return abs(at.stride(along)) <= short < min(abs(at.stride(other)) // 2, job.nest.extents[along])

    stores_first = sorted(job.major, key=lambda access: isinstance(access, Read))
    for first, second in [] if job.is_small else combinations(stores_first, 2):
        a, b = fastest(job, first, loops), fastest(job, second, loops)
        if a and b and runs(first, a, b) and runs(second, b, a):
            return b, a
    return ()


def _plan_turn(
    job: Job,
    parallel: list[str],
    crossing: tuple[str, ...],
    threads: int,
    unrolled: list[str],
    own: list[str],
) -> Step:
    nest, side, (cross, lane) = job.nest, job.target.turned_side, crossing
    outer = [loop for loop in parallel if loop not in crossing]
    tiles = [job.arg(f"{label_of(loop)}_tiles", ceil_div(nest.extents[loop], side)) for loop in crossing]
    count = job.arg("tiles", nest.points(outer) * math.prod(map(job.value, tiles)))
    reads = (access for access in job.major if isinstance(access, Read) and {*crossing} <= access.axes)
    staged = (
        r
        for r in reads
        if r.children == (r.at,) and r.axes <= {*parallel} and fastest(job, r, parallel) == cross
    )
    tiling = Loops(
        Walk((*outer, *crossing), (*map(job.extent, outer), *tiles)[1:], count, vector=side),
        across=True,
        lanes=side,
        lane_length=job.extent(lane),
        turn=Turn(job.extent(cross), tuple(staged)[:_MOST_STAGED]),
    )
    reason = f"Memory runs along `{label_of(cross)}` and `{label_of(lane)}`, so tiles turn in the cache."
    return job.launches(tiling, blocks=1, threads=threads, reason=reason, unrolled=unrolled, serial=own), {}


def _outer_folds(job: Job) -> list[Fold]:
    return [*job.nest.scans, *(fold for stage in job.nest.stages for fold in stage)]


def grouping_rounds(reducer: Reducer) -> bool:
    """Whether the grouping can change a float in its state."""
    return not reducer.ordered and any(
        slot.dtype.is_float and merges_by(reducer, i) not in ("minimum", "maximum")
        for i, slot in enumerate(reducer.fields)
    )


def _levels(job: Job, batches: int, part_batches: int) -> int:
    """A reduction has a tree for the batches of a part and another for the parts. A scan has one for all."""
    most_chained, leaves = (1, batches) if job.nest.scans else (job.target.batch_steps, part_batches + 2)
    if batches <= most_chained or not any(grouping_rounds(fold.reducer) for fold in _outer_folds(job)):
        return 0
    return max(power_above(leaves.bit_length() + 1), _FEWEST_LEVELS)


def _lanes_across(job: Job, levels: int) -> int:
    state = sum(slot.dtype.size for fold in _outer_folds(job) for slot in fold.reducer.fields)
    return min(job.target.lanes_across, power_below(_STACK_BYTES // max(state * (2 * levels or 3), 1)))


def _batch_types(job: Job, fold: Fold, stepped: bool) -> tuple[DType, ...]:
    ranges = Ranges(job.nest.extents, job.scalars).inside(fold, job.target.batch_steps)
    types = [
        next((narrow for narrow in _NARROW if within(ranges(slot), narrow.limits)), slot.dtype)
        for slot in fold.reducer.fields
    ]
    # A step as wide as the value beside it is selected by the same mask.
    step = {1: UINT8, 2: UINT16, 4: INT32, 8: INT64}[types[0].size]
    return (types[0], step) if stepped else tuple(types)


def _key_bytes(ordering: Ordering) -> int:
    return max(ordering.key_bytes, 8)


def _cost(job: Job, lane: str) -> float:
    """Of one point, with the lanes along this loop. A short loop leaves lanes empty."""

    def moving(access: Access) -> int:
        indices = walk([access.gather] if access.gather else [])
        is_gathered = any(isinstance(node, Read) and lane in node.axes for node in indices)
        stride = abs(where_of(access).stride(lane))
        return _FAR if stride > job.target.short_loop else _NEAR if stride > 1 or is_gathered else stride

    idle = job.target.lanes_along * (2 if lane in job.nest.row else 1 / 8)
    return (1 + sum(map(moving, job.major))) * (1 + idle / max(job.nest.extents[lane], 1))
