"""The tilings of a sweep, with their threads, registers and shared memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.dtypes import FLOAT32, DType
from kgen.formulas import estimate
from kgen.ir.nodes import Node, is_call, walk
from kgen.lower.nest import Field, Read
from kgen.lower.products import Factor, Product, factor_of
from kgen.lower.sweeps import Chained
from kgen.lower.weighing import lines_in, matrices_in, weighing_of
from kgen.target import REGISTERS, RESERVED_BYTES, SECTOR_BYTES, Engine
from kgen.tile.draws import drawn_tests
from kgen.tile.engines import WARPGROUP_ROWS
from kgen.tile.factors import Source, work_of
from kgen.tile.job import Job, ceil_div
from kgen.tile.methods import Method, methods
from kgen.tile.operands import PIECE
from kgen.tile.shared import Member, Named, barriers, numbered, swizzled_tiles, total_bytes
from kgen.tile.walks import WARP, WARPGROUP

# The factors that a tile holds throughout, and what passes through it: for the first products, for the maths
# between, and for the second products.
HELD, FIRST, BETWEEN, SECOND = "lhs", "rhs", "between", "next_rhs"
LINES = "lines"
# The terms of one matrix instruction, and the most outputs that a lane has registers for.
_INSTRUCTION_DEPTH, _WIDEST = 16, 256
_MOST_BOX_LINES = 256
# The registers that sums and weights may take, of about 240, and how many more what is simpler to keep may.
_MOST_SUM_REGISTERS, _SPARE_REGISTERS = 176, 16
# The rows of a tile and the warps that share them.
_WARPGROUP_ROWS = (128, 8), (64, 4)
_WARP_ROWS = (128, 4), (128, 8), (64, 4), (32, 2), (16, 1)
_LANE_ROWS = 64, 4
# The fixed work of a step, and of a tile, as so many more columns. Loading a column costs so many more rows.
_STEP_COLUMNS, _TILE_COLUMNS, _LOADING_ROWS = 24, 128, 16
# The usual columns of a step. One is fitted to a row of up to so many, if that gains enough for a new kernel.
_STEPS, _FITTED_COLUMNS, _FITTING = (128, 64, 32), 256, 1.05
# With one stage nothing is loaded ahead. With too few warps, time grows as this power of the shortfall.
_UNBUFFERED, _THIN = 1.3, 0.6
# Warpgroups whose steps do not overlap are slower, and tiles that serve both products are quicker.
_IN_ORDER, _REUSING = 1.2, 0.95
# A long function is slower in steps of more than so many columns.
_CROWDED, _ROOMY_COLUMNS = 1.25, 64


@dataclass(frozen=True)
class Feed:
    """One factor, and its tile in shared memory."""

    source: Source
    # Which of those four it is, and then a name of its own.
    group: str
    name: str


@dataclass(frozen=True)
class Multiplying:
    """How one engine takes all of a sweep's products."""

    job: Job
    chained: Chained
    engine: Engine
    # For the first products, and then the second. Lanes have none.
    methods: tuple[Method, ...]
    # The arrays with an element for each row and column that are staged too.
    matrices: tuple[Read, ...] = ()
    # The values with one for each column, which the warps that load work out.
    lines: tuple[Node, ...] = ()
    # The second products take their factors from the first ones' tiles.
    reuses: bool = False
    # Its scores are its first products and take no tests, so weighing them needs few registers.
    is_light: bool = False
    # They go through a long function, whose chains overlap only in spare registers.
    is_heavy: bool = False
    # Its lanes draw random numbers for each other, many blocks at a time.
    draws: bool = False

    @property
    def products(self) -> list[tuple[Product, Method]]:
        return [*zip((*self.chained.firsts, *self.chained.seconds), self.methods, strict=False)]

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The batch, the rows, the columns and the outputs."""
        chained = self.chained
        return tuple(
            map(self.job.nest.points, (chained.batch, chained.rows, chained.columns, chained.outputs))
        )

    @cached_property
    def feeds(self) -> dict[tuple[Product, int], Feed]:
        """For each side of each product that is staged. Products with a common factor share its tile."""
        found: dict[object, Feed] = {}
        feeds = {}
        for product, method in self.products:
            groups = {0: HELD, 1: FIRST} if product in self.chained.firsts else {1: SECOND}
            for side, group in groups.items():
                source = self._source(
                    product, product.pairs[0][side], method.stored[side], method.parts[side]
                )
                source = source if group == HELD else self._left_narrow(source)
                name = numbered(group, sum(feed.group == group for feed in found.values()))
                key = group, source.factor, source.stored, source.parts
                twin = self.reuses and group == SECOND and _twin(source, found.values())
                feeds[product, side] = twin or found.setdefault(key, Feed(source, group, name))
        return feeds

    @property
    def can_reuse(self) -> bool:
        feeds = [feed for feed in self.feeds.values() if feed.group != HELD]
        is_mapped = all(feed.source.loading == "tensor_map" for feed in feeds) and not self.chained.rounds[1:]
        return is_mapped and all(_twin(feed.source, feeds) for feed in feeds if feed.group == SECOND)

    @cached_property
    def between(self) -> list[Feed]:
        chained, feeds = self.chained, list[Feed]()
        for read in self.matrices:
            factor = factor_of(self.job.nest, read, chained.rows, chained.columns)
            source = self._source(chained.seconds[0], factor, read.buffer.dtype, 1)
            feeds.append(Feed(source, BETWEEN, numbered(BETWEEN, len(feeds))))
        return feeds

    def _source(self, product: Product, factor: Factor, stored: DType, parts: int) -> Source:
        is_gathered = factor.lead and factor.lead.gather and not factor.is_picked
        lines = self.job.nest.points(product.depth) if product in self.chained.firsts else 0
        is_too_deep = factor.contiguous in factor.free and lines > _MOST_BOX_LINES
        maps = self.engine == "warpgroups" and bool(factor.free) and not (is_gathered or is_too_deep)
        source = Source(
            self.job, product, factor, int(factor.free != self.chained.rows), stored, parts, None, maps
        )
        return replace(source, maps=False) if source.windows else source

    def _left_narrow(self, source: Source) -> Source:
        """Float8 is copied as it is, if a warp can widen it on its way from the tile."""
        lead = source.factor.lead
        if self.engine != "warps" or source.parts > 1 or not (lead and lead.buffer.dtype.is_float8):
            return source
        narrow, is_first = replace(source, stored=lead.buffer.dtype), source.product in self.chained.firsts
        # A tile's lines are whole sectors.
        is_ragged = is_first and source.depth_major and self.depth_of(source.product) % SECTOR_BYTES
        return narrow if narrow.loading == "async" and not is_ragged else source

    @property
    def widens(self) -> bool:
        return any(feed.source.stored.is_float8 for feed in self.feeds.values())

    def depth_of(self, product: Product) -> int:
        """A first product's, which a tile holds whole."""
        return int(ceil_div(self.job.nest.points(product.depth), _INSTRUCTION_DEPTH)) * _INSTRUCTION_DEPTH


def _twin(second: Source, feeds: Iterable[Feed]) -> Feed | None:
    """A first product's factor that the copy engine brings from the same place."""

    def place(own: Source) -> object:
        return own.tensor_map, own.mapped_batch, own.picks

    firsts = (feed for feed in feeds if feed.group == FIRST and feed.source.depth_major != second.depth_major)
    return next((feed for feed in firsts if place(feed.source) == place(second)), None)


@dataclass(frozen=True)
class SweepOption:
    multiplying: Multiplying
    rows: int
    columns: int
    # The outputs of a tile.
    width: int
    warps: int
    # One step's weights are multiplied while the next one's scores are, which takes registers for both.
    overlaps: bool = False

    @property
    def by_warpgroups(self) -> bool:
        return self.multiplying.engine == "warpgroups"

    @property
    def feeds(self) -> list[Feed]:
        return (
            list({feed.name: feed for feed in self.multiplying.feeds.values()}.values())
            + self.multiplying.between
        )

    def shape_of(self, feed: Feed) -> tuple[Named, Named | int]:
        """The side of its tile, and the depth."""
        columns = Named("COLUMNS", self.columns)
        if feed.group in (BETWEEN, SECOND):
            return Named("OUTPUTS", self.width) if feed.group == SECOND else Named("ROWS", self.rows), columns
        return Named("ROWS", self.rows) if feed.group == HELD else columns, self.multiplying.depth_of(
            feed.source.product
        )

    def members(self, stages: int) -> list[Member]:
        count, members = Named("STAGES", stages), []
        for feed in self.feeds:
            source = feed.source
            counts = (1 if feed.group == HELD else count, *[source.parts] * (source.parts > 1))
            members.append(
                swizzled_tiles(feed.name, source.stored, *self.shape_of(feed), source.depth_major, *counts)
            )
        lines, columns = len(self.multiplying.lines), Named("COLUMNS", self.columns)
        members += [Member(LINES, "ColumnLine", (columns,), (count, lines), 4 * self.columns)] * bool(lines)
        groups = [feed.group for feed in self.feeds] + [BETWEEN] * bool(lines)
        for group in dict.fromkeys(groups) if self.by_warpgroups else ():
            members += [
                barriers(f"{group}_{word}", 1 if group == HELD else count) for word in ("filled", "emptied")
            ]
        if self.by_warpgroups:
            members += [
                barriers("tail"),
                Member("tickets", "Tickets", (), (), 24),
            ]
        return members

    @cached_property
    def stages(self) -> int:
        """As many as fit. Without wgmma, they leave room for other blocks if they can."""
        target = self.multiplying.job.target
        if not self.feeds:
            return 1
        most = min(target.ring_stages, 4 if self.by_warpgroups else 3)
        room = target.block_shared_bytes // (1 if self.by_warpgroups else max(4 // self.warps, 2))
        fitting = [n for n in range(1, most + 1) if total_bytes(self.members(n)) <= target.block_shared_bytes]
        roomy = [n for n in fitting if total_bytes(self.members(n)) + RESERVED_BYTES <= room or n <= 2]
        return max(roomy, default=0)

    @property
    def loaders(self) -> int:
        return WARPGROUP if self.by_warpgroups else self.warps * WARP

    @property
    def threads(self) -> int:
        return self.warps * WARP + self.loaders * self.by_warpgroups

    @property
    def resident(self) -> int:
        """The blocks that one multiprocessor runs at once."""
        room = self.multiplying.job.target.block_shared_bytes + RESERVED_BYTES
        by_memory = room // (total_bytes(self.members(self.stages)) + RESERVED_BYTES)
        return 1 if self.by_warpgroups else max(min(by_memory, REGISTERS // (256 * self.threads)), 1)

    @property
    def register_shares(self) -> tuple[int, int] | None:
        """What a thread that multiplies keeps, and one that loads, where equal shares would not do."""
        if not self.by_warpgroups or self.warps * WARP == WARPGROUP:
            return None
        if any(feed.source.loading != "tensor_map" for feed in self.feeds):
            return 216, 72
        return (240, 24) if self.multiplying.is_heavy or self.multiplying.draws else (232, 40)

    @property
    def sum_registers(self) -> int:
        chained, count = self.multiplying.chained, 0
        for product, method in self.multiplying.products:
            if product in chained.firsts:
                count += self.columns // 2
            else:
                count += self.width // 2 * (1 + method.adds_outside)
                count += self.columns // 4 * (method.parts[0] - (not self.overlaps))
        return count * self.rows // (self.warps * PIECE[0])

    @property
    def holds_rows(self) -> bool:
        """Whether registers have room for the rows' own factors too."""
        multiplying, firsts = self.multiplying, len(self.multiplying.chained.firsts)
        # Where steps do not overlap, CUDA 13.0's ptxas can put the weights in those same registers.
        if not self.overlaps or any(method.products > 1 for method in multiplying.methods[:firsts]):
            return False
        words = sum(multiplying.depth_of(own.source.product) // 4 for own in self.feeds if own.group == HELD)
        return self.sum_registers + words <= self._most_registers(_SPARE_REGISTERS * multiplying.is_light)

    def _most_registers(self, more: int) -> int:
        return _MOST_SUM_REGISTERS + more - 8 * (self.register_shares == (216, 72))

    @property
    def is_legal(self) -> bool:
        most = self._most_registers(_SPARE_REGISTERS * (self.by_warpgroups and not self.overlaps))
        multiplying = self.multiplying
        twins = (multiplying.feeds[own, 1] for own in multiplying.chained.seconds if multiplying.reuses)
        is_whole = all(multiplying.depth_of(feed.source.product) == self.width for feed in twins)
        # A tile that serves both products is needed in two steps if they overlap.
        least = 1 + ((self.overlaps and multiplying.reuses) or not self.by_warpgroups)
        return is_whole and self.sum_registers <= most and self.stages >= least

    @property
    def tile_counts(self) -> tuple[int, int]:
        """Along the rows, and along the outputs."""
        lengths = self.multiplying.lengths
        return ceil_div(lengths[1], self.rows), ceil_div(lengths[3], self.width)

    @property
    def cost(self) -> float:
        """In proportion to its time, for one matrix."""
        multiplying, (down, across) = self.multiplying, map(estimate, self.tile_counts)
        depth = sum(
            method.products
            * (multiplying.depth_of(product) if product in multiplying.chained.firsts else self.width)
            for product, method in multiplying.products
        )
        columns = (
            ceil_div(estimate(multiplying.lengths[2]), self.columns) * (self.columns + _STEP_COLUMNS)
            + _TILE_COLUMNS
        )
        # Without wgmma, each warp loads every column from shared memory for itself.
        rows = self.rows + _LOADING_ROWS + (0 if self.by_warpgroups else self.warps * PIECE[0] // 2)
        # A multiprocessor needs two warps for each tensor core, or one if they only wait for memory.
        is_streaming = estimate(multiplying.lengths[1]) <= PIECE[0]
        shortfall = max(
            (4 if is_streaming and not multiplying.widens else 8) / (self.warps * self.resident), 1
        )
        slower = (_UNBUFFERED if self.stages == 1 else 1) * shortfall ** (1 if is_streaming else _THIN)
        slower *= (_IN_ORDER if self.by_warpgroups and not self.overlaps else 1) * (
            _REUSING if multiplying.reuses else 1
        )
        slower *= (
            _CROWDED if self.by_warpgroups and multiplying.is_heavy and self.columns > _ROOMY_COLUMNS else 1
        )
        slower *= 1 if self.columns in _STEPS else _FITTING
        return down * across * rows * columns * depth * float(slower)

    @property
    def rank(self) -> tuple[float, float]:
        """The tiles that are nearest to the schedule's come first."""
        job, chained = self.multiplying.job, self.multiplying.chained
        sides = (chained.rows, self.rows), (chained.columns, self.columns), (chained.outputs, self.width)
        return job.misfit(sides), self.cost


def best_sweep(job: Job, chained: Chained, tested: Sequence[Node]) -> SweepOption:
    """Lanes take what tensor cores cannot, straight from memory. Every step makes the tests in `tested`."""
    quick = [weighing_of(own, (None,) * len(own.seconds)) for own in chained.rounds]
    weighed = [node for own in quick for node in own.nodes]
    matrices, lines = matrices_in(chained, [*weighed, *tested]), lines_in(chained, weighed)
    peaks = [peak for own in quick for peak in own.peaks]
    drawn = {own.test for own in drawn_tests(chained, [*weighed, *tested])}
    is_light = not (tested or matrices or drawn) and all(isinstance(peak.score, Field) for peak in peaks)
    plain = (node for own in chained.rounds for node in weighing_of(own).nodes)
    maths = walk(plain, lambda node: isinstance(node, Field) or node in drawn)
    is_heavy = work_of(n for n in maths if n.axes >= {*chained.columns} and not is_call(n, "exp", "exp2")) > 0
    target, rows = job.target, job.nest.points(chained.rows)
    engines: list[Engine] = ["warpgroups", "warps"]
    for engine in engines[:: 1 if rows > target.sweep_warp_rows else -1]:
        if not (bare := _multiplying(job, chained, engine)):
            continue
        bare = replace(
            bare,
            lines=lines * (engine == "warpgroups"),
            is_light=is_light,
            is_heavy=is_heavy,
            draws=bool(drawn),
        )
        for staged in dict.fromkeys([matrices, ()]):
            ways = [replace(bare, matrices=staged)]
            ways += [replace(own, reuses=True) for own in ways if own.can_reuse]
            if legal := [option for own in ways for option in _options(own) if option.is_legal]:
                return min(legal, key=lambda option: option.rank)
    lanes = Multiplying(job, chained, "lanes", ())
    size = sum(second.totals[0].dtype.size for second in chained.seconds)
    width = next(_widths(lanes.lengths[3], max(2 * _WIDEST // max(size, FLOAT32.size), PIECE[1])))
    tall, warps = _LANE_ROWS if rows > PIECE[0] else (PIECE[0], 1)
    return SweepOption(lanes, tall, 4, width, warps)


def _multiplying(job: Job, chained: Chained, engine: Engine) -> Multiplying | None:
    # Even slow tensor cores take a float32's parts sooner than lanes that stage nothing.
    eager = replace(job, target=replace(job.target, fast_tensor_cores=True))
    found = [
        next(
            (method for method in methods(eager, product) if method.engine == engine and method.swizzled),
            None,
        )
        for product in (*chained.firsts, *chained.seconds)
    ]
    is_single = all(own.weight.node.dtype is FLOAT32 for own in chained.rescaled)
    if not (all(found) and is_single and chained.firsts and chained.seconds):
        return None
    return Multiplying(job, chained, engine, tuple(filter(None, found)))


def _options(multiplying: Multiplying) -> Iterator[SweepOption]:
    target = multiplying.job.target
    for rows, warps in _WARPGROUP_ROWS if multiplying.engine == "warpgroups" else _WARP_ROWS:
        for columns in (*_STEPS, *_fitted_steps(multiplying)):
            if rows <= max(target.sweep_rows, WARPGROUP_ROWS) and columns <= target.sweep_columns:
                for width in _widths(multiplying.lengths[3], _WIDEST):
                    for overlaps in dict.fromkeys([multiplying.engine == "warpgroups", False]):
                        yield SweepOption(multiplying, rows, columns, width, warps, overlaps)


def _fitted_steps(multiplying: Multiplying) -> set[int]:
    """Even shares of a short row, where every tile takes all of it."""
    columns, feeds = estimate(multiplying.lengths[2]), multiplying.feeds.values()
    is_plain = not (multiplying.chained.tests or multiplying.matrices or multiplying.draws)
    if not (is_plain and columns <= _FITTED_COLUMNS and all(f.source.loading == "tensor_map" for f in feeds)):
        return set()
    shares = (ceil_div(columns, ceil_div(columns, most) * _INSTRUCTION_DEPTH) for most in _STEPS[:2])
    return {int(share) * _INSTRUCTION_DEPTH for share in shares} - {*_STEPS, _INSTRUCTION_DEPTH}


def _widths(outputs: int, widest: int) -> Iterator[int]:
    """Even shares of the outputs, in whole pieces, the widest first."""
    pieces, most = int(ceil_div(outputs, PIECE[1])), widest // PIECE[1]
    limits = (limit for limit in (most, most // 2, most // 4, 1) if limit)
    return iter(dict.fromkeys(ceil_div(pieces, ceil_div(pieces, limit)) * PIECE[1] for limit in limits))
