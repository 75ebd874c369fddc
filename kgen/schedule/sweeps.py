"""Composes a sweep's kernel: staging, the first products, weighing, the second products, and the stores."""

import math
from dataclasses import dataclass, replace

from kgen.dtypes import FLOAT32, UINT32, DType
from kgen.formulas import estimate, gcd
from kgen.ir.bounds import all_of
from kgen.ir.nodes import Node, walk
from kgen.lower.limits import Limits, flat_limits_of, limits_of
from kgen.lower.nest import Buffer, Field, Fold, Nest, Read, Store
from kgen.lower.products import Product
from kgen.lower.splits import PART
from kgen.lower.sweeps import (
    Chained,
    find_chained,
    split_columns,
    with_bare_quotients,
    with_copied_factors,
    with_nan_rows,
    with_single_stores,
)
from kgen.lower.weighing import IS_EXACT, Weighing, weighing_of
from kgen.schedule.contract import ENGINES, LOADINGS
from kgen.schedule.marks import ROW_TILE, is_worth_marking, plan_marks
from kgen.schedule.products import Work
from kgen.target import PACK_BYTES, Engine
from kgen.tile.draws import DrawnTest, drawn_tests
from kgen.tile.factors import operand_of
from kgen.tile.job import Job, Step, ceil_div, power_below
from kgen.tile.kernel import COUNTERS, Moves, Needs, Sides, Tiling
from kgen.tile.masks import growth
from kgen.tile.methods import Method, Total
from kgen.tile.operands import PIECE, Operand, TensorMap
from kgen.tile.packing import Packing
from kgen.tile.shared import Member, Named, total_bytes
from kgen.tile.sweeps import BETWEEN, FIRST, SECOND, Feed, Multiplying, SweepOption, best_sweep
from kgen.tile.walks import WARP, Int, Walk

# Blocks that share rows make this many waves, unless they nearly fill one.
_WAVES, _NEARLY_FULL = 4, 0.85
# So many tiles for each multiprocessor, with steps of so many bytes, keep memory busy as they are.
_STREAMS, _STREAM_BYTES = 1.9, 16 * 1024
# Enough matrices for their shallowest tiles to even out the blocks' times, and few enough for the cache.
_BAND = 8
# A factor is stored first if this many tiles would each work it out or realign it.
_COPIED_REUSE = 3
# A loading thread has this many packs in flight, in at most this many registers.
_MOST_PACKS, _LOAD_REGISTERS = 8, 40


@dataclass(frozen=True)
class StagedFactor:
    operand: Operand
    # HELD, FIRST, BETWEEN or SECOND.
    group: str
    # Its tile's rows, columns or outputs, and its depth with the walk that numbers that.
    side: int
    depth: int
    terms: Walk
    # The packs that a thread loads at once.
    together: int


@dataclass(frozen=True)
class Link:
    """One product of a sweep."""

    total: Total
    # With tensor cores: how they take it, and the tiles of its staged factors.
    method: Method | None
    tiles: tuple[str, ...]
    # The last of those holds float8, which is widened as it is read.
    widens: bool


@dataclass(frozen=True)
class Round:
    """One time through a tile's columns."""

    statistics: tuple[Fold, ...]
    seconds: tuple[Link, ...]
    # On tensor cores, and in each lane's own arithmetic. With both, the second is for sums in doubt.
    quick: Weighing | None
    plain: Weighing | None
    # The quick form's tests of random numbers.
    drawn: tuple[DrawnTest, ...]

    @property
    def weighings(self) -> list[Weighing]:
        return [own for own in (self.quick, self.plain) if own]


@dataclass(frozen=True)
class SweepTiles(Tiling):
    """A block holds some rows, and takes their columns a step at a time through both kinds of product."""

    engine: Engine
    # Rows, columns and outputs.
    tile: tuple[int, int, int]
    warps: int
    loaders: int
    # What a thread that multiplies keeps, and one that loads, if they differ.
    registers: tuple[int, int] | None
    stages: int
    shared: tuple[Member, ...]
    staged: tuple[StagedFactor, ...]
    # The values for each column that pass through with the tiles of BETWEEN.
    lines: tuple[Node, ...]
    firsts: tuple[Link, ...]
    rounds: tuple[Round, ...]
    # The columns that count for each row, and whether that differs from row to row.
    limits: Limits
    by_rows: bool
    # The first of a tile's marks, if an earlier kernel has marked each step as empty, partial or full.
    marks: Node | None
    batch: Walk
    rows: Walk
    columns: Walk
    outputs: Walk
    # A lane's neighbouring outputs, as they are stored.
    packs: Walk
    # Along the rows and along the outputs, and the blocks that share each tile's columns.
    tiles: tuple[Int, Int]
    parts: Int | None
    # The deepest tiles go first, in bands of this many matrices. They have the last rows, or the first.
    band: int | None
    is_deepening: bool
    # With warpgroups, this many blocks stay resident. They may draw their tiles from a counter.
    blocks: Int | None
    draws: bool
    takes_turns: bool
    # A step is weighed while the tensor cores take the weights of the step before.
    overlaps: bool
    # The second products take their factors from the first ones' tiles.
    reuses: bool
    # The rows' own factors go on from shared memory into registers.
    holds_rows: bool
    # The copy engine brings the second factors, and the loading warp erases what lies past the last column.
    clears_tail: bool

    @property
    def seconds(self) -> list[Link]:
        return [link for own in self.rounds for link in own.seconds]

    @property
    def weighings(self) -> list[Weighing]:
        return [weighing for own in self.rounds for weighing in own.weighings]

    @property
    def down(self) -> int:
        """A warp's pieces of 16 rows."""
        return self.tile[0] // self.warps // PIECE[0]

    def group(self, name: str) -> list[StagedFactor]:
        return [own for own in self.staged if own.group == name]

    def arrivals(self, name: str) -> int:
        """Each thread arrives for its own stores, or compute-sanitizer would not see their order."""
        loadings = {own.operand.loading for own in self.group(name)}
        loadings.update(["registers"] * bool(name == BETWEEN and self.lines))
        return sum(1 if loading == "tensor_map" else self.loaders for loading in loadings)

    def mapped_bytes(self, name: str) -> int:
        """What the copy engine puts in a stage."""
        return sum(
            own.side * own.depth * own.operand.stored.size for own in self.group(name) if own.operand.box
        )

    def scheduled_sides(self) -> Sides:
        walks = self.rows, self.columns, self.outputs
        return [(walk.loops, length) for walk, length in zip(walks, self.tile, strict=True)]

    def reloaded_sides(self) -> Sides:
        matrices = [((loop,), 1) for loop in self.batch.loops if loop != PART]
        return [(self.rows.loops, self.tile[0]), (self.outputs.loops, self.tile[2]), *matrices]

    def moves(self) -> Moves | None:
        workspace = {COUNTERS: (1.0, 1.0)} if self.draws else {}
        if isinstance(self.marks, Read):
            workspace[self.marks.buffer.name] = 1, 0
        return Moves(True, True, workspace, skips=True) if self.limits or self.marks else None

    def needs(self) -> Needs:
        operands = [own.operand for own in self.staged]
        return Needs(
            shared_bytes=total_bytes(self.shared),
            starts_early=self.engine == "warpgroups",
            is_brief=self.parts is not None or self.tile[0] <= PIECE[0],
            mapped=tuple(operand for operand in operands if operand.box),
            factors=(
                *(node for own in self.weighings for node in (*own.nodes, *own.constants)),
                *(operand.value for operand in operands),
                *(link.total.factors[1] for link in self.seconds),
                *self.limits.nodes,
                *self.limits.unsolved,
                *filter(None, [self.marks]),
            ),
        )


def plan_sweep(job: Job, tag: str) -> Work:
    nest = with_single_stores(job.nest, job.scalars)
    job = job.with_nest(with_bare_quotients(with_nan_rows(nest, job.scalars)))
    copies, (option, limits) = list[Nest](), _tiled(job)
    if slow := _slowly_loaded(option):
        *stored, reading = with_copied_factors(option.multiplying.chained, slow, tag)
        other = _tiled(job.with_nest(reading))
        if len(_slowly_loaded(other[0])) < len(slow):
            copies, (option, limits) = stored, other
    job, chained, parts = option.multiplying.job, option.multiplying.chained, _parts(option, limits)
    nest, *merging = split_columns(chained, parts, tag) if parts > 1 else [job.nest]
    if not (option.feeds and is_worth_marking(job, chained, limits)):
        return [*copies, _launch(job.with_nest(nest), option, limits, parts, None), *merging]
    marking, marks = plan_marks(job, chained, all_of(limits.unsolved), (option.rows, option.columns), tag)
    nest = replace(nest, extents={**marking[0][0].job.nest.extents, **nest.extents})
    return [*copies, marking, _launch(job.with_nest(nest), option, limits, parts, marks), *merging]


def _tiled(job: Job) -> tuple[SweepOption, Limits]:
    chained = find_chained(job.nest, job.scalars)
    limits = flat_limits_of(chained.tests, chained.columns, job.nest, job.ranges)
    tested = () if is_worth_marking(job, chained, limits) else limits.unsolved
    return best_sweep(job, chained, tested), limits


def _slowly_loaded(option: SweepOption) -> dict[Product, DType]:
    """The products whose 16-bit factor would pass through registers again for each of many tiles."""
    feeds = option.multiplying.feeds.items() if option.tile_counts[0] >= _COPIED_REUSE else ()
    return {
        product: feed.source.stored
        for (product, side), feed in feeds
        if side and feed.source.parts == 1 and feed.source.loading == "registers"
    }


def _parts(option: SweepOption, limits: Limits) -> int:
    """How many blocks share each row, so that few rows still fill the GPU."""
    multiplying, (down, across) = option.multiplying, option.tile_counts
    target, chained, (batch, rows, columns, outputs) = (
        multiplying.job.target,
        multiplying.chained,
        multiplying.lengths,
    )
    batch, rows, columns, down, across = map(estimate, (batch, rows, columns, down, across))
    tiles, slots = batch * down * across, target.multiprocessors * option.resident
    is_uneven = any(isinstance(node, Read) for node in walk(limits.nodes))
    if rows <= PIECE[0] and not is_uneven and tiles <= slots and _fills_memory(option, tiles):
        return 1
    wanted = slots // tiles
    if not option.by_warpgroups and (is_uneven or wanted * tiles < _NEARLY_FULL * slots):
        wanted = ceil_div(_WAVES * slots, tiles) if rows <= option.rows else wanted
    each = sum(second.totals[0].dtype.size for second in chained.seconds) * outputs
    each += sum(slot.dtype.size for fold in chained.statistics for slot in fold.reducer.fields)
    # In powers of two, so that a growing row has few kernels to merge its parts.
    steps = power_below(columns // max(option.columns, PIECE[1]))
    most = steps // target.sweep_steps
    if most > 1:  # The second kernel is paid for, so steps that would wait for each other fill idle slots.
        most = max(most, min(steps, slots // tiles))
    most = min(most, target.partial_state_bytes // (batch * rows * each))
    return max(min(wanted, most), 1) if len(chained.rounds) == 1 and chained.seconds else 1


def _fills_memory(option: SweepOption, tiles: int) -> bool:
    step_bytes = total_bytes(option.members(2)) - total_bytes(option.members(1))
    least = _STREAMS * option.multiplying.job.target.multiprocessors
    return tiles >= least and tiles * step_bytes >= least * _STREAM_BYTES and not option.multiplying.widens


def _launch(job: Job, option: SweepOption, limits: Limits, parts: int, marks: Read | None) -> Step:
    multiplying, (down, across) = option.multiplying, option.tile_counts
    chained, target = multiplying.chained, job.target
    batch, rows, columns, outputs = multiplying.lengths
    tiles = parts * batch * down * across
    job = replace(
        job, counts=(tiles, rows + option.rows, columns + 2 * WARP * option.columns, outputs + option.width)
    )
    walks = {
        loops: job.walk(loops, label)
        for loops, label in (
            (chained.rows, "rows"),
            (chained.columns, "columns"),
            (chained.outputs, "outputs"),
        )
    }
    staged = [_staged(job, option, feed, walks) for feed in option.feeds]
    by_rows = any(node.axes & {*chained.rows} for node in limits.nodes)
    deepening = _deepening(job, chained, limits, marks)
    late = [own.operand for own, _ in staged if own.group == (FIRST if multiplying.reuses else SECOND)]
    is_uneven = bool(marks) or any(node.axes for node in limits.nodes)
    draws = option.by_warpgroups and is_uneven and tiles > target.multiprocessors
    blocks = min(tiles, target.multiprocessors, target.max_blocks) if option.by_warpgroups else tiles
    tiling = SweepTiles(
        engine=multiplying.engine,
        tile=(option.rows, option.columns, option.width),
        warps=option.warps,
        loaders=option.loaders,
        registers=option.register_shares,
        stages=option.stages,
        shared=tuple(sorted(option.members(option.stages), key=lambda member: -gcd(member.bytes_each, 1024))),
        staged=tuple(own for own, _ in staged),
        lines=multiplying.lines,
        firsts=tuple(_link(option, own) for own in chained.firsts),
        rounds=_rounds(option, limits),
        limits=limits,
        by_rows=by_rows,
        marks=marks,
        batch=job.walk((PART,) * (parts > 1) + chained.batch, "batches"),
        rows=walks[chained.rows],
        columns=walks[chained.columns],
        outputs=walks[chained.outputs],
        packs=_packs(job, option),
        tiles=(job.arg("row_tiles", down), job.number("output_tiles", across)),
        parts=job.arg("parts", parts) if parts > 1 else None,
        band=_BAND if deepening else None,
        is_deepening=deepening > 0,
        blocks=job.arg("blocks", blocks) if option.by_warpgroups else None,
        draws=draws,
        takes_turns=bool(option.register_shares) and option.overlaps and not chained.firsts[1:],
        overlaps=option.overlaps,
        reuses=multiplying.reuses,
        holds_rows=option.holds_rows,
        clears_tail=bool(limits.stop and late) and all(operand.box for operand in late),
    )
    launches = job.launches(
        tiling,
        blocks=blocks,
        threads=option.threads,
        reason=_reason(tiling, parts),
        resident=int(option.by_warpgroups),
        workspace=(Buffer(COUNTERS, UINT32),) * draws,
    )
    maps = tuple(found for _, found in staged if found)
    return [replace(launch, maps=maps) for launch in launches], {COUNTERS: UINT32.size} if draws else {}


def _deepening(job: Job, chained: Chained, limits: Limits, marks: Read | None) -> int:
    """Above 0 if later rows have more columns, and below if they have fewer."""
    inner = limits_of(chained.tests, chained.columns[-1:], job.nest, job.ranges) if marks else limits
    for own in (limits, inner):
        if any(node.axes & {*chained.rows} for node in own.nodes):
            return growth(own.stop) - growth(own.start)
    # A mask that cannot be solved is more often like a lower triangle than like an upper one.
    return int(bool(marks and ROW_TILE in marks.axes))


def _rounds(option: SweepOption, limits: Limits) -> tuple[Round, ...]:
    rounds = option.multiplying.chained.rounds
    seconds = [tuple(_link(option, product) for product in own.seconds) for own in rounds]
    quick = [
        weighing_of(own, tuple(map(_packed_as, links))) if option.feeds else None
        for own, links in zip(rounds, seconds, strict=True)
    ]
    # Every round is taken again or none is, since each must see the very scores that the others did.
    has_plain = any(not own or _may_doubt(option.multiplying, own) for own in quick)

    def drawn(weighing: Weighing | None) -> tuple[DrawnTest, ...]:
        roots = [*weighing.nodes, *limits.unsolved] if weighing else []
        return drawn_tests(option.multiplying.chained, roots)

    return tuple(
        Round(own.statistics, links, weighing, weighing_of(own) if has_plain else None, drawn(weighing))
        for own, links, weighing in zip(rounds, seconds, quick, strict=True)
    )


def _may_doubt(multiplying: Multiplying, quick: Weighing) -> bool:
    """Whether a sum from tensor cores can be wrong, by an infinity beside a mask or by a shortcut's range."""
    is_masked = bool(multiplying.chained.tests) or any(own.where for own in quick.weights)
    has_parts = any(method.products > 1 for method in multiplying.methods)
    return is_masked or has_parts or bool(quick.peaks) or IS_EXACT in walk(quick.nodes)


def _packed_as(second: Link) -> DType | None:
    return second.method.stored[0] if second.method and second.method.parts[0] == 1 else None


def _link(option: SweepOption, product: Product) -> Link:
    multiplying, (a, b) = option.multiplying, product.pairs[0]
    feeds = [feed for side in range(2) if (feed := multiplying.feeds.get((product, side)))]
    total = Total(product.totals[0], (a.value, b.value), product.folds[0].where)
    widens = any(feed.source.stored.is_float8 for feed in feeds)
    return Link(total, dict(multiplying.products).get(product), tuple(feed.name for feed in feeds), widens)


def _staged(
    job: Job, option: SweepOption, feed: Feed, walks: dict[tuple[str, ...], Walk]
) -> tuple[StagedFactor, TensorMap | None]:
    source, (side, depth) = replace(feed.source, job=job), option.shape_of(feed)
    terms = depth.value if isinstance(depth, Named) else depth
    operand = operand_of(source, feed.name, (side.value, terms), option.loaders, walks[source.factor.free])
    loops = source.product.depth
    each = max(math.ceil(source.registers_each * operand.packs.vector), 1)
    together = min(power_below(_LOAD_REGISTERS // each), _MOST_PACKS)
    staged = StagedFactor(
        operand, feed.group, side.value, terms, walks.get(loops) or job.walk(loops, "terms"), together
    )
    return staged, replace(source.tensor_map, box=operand.box) if operand.box and source.tensor_map else None


def _packs(job: Job, option: SweepOption) -> Walk:
    """Tensor cores give a lane two neighbouring outputs. Where those fill no sector, it collects more."""
    chained = option.multiplying.chained
    if not chained.outputs:
        return job.walk((), "")
    stores = [s for s in job.nest.stores if isinstance(s, Store) and s.at.axes & {*chained.outputs}]
    below = walk(stores, lambda node: isinstance(node, Field))
    accesses = tuple(
        node for node in below if isinstance(node, Read | Store) and chained.outputs[-1] in node.axes
    )
    lane = chained.outputs[-1]

    def packing(most: int) -> Packing:
        return Packing(job, job.nest.parallel, lane, (), accesses, gcd(job.nest.extents[lane], most))

    is_narrow = all(store.buffer.dtype.size <= 2 for store in stores)
    if option.by_warpgroups and is_narrow and all(own.totals[0].dtype is FLOAT32 for own in chained.seconds):
        wide = packing(gcd(option.width // 4, job.target.sweep_run))
        if all(
            own.alignment >= min(wide.vector * own.access.buffer.dtype.size, PACK_BYTES)
            for own in wide.patches
        ):
            return wide.lane_walk(1)
    return packing(2).lane_walk(1)


def _reason(tiling: SweepTiles, parts: int) -> str:
    (rows, columns, outputs), count = tiling.tile, len(tiling.rounds)
    ways = " and ".join(dict.fromkeys(LOADINGS[own.operand.loading] for own in tiling.staged))
    is_split = any(link.method and link.method.products > 1 for link in (*tiling.firsts, *tiling.seconds))
    return (
        f"One product feeds the next, so its results stay in registers. {ENGINES[tiling.engine]} takes "
        f"{rows} rows through {columns} columns at a step, into {outputs} outputs"
        + (f", loaded through {ways}." if ways else ", straight from memory.")
        + " Wide factors are split into bfloat16 parts." * is_split
        + " The sums are rescaled as their row's maximum grows." * any(own.peaks for own in tiling.weighings)
        + f" It takes {count} rounds, since some terms wait for their whole row." * (count > 1)
        + " Steps that the mask leaves out are skipped." * bool(tiling.limits or tiling.marks)
        + " Part of the mask is tested in every step." * bool(tiling.limits.unsolved and not tiling.marks)
        + f" {parts} blocks share each row." * (parts > 1)
    )
