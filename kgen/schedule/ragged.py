"""Plans for rows that each take a small part of one long loop, which only the data may tell.

The first kernel reduces the short rows, a few to a warp, and queues the others. The second cuts those into
equal pieces, a warp to each. The pieces depend on the lengths alone, and not on the order of the queue, so
every run gives the same bits.
"""

from dataclasses import dataclass, replace

from kgen.dtypes import UINT8, UINT32, UINT64
from kgen.ir.nodes import walk
from kgen.lower.bounds import Span, span_of, with_bounds
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Fold, Read, where_of
from kgen.schedule.reductions import TeamReduce
from kgen.target import LINE_BYTES, PACK_BYTES
from kgen.tile.job import (
    Job,
    Launch,
    Step,
    ceil_div,
    in_position_order,
    power_above,
    power_below,
    with_bounded_loops,
)
from kgen.tile.kernel import CELLS, COUNTERS, PARTIALS, QUEUE, Moves, Needs, Tiling
from kgen.tile.packing import Packing, best_packing, fastest
from kgen.tile.rows import state_bytes, trusting_order
from kgen.tile.walks import ONE_POINT, WARP, Arg, Int, Walk

# The most that the states of one thread's columns may take.
_STATE_BYTES = 64
# The most that the last tile may add to the columns, before tiles get narrower.
_MOST_PADDING = 1.125


@dataclass(frozen=True)
class Queue:
    """An entry has a row's number in its low `row_bits`, and above them the `unit`s of steps before it."""

    row_bits: Int
    unit: Int


@dataclass(frozen=True)
class RaggedRows(Tiling):
    """A team of `lanes` x `team.members` threads takes one tile of a row's columns."""

    rows: Walk
    # Its `results` are the columns, and its `packs` end where the row does.
    team: TeamReduce
    lanes: int
    tiles: Int
    # The steps for each point of the bounded loop.
    inner: Int
    # None if no row can be long.
    queue: Queue | None

    def needs(self) -> Needs:
        return Needs(divisors=(self.tiles,))


@dataclass(frozen=True)
class ShortRows(RaggedRows):
    warp_rows: Int
    longest: Int

    def moves(self) -> Moves:
        return Moves(True, True, {QUEUE: (0, 1)}, skips=True)


@dataclass(frozen=True)
class LongRows(RaggedRows):
    # The warps for each tile of columns, and how many pieces' states one of them combines at once.
    workers: Int
    fan_in: int
    blocks: Int

    def moves(self) -> Moves:
        return Moves(False, False, {QUEUE: (1, 0), PARTIALS: (1, 1), COUNTERS: (1, 1)})


def ragged_span(job: Job, folds: tuple[Fold, ...]) -> Span | None:
    """The span of a stage, if its rows are so much shorter than their loop that this kernel suits them."""
    nest, target = job.nest, job.target
    if nest.row_stores or nest.cross_folds or nest.scans or nest.sorted or target.is_cpu or not target.tuned:
        return None
    span = span_of(folds, job.ranges, target.ragged_points)
    if not span or not (span.is_sparse or span.is_packed):
        return None
    # Where the rows have operands of their own and share others, tiles use each load many times.
    terms = walk(term for fold in folds for term in fold.args)
    own = any(isinstance(n, Read) and n.at.axes & span.axes and n.axes - span.axes for n in terms)
    shared = any(
        isinstance(n, Read) and span.loop in n.axes and len(n.at.axes - span.axes) > 1 for n in terms
    )
    return None if own and shared and span.usual > target.ragged_product_depth else span


def plan_ragged(job: Job, span: Span) -> Step:
    """For a nest with one stage."""
    target, row = job.target, sorted(job.nest.row, key=lambda loop: loop != span.loop)
    job = job.with_nest(with_bounds(job.nest, dict.fromkeys(job.nest.stages[0], span)))
    job = trusting_order(with_bounded_loops(in_position_order(job)), row)
    nest, lane = job.nest, _column_loop(job, span)
    rows = [loop for loop in nest.parallel if loop != lane]
    row_count, inner, steps = nest.points(rows), nest.points(row[1:]), nest.points(row)
    job = replace(job, counts=(nest.points(nest.parallel) * WARP, steps))
    state = state_bytes(job, nest.stages[0])
    accesses = tuple(a for a in nest.accesses if lane in a.axes or nest.along_row(a))
    packing = Packing(job, (*nest.parallel, *row), lane, (), accesses)
    packing = best_packing(packing, ragged=None, most=max(min(_STATE_BYTES // state, PACK_BYTES), 1))
    patches = tuple(filter(None, map(packing.patch_of, accesses)))
    loads = [patch for patch in patches if isinstance(patch.access, Read) and nest.along_row(patch.access)]
    lanes = _lanes(packing, max((packing.bytes([load]) for load in loads), default=PACK_BYTES))
    tiles = ceil_div(packing.steps, lanes)
    most_unroll = power_below(
        min(target.pack_registers // 2 // max(packing.registers(loads), 1), 2 * target.ragged_unroll)
    )
    resident = target.resident_threads // WARP

    def team(members: int, unroll: int) -> TeamReduce:
        columns = job.walk([lane], "columns", ("packs", packing.steps)) if lane else ONE_POINT
        radices = tuple(map(job.extent, row[1:]))
        packs = Walk(tuple(row), radices, Arg(f"{label_of(span.loop)}_end", 0), 1, patches, unroll=unroll)
        results = replace(columns, vector=packing.vector)
        return TeamReduce(
            results, packs, None, members, WARP // lanes // members, bool(lane), False, False, combining=((),)
        )

    usual, unroll = span.usual * inner, min(target.ragged_unroll, most_unroll)
    members = min(power_above(ceil_div(usual, unroll)), WARP // lanes)
    teams = WARP // lanes // members
    # With few rows, a warp that works alone on a long one would leave the GPU idle.
    is_full = row_count * tiles >= resident * teams
    longest = max(members * unroll * target.ragged_batches, 2 * usual if is_full else 0)
    row_bits = row_count.bit_length()
    # The units of all the rows must fit beside a row's number, even if each row takes the whole loop.
    unit = max(WARP // lanes * most_unroll * target.ragged_unit, (row_count * steps >> 63 - row_bits) + 1)
    queue = Queue(job.arg("row_bits", row_bits), job.arg("unit", unit)) if steps > longest else None
    warp_rows = teams * power_below(
        min(row_count * tiles // (teams * resident * target.ragged_waves), WARP // teams)
    )
    places = job.walk(rows, "rows")
    shape = lanes, job.number("tiles", tiles), job.number("inner_steps", inner), queue

    def launches(tiling: RaggedRows, warps: int, reason: str, *workspace: Buffer) -> list[Launch]:
        blocks = ceil_div(warps * tiles, job.threads // WARP)
        return job.launches(tiling, blocks=blocks, threads=job.threads, reason=reason, workspace=workspace)

    queued = (Buffer(QUEUE, UINT64), Buffer(CELLS, UINT64)) if queue else ()
    short = launches(
        ShortRows(
            places,
            team(members, unroll),
            *shape,
            job.arg("warp_rows", warp_rows),
            job.arg("longest", longest),
        ),
        ceil_div(row_count, warp_rows),
        f"The mask bounds `{label_of(span.loop)}`, to about {span.usual:,} for each row. "
        f"{lanes * members} threads share a row"
        + f" of up to {longest:,} steps." * bool(queue)
        + "." * (not queue),
        *queued,
    )
    if not queue:
        return short, {}
    workers = max(min(resident // tiles, ceil_div(max(steps, row_count * usual), unit)), 1)
    long = launches(
        LongRows(
            places,
            team(WARP // lanes, most_unroll),
            *shape,
            job.arg("workers", workers),
            target.ragged_fan_in,
            job.arg("blocks", ceil_div(workers * tiles, job.threads // WARP)),
        ),
        workers,
        f"Longer rows are cut into equal pieces, for {workers * tiles:,} warps.",
        *queued,
        Buffer(PARTIALS, UINT8),
        Buffer(COUNTERS, UINT32),
    )
    return short + long, {
        QUEUE: row_count * UINT64.size,
        CELLS: UINT64.size,
        PARTIALS: 2 * workers * tiles * lanes * packing.vector * state,
        COUNTERS: workers * tiles * UINT32.size,
    }


def _column_loop(job: Job, span: Span) -> str | None:
    """The loop that neighbouring lanes follow, if memory runs along one that shares its bounds."""
    nest = job.nest
    columns = [loop for loop in nest.parallel if loop not in span.axes]
    for read in sorted(nest.accesses, key=nest.footprint, reverse=True):
        if nest.along_row(read) and (lane := fastest(job, read, [*columns, *nest.row])) in columns:
            is_near = lane and abs(where_of(read).stride(lane)) <= job.target.short_loop
            return lane if is_near else None
    return None


def _lanes(packing: Packing, pack_bytes: int) -> int:
    """As many as leave few idle, and enough to load whole lines."""
    lanes = min(power_above(packing.steps), WARP)
    while (
        lanes * pack_bytes > LINE_BYTES
        and ceil_div(packing.steps, lanes) * lanes > packing.steps * _MOST_PADDING
    ):
        lanes //= 2
    return lanes
