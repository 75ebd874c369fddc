"""Plans for nests that reduce a function of a row and a column: distances, overlaps, forces and the like."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kgen.formulas import estimate
from kgen.ir.nodes import Node, is_draw, walk
from kgen.lower.bit_counts import with_fewer_counts
from kgen.lower.bounds import Span, span_of, span_of_order
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Fold, Nest, Read
from kgen.lower.pairs import Loops, Pairs, find_pairs
from kgen.lower.products import factors_of
from kgen.lower.splits import split_fold, split_row
from kgen.schedule.orders import ANY_HOP, Order, Ordering, golden_hop
from kgen.schedule.products import split_unfused_product, tileable_product
from kgen.tile.job import Job, Launch, ceil_div
from kgen.tile.kernel import Needs, Sides, Tiling
from kgen.tile.pair_work import SideValues, Work
from kgen.tile.pairs import RegisterTile, register_tiles
from kgen.tile.walks import ONE_POINT, WARP, Int, Walk

# Neighbouring threads stage this many terms of an element. Fewer would load more lines at once, and more
# would store to the same banks.
_TERMS_ABREAST = 16


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a tile."""

    free: Walk
    # The threads along it, and the elements that each takes.
    threads: int
    each: int
    values: SideValues
    # How the block stages it: the threads along the side and along the depth. Neighbours go along the
    # depth if that is the lane of `packs`.
    stagers: tuple[int, int]
    packs: Walk


@dataclass(frozen=True)
class PairTiles(Tiling):
    """Each thread takes a few rows against a few columns, and keeps their states in registers."""

    sides: tuple[Side, Side]
    batch: Walk
    depth: Walk | None
    carried: Loops
    # The folds over the depth, and what is worked out for each pair after them.
    deep: tuple[Fold, ...]
    pair_work: tuple[Node, ...]
    # The rows, columns and terms of a step, and how far the innermost loop is unrolled.
    shape: tuple[int, int, int]
    unroll: int
    # If not 0, that loop runs over a step this often to make fresh states, which join the running ones.
    passes: int
    # Down and across one matrix. A block that sweeps takes all the columns, so it has no second count.
    tiles: tuple[Int, Int | None]
    # If blocks share the nest's row, the points of each part. The parts are the first loop of the batch.
    share: Int | None
    # With no depth, the alignment of a column's staged values, and whether padding follows them.
    record: tuple[int, bool] | None
    # If the sweep keeps the first few of an order: that order, and how far apart its steps are taken.
    order: Order | None
    hop: Int | None
    # The first column that a row's mask can select, and the end.
    bounds: tuple[Node, ...]

    def needs(self) -> Needs:
        return Needs(bounds=self.bounds)

    @property
    def sweeps(self) -> bool:
        return self.tiles[1] is None

    def scheduled_sides(self) -> Sides:
        return [(side.free.loops, length) for side, length in zip(self.sides, self.shape, strict=False)]

    def reloaded_sides(self) -> Sides:
        # With no depth, the rows stay in registers for the whole sweep.
        return self.scheduled_sides()[: 2 if self.depth or not self.sweeps else 1]


def best_register_tile(job: Job) -> RegisterTile | None:
    """None if the nest is not made of pairs, or if tiles would not pay."""

    def rank(tile: RegisterTile) -> tuple[float, float]:
        return job.misfit([*zip(tile.work.pairs.sides, tile.shape, strict=False)]), tile.cycles

    if not _reuses_loads(job):
        return None
    works = [Work(job.with_nest(p.nest), p) for p in find_pairs(job.nest) if _suits_tiles(job, p)]
    stored = min((work.stored_cycles for work in works), default=math.inf)
    tiles = (tile for work in works for tile in register_tiles(work))
    paying = (t for t in tiles if t.cycles < job.target.pair_loss * min(t.work.untiled_cycles, stored))
    return min(paying, key=rank, default=None)


def with_fewer_bit_counts(job: Job) -> Job:
    """Counting bits is slower than memory only where each word is used many times."""
    nest = with_fewer_counts(job.nest, job.scalars, job.misalignment) if _reuses_loads(job) else job.nest
    return job if nest is job.nest else job.with_nest(nest)


def _reuses_loads(job: Job) -> bool:
    """A quick test that turns nearly every other nest away."""
    nest, target = job.nest, job.target
    if job.is_small or target.is_cpu or not target.tuned or not (job.folds or nest.sorted):
        return False
    reads = (estimate(nest.points(n.axes)) for n in nest.nodes if isinstance(n, Read) or is_draw(n))
    return max(reads, default=1) * target.pair_side <= estimate(job.points)


def _suits_tiles(job: Job, pairs: Pairs) -> bool:
    nest, target = pairs.nest, job.target
    if any(estimate(nest.points(side)) < target.pair_side for side in pairs.sides):
        return False
    if nest.points(pairs.unrolled) > target.unrolled_points or 0 in nest.extents.values():
        return False
    if pairs.depth and _is_better_unrolled(job, pairs):
        return False
    if order := nest.sorted:
        wanted = nest.points(order.rank.axes) if order.rank else math.inf
        if not order.descending or wanted > WARP or nest.points(nest.row) <= target.select_length:
            return False
        # A tile would sweep the short rows of all its neighbours too.
        span = span_of_order(nest, job.ranges, target.select_length)
        if span and span.is_sparse and span.usual <= target.ragged_product_depth:
            return False
    return not _suits_tensor_cores(job, pairs)


def _is_better_unrolled(job: Job, pairs: Pairs) -> bool:
    """A short depth is: in a sweep, or else in a map that loads so little that its stores set its speed."""
    target, depth = job.target, job.nest.points(pairs.depth)
    reads = sum(isinstance(n, Read) and not n.axes.isdisjoint(pairs.depth) for n in walk(pairs.term_work))
    return depth <= target.short_loop and (pairs.sweeps or depth * reads <= target.mapped_operands)


def _suits_tensor_cores(job: Job, pairs: Pairs) -> bool:
    """They take any product that they can, but for a shallow or a narrow one in a sweep."""
    product = tileable_product(job)
    if not (product or split_unfused_product(job, "")):
        return False
    folds = (node for node in pairs.paired(pairs.pair_work) if isinstance(node, Fold) and factors_of(node))
    depths = [fold.loops for fold in folds if not any(map(pairs.is_paired, factors_of(fold)))]
    is_large = (
        max(estimate(job.nest.points(own)) for own in (*depths, pairs.sharing)) >= job.target.product_side
    )
    return is_large or not pairs.sweeps or bool(product and product.reduced)


def split_unfused_pairs(job: Job, tag: str) -> tuple[Nest, Nest] | None:
    """Stores some folds first if they gain from tiles, and the rest of their nest keeps them from those."""
    nest, target = job.nest, job.target
    if not _reuses_loads(job) or tileable_product(job):
        return None
    repeating = None
    for first, rest in _splits(nest, tag):
        size = sum(first.points(store.axes) * store.dtype.size for store in first.stores)
        tile = best_register_tile(job.with_nest(first)) if size <= target.stored_product_bytes else None
        if not tile:
            continue
        work = tile.work
        if tile.cycles + work.handing_over(size) > target.pair_loss * work.untiled_cycles:
            continue
        if _read_buffers(work.pairs.term_work or work.pairs.pair_work) - _read_buffers(rest.stores):
            return first, rest
        # The rest needs the same pairs again. Deep ones are stored if they can be, so that they round one
        # way, and shallow ones are better held if their row is stored anyway.
        if work.stored_cycles == math.inf and (work.pairs.depth or not any(map(nest.along_row, nest.stores))):
            repeating = repeating or (first, rest)
    return repeating


def _read_buffers(roots: Iterable[Node]) -> set[Buffer]:
    return {node.buffer for node in walk(roots) if isinstance(node, Read)}


def _splits(nest: Nest, tag: str) -> Iterator[tuple[Nest, Nest]]:
    """Those that store less come first."""
    if len(nest.stages) == 1 and len(nest.row) > 1 and not any(map(nest.along_row, nest.stores)):
        # A reduction over both sides sweeps one, and then combines the states along the other.
        for loop in sorted(nest.row, key=nest.extents.__getitem__, reverse=True):
            yield split_row(nest, (loop,), 1, tag)
    folds = (node for node in reversed(nest.nodes) if isinstance(node, Fold) and not node.running)
    yield from (split_fold(nest, fold, tag) for fold in folds)


def plan_pairs(job: Job, tile: RegisterTile, tag: str) -> tuple[list[Launch], Nest, Nest | None]:
    """The launches, the nest that they run, and the nest that is left if blocks share the row."""
    work, pairs = tile.work, tile.work.pairs
    whole = pairs.nest
    nest, rest = split_row(whole, whole.row, tile.parts, tag) if tile.parts > 1 else (whole, None)
    job = replace(job.with_nest(nest), counts=(tile.blocks, *work.lengths, tile.parts * tile.share))
    if rest:
        # What follows the folds has gone to the second nest, and its values with it.
        pairs = replace(pairs, nest=nest)
        work = Work(job, pairs)
    span = _swept_span(job, pairs)
    hop = ANY_HOP if span else nest.sorted and golden_hop(ceil_div(work.lengths[2], tile.shape[1]))
    tiling = PairTiles(
        sides=(_side(job, tile, work, 0), _side(job, tile, work, 1)),
        batch=job.walk(pairs.batch, "batches"),
        depth=job.walk(pairs.depth, "terms") if pairs.depth else None,
        carried=pairs.carried,
        deep=tuple(pairs.deep),
        pair_work=tuple(pairs.pair_work),
        shape=tile.shape,
        unroll=tile.unroll,
        passes=work.passes,
        tiles=(
            job.arg("row_tiles", tile.tiles[0]),
            None if pairs.sweeps else job.arg("column_tiles", tile.tiles[1]),
        ),
        share=job.arg("share", tile.share) if rest else None,
        record=None if pairs.depth else work.record,
        order=replace(Ordering(job).order, indexed=True, narrow=False) if nest.sorted else None,
        hop=job.arg("hop", hop) if nest.sorted and hop else None,
        bounds=(span.start, span.stop) if span else (),
    )
    rows, columns = (", ".join(map(label_of, side)) for side in pairs.sides)
    reason = (
        f"Some operands vary along `{rows}` and others along `{columns}`, so each thread takes "
        f"{tile.each[0]} x {tile.each[1]} pairs at a time, and the block shares its loads."
        + f" It reduces along `{columns}` as it goes, so no pair is stored." * pairs.sweeps
        + " It sweeps only the columns that its rows' masks leave." * bool(span)
        + f" Tiles are too few to fill the GPU, so {tile.parts} blocks share each." * (tile.parts > 1)
    )
    launches = job.launches(
        tiling,
        blocks=tile.blocks,
        threads=tile.block_threads,
        reason=reason,
        unrolled=pairs.unrolled,
        resident=tile.resident,
    )
    return launches, nest, rest


def _swept_span(job: Job, pairs: Pairs) -> Span | None:
    nest, shortest = job.nest, job.target.skipping_points
    if not pairs.sweeps or len(pairs.columns) > 1:
        return None
    span = (
        span_of_order(nest, job.ranges, shortest)
        if nest.sorted
        else span_of(nest.stages[0], job.ranges, shortest)
    )
    return span if span and span.is_worth_testing and span.axes.isdisjoint(pairs.carried) else None


def _side(job: Job, tile: RegisterTile, work: Work, number: int) -> Side:
    length, terms, threads = tile.shape[number], tile.shape[2], tile.block_threads
    packing = work.packings[number]
    if terms < packing.vector or length * terms < threads * packing.vector:
        packing = packing.scalar
    abreast = max(min(_TERMS_ABREAST, terms) // packing.vector if packing.lane else 1, threads // length)
    return Side(
        free=job.walk(work.pairs.sides[number], ("rows", "columns")[number]),
        threads=tile.threads[number],
        each=tile.each[number],
        values=work.sides[number],
        stagers=(threads // abreast, abreast),
        packs=packing.lane_walk(1) if packing.lane else replace(ONE_POINT, patches=packing.patches),
    )
