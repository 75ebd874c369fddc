"""Plans a sweep for the CPU: a thread takes a tile of rows through their columns, with all in its cache."""

from dataclasses import dataclass
from functools import cached_property

from kgen.dtypes import DType
from kgen.ir.nodes import Node, walk
from kgen.lower.limits import Limits, flat_limits_of
from kgen.lower.nest import Fold, Read, where_of
from kgen.lower.products import Factor, Product
from kgen.lower.splits import PART
from kgen.lower.sweeps import Chained, find_chained, split_columns, with_nan_rows, with_single_stores
from kgen.lower.weighing import Peak, Weighing, weighing_of
from kgen.schedule.products import Work
from kgen.tile.job import Job, Launch, ceil_div, power_above, power_below
from kgen.tile.kernel import Moves, Needs, Tiling
from kgen.tile.walks import Int, Walk

# Every side of a tile is a multiple of this, which any processor's vectors divide.
LANES = 16
# The rows that go through both products together. Blocks of six and of eight fill it.
_BAND = 24
_LEAST_ROOM, _ROOM_STEP = 64, 256
# With fewer tiles than this, a tile takes fewer rows, or a part of their columns of this many steps.
_ENOUGH_TILES, _LEAST_STEPS = 16, 3
# Filling a step's tiles takes as long as multiplying this many rows, and a weight as long as this many terms.
_FILLING_ROWS, _WEIGHING_TERMS = 16, 48


@dataclass(frozen=True)
class CachedFactor:
    """A factor's tile, which is filled a line at a time."""

    value: Node
    dtype: DType
    # What its lines and their elements run along, and the most of each.
    down: Walk
    across: Walk
    room: tuple[int, int]
    # Memory runs down the tile, so it is read that way and then turned.
    is_turned: bool
    # The reads whose lines are asked for ahead of their turn.
    prefetched: tuple[Read, ...]


@dataclass(frozen=True)
class CachedProduct:
    total: Node
    # A second product has only the streamed one.
    held: CachedFactor | None
    streamed: CachedFactor


@dataclass(frozen=True)
class CachedRound:
    """One time through a tile's columns."""

    statistics: tuple[Fold, ...]
    seconds: tuple[CachedProduct, ...]
    weighing: Weighing


@dataclass(frozen=True)
class SweepLoops(Tiling):
    # The most rows, columns and outputs, and the rows of a band.
    tile: tuple[int, int, int]
    band: int
    firsts: tuple[CachedProduct, ...]
    rounds: tuple[CachedRound, ...]
    limits: Limits
    batch: Walk
    rows: Walk
    columns: Walk
    outputs: Walk
    # The rows that a tile takes, the tiles along the rows and along the outputs, and the parts of a row.
    height: Int
    tiles: tuple[Int, Int]
    parts: Int | None

    @property
    def seconds(self) -> list[CachedProduct]:
        return [product for own in self.rounds for product in own.seconds]

    @property
    def statistics(self) -> list[Fold]:
        return [fold for own in self.rounds for fold in own.statistics]

    @property
    def peaks(self) -> list[Peak]:
        return [peak for own in self.rounds for peak in own.weighing.peaks]

    @property
    def factors(self) -> list[CachedFactor]:
        products = (*self.firsts, *self.seconds)
        return list(dict.fromkeys(x for own in products for x in (own.held, own.streamed) if x))

    def moves(self) -> Moves | None:
        return Moves(True, True, {}, skips=True) if self.limits else None

    def needs(self) -> Needs:
        weighed = (node for own in self.rounds for node in (*own.weighing.nodes, *own.weighing.constants))
        values = (factor.value for factor in self.factors)
        return Needs(factors=(*weighed, *values, *self.limits.nodes, *self.limits.unsolved))


def plan_sweep_loops(job: Job, tag: str) -> Work:
    """Its launch, and the nests that merge the parts of its rows if it leaves any."""
    job = job.with_nest(with_nan_rows(with_single_stores(job.nest, job.scalars), job.scalars))
    sizer = _Sizer(job, find_chained(job.nest, job.scalars))
    nest, *rest = split_columns(sizer.chained, sizer.parts, tag) if sizer.parts > 1 else [job.nest]
    return [(_launches(job.with_nest(nest), sizer), {}), *rest]


def _room(length: int) -> int:
    """It is rounded up, so that few lengths need a kernel of their own."""
    return max(min(power_above(length), ceil_div(length, _ROOM_STEP) * _ROOM_STEP), _LEAST_ROOM)


class _Sizer:
    def __init__(self, job: Job, chained: Chained) -> None:
        self.target, self.chained, self.points = job.target, chained, job.nest.points
        self.batch, self.rows, self.columns, self.outputs = map(
            self.points, (chained.batch, chained.rows, chained.columns, chained.outputs)
        )
        terms = self.outputs + sum(self.points(own.depth) for own in chained.firsts)
        work = self.batch * self.columns * (self.rows + _FILLING_ROWS) * (terms + _WEIGHING_TERMS)
        self.is_threaded = work >= job.target.threaded_points * LANES

    @cached_property
    def tile(self) -> tuple[int, int, int]:
        """Outputs are the last to shrink, since each tile of them repeats the first products."""
        chained, target = self.chained, self.target
        depth = sum(_room(self.points(own.depth)) * own.totals[0].dtype.size for own in chained.firsts)
        each = sum(own.totals[0].dtype.size for own in chained.seconds)
        rows = _BAND if self.rows <= _BAND else target.cached_sweep_rows
        columns = target.cached_sweep_columns
        outputs = min(_room(self.outputs), target.cached_sweep_outputs)
        while (rows + columns + 2 * LANES) * (depth + each * outputs) > target.cached_sweep_bytes:
            if rows > max(columns, _BAND):
                rows //= 2
            elif columns > 2 * LANES:
                columns //= 2
            elif outputs > LANES:
                outputs = power_below(outputs - 1)
            else:
                break
        return rows, columns, outputs

    @cached_property
    def across(self) -> int:
        return ceil_div(self.outputs, self.tile[2]) if self.chained.seconds else 1

    @cached_property
    def height(self) -> int:
        """Tiles are even, and enough to keep threads busy if that leaves each two bands."""
        most, wanted = self.tile[0], ceil_div(_ENOUGH_TILES, self.batch * self.across) * self.is_threaded
        down = max(ceil_div(self.rows, most), min(wanted, self.rows // (2 * _BAND)))
        return min(ceil_div(ceil_div(self.rows, down), _BAND) * _BAND, most)

    @cached_property
    def down(self) -> int:
        return ceil_div(self.rows, self.height)

    @cached_property
    def parts(self) -> int:
        """They depend on the lengths alone, so the bits do not depend on the threads."""
        if not self.is_threaded or self.chained.rounds[1:]:
            return 1
        wanted = _ENOUGH_TILES // (self.batch * self.down * self.across)
        return max(min(wanted, self.columns // (self.tile[1] * _LEAST_STEPS)), 1)


def _runs_in(value: Node, loops: tuple[str, ...]) -> tuple[Read, ...]:
    """The reads that take one run of memory along these loops."""
    reads = (node for node in walk([value]) if isinstance(node, Read) and len(loops) == 1)
    return tuple(
        read
        for read in reads
        if where_of(read).stride(loops[0]) == 1 and not (read.gather and loops[0] in read.gather.axes)
    )


def _launches(job: Job, sizer: _Sizer) -> list[Launch]:
    chained, (most_rows, most_columns, most_outputs), parts = sizer.chained, sizer.tile, sizer.parts
    rows, columns = job.walk(chained.rows, "rows"), job.walk(chained.columns, "columns")
    outputs = job.walk(chained.outputs, "outputs")

    def cached(own: Product, factor: Factor, down: Walk, across: Walk, *room: int) -> CachedFactor:
        is_turned = factor.contiguous in down.loops[-1:] and down is not rows
        lines, elements = (across, down) if is_turned else (down, across)
        # Few rows do too little with a step for the processor to find the next one in time.
        is_awaited = lines is columns and sizer.rows <= _BAND
        ahead = _runs_in(factor.value, elements.loops) if is_awaited else ()
        dtype = own.totals[0].dtype
        return CachedFactor(factor.value, dtype, down, across, (room[0], room[1]), is_turned, ahead)

    def first(own: Product) -> CachedProduct:
        (held, streamed), terms, room = (
            own.pairs[0],
            job.walk(own.depth, "terms"),
            _room(sizer.points(own.depth)),
        )
        return CachedProduct(
            own.totals[0],
            cached(own, held, rows, terms, most_rows, room),
            cached(own, streamed, terms, columns, room, most_columns),
        )

    def second(own: Product) -> CachedProduct:
        streamed = cached(own, own.pairs[0][1], columns, outputs, most_columns, most_outputs)
        return CachedProduct(own.totals[0], None, streamed)

    tiling = SweepLoops(
        tile=sizer.tile,
        band=min(_BAND, most_rows),
        firsts=tuple(map(first, chained.firsts)),
        rounds=tuple(
            CachedRound(own.statistics, tuple(map(second, own.seconds)), weighing_of(own))
            for own in chained.rounds
        ),
        limits=flat_limits_of(chained.tests, chained.columns, job.nest, job.ranges),
        batch=job.walk((PART,) * (parts > 1) + chained.batch, "batches"),
        rows=rows,
        columns=columns,
        outputs=outputs,
        height=job.arg("tile_rows", sizer.height),
        tiles=(job.arg("row_tiles", sizer.down), job.number("output_tiles", sizer.across)),
        parts=job.arg("parts", parts) if parts > 1 else None,
    )
    reason = (
        f"A thread takes up to {most_rows} rows through {most_columns} columns at a step, "
        "so the first products stay in its cache."
        + " The sums are rescaled as their row's maximum grows." * bool(tiling.peaks)
        + f" It takes {len(tiling.rounds)} rounds." * bool(tiling.rounds[1:])
        + " Steps that the mask leaves out are skipped." * bool(tiling.limits or tiling.limits.unsolved)
        + " Part of the mask is tested in every step." * bool(tiling.limits.unsolved)
        + " Threads share each row in parts." * (parts > 1)
    )
    return job.launches(tiling, blocks=1, threads=1 + sizer.is_threaded, reason=reason)
