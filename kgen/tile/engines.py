"""The ways to multiply a product's tiles, and the tilings that each allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType
from kgen.ir.ranges import within
from kgen.lower.loops import axes_of
from kgen.lower.nest import Store
from kgen.lower.products import Product, exact_halves
from kgen.lower.ranges import Ranges
from kgen.target import Engine
from kgen.tile.factors import Source
from kgen.tile.job import Job, ceil_div, power_above, power_below
from kgen.tile.operands import PIECE
from kgen.tile.packing import LINE_BYTES, SECTOR_BYTES, WORD, fastest
from kgen.tile.walks import WARP, WARPGROUP

_WARPGROUP_ROWS = 64
_WARPGROUP_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64))
# Splitting floats makes a tile take long, so one more size is worth having, to fill the last wave.
_PART_TILES = (*_WARPGROUP_TILES, (128, 96), (64, 96))
_WARP_TILES = ((128, 128), (128, 64), (64, 64), (32, 128), (64, 32), (32, 32), (16, 128), (16, 64), (16, 32))
# A float32 is three bfloat16 parts. Six of their nine products reach into its precision.
PARTS, PART_PRODUCTS = 3, 6
_MOST_SUM_REGISTERS = 128
_MOST_LOAD_REGISTERS = 40
_BAND = 8
_LEAST_BUSY = 0.95
_SWIZZLE_ALIGNMENT = 1024
_REGISTERS = 65536


@dataclass(frozen=True)
class Method:
    engine: Engine
    stored: tuple[DType, DType]
    sums: DType
    parts: int = 1
    # The most terms that one sum can take.
    deepest: float = math.inf

    @property
    def swizzled(self) -> bool:
        return self.engine != "lanes" and self.sums is not FLOAT64


def methods(job: Job, product: Product) -> Iterator[Method]:
    target, dtype = job.target, product.total.dtype
    ranges, values = Ranges(job.nest.extents, job.scalars), [factor.value for factor in product.factors]
    engines: list[Engine] = [engine for engine in ("warps", "warpgroups") if engine in target.engines]
    own = dtype
    if dtype is FLOAT64:
        yield from (
            Method(e, (dtype, dtype), dtype) for e in engines if e == "warps" and target.fast_tensor_cores
        )
    elif dtype is FLOAT32:
        if halves := exact_halves(values[0], ranges) & exact_halves(values[1], ranges):
            half = min(halves, key=str)
            yield from (Method(engine, (half, half), dtype) for engine in engines)
        elif target.fast_tensor_cores:
            yield from (Method(engine, (BFLOAT16, BFLOAT16), dtype, PARTS) for engine in engines)
    elif dtype is INT64:
        a, b = (next((t for t in (INT8, UINT8) if within(ranges(v), t.limits)), None) for v in values)
        if a and b:
            deepest = INT32.limits[1] // math.prod(max(-t.limits[0], t.limits[1]) for t in (a, b))
            yield from (Method(engine, (a, b), INT32, deepest=deepest) for engine in engines)
        own = INT32 if all(within(ranges(value), INT32.limits) for value in values) else dtype
        dtype = INT32 if own is INT32 and within(ranges(product.total), INT32.limits) else dtype
    yield Method("lanes", (own, own), dtype)


@dataclass(frozen=True)
class Option:
    """One way to tile a product."""

    job: Job
    product: Product
    method: Method
    sources: tuple[Source, ...]
    tile: tuple[int, int]
    # Blocks that share the depth of one tile.
    splits: int = 1

    @property
    def by_warpgroups(self) -> bool:
        return self.method.engine == "warpgroups"

    @property
    def turned(self) -> bool:
        """Whether results are stored along the rows."""
        return (
            fastest(self.job, largest_store(self.job), self.job.nest.parallel) in self.product.factors[0].free
        )

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The batch, the rows, the columns and the depth."""
        product = self.product
        groups = (product.batch, *(factor.free for factor in product.factors), product.depth)
        return tuple(map(self.job.nest.points, groups))

    @cached_property
    def warps(self) -> tuple[int, int]:
        """Those that multiply, down and across the tile."""
        down, across = self.tile[0] // PIECE[0], self.tile[1] // PIECE[1]
        if self.by_warpgroups:
            return min(down, 2 * WARPGROUP // WARP), 1
        wanted = (self.job.schedule.threads or 0) // WARP or min(max(down * across // 2, 1), 8)
        count = min(max(power_below(wanted), down * across // 4), down * across, 8)
        rows = min(down, max(power_below(math.isqrt(2 * count)), count // across), count)
        return rows, count // rows

    @property
    def multipliers(self) -> int:
        return math.prod(self.warps) * WARP

    @cached_property
    def loaders(self) -> int:
        if not self.by_warpgroups:
            return self.multipliers
        # The widest wgmma needs more registers than a block of four warpgroups starts with.
        return WARPGROUP * (1 if self.is_mapped or self.tile[1] > 2 * _WARPGROUP_ROWS else 2)

    @property
    def is_mapped(self) -> bool:
        return all(source.loading == "tensor_map" for source in self.sources)

    @property
    def threads(self) -> int:
        return self.multipliers + self.loaders * self.by_warpgroups

    @property
    def register_shares(self) -> tuple[int, int] | None:
        """What a thread that multiplies keeps, and one that loads, where equal shares would not do."""
        if self.multipliers < 2 * WARPGROUP or not self.by_warpgroups:
            return None
        if self.loaders == WARPGROUP:
            return (232, 40) if self.is_mapped else None
        # Parts leave half of their sums' registers free for the epilogue.
        return (168, 88) if self.sum_registers > 64 * self.method.parts else (152, 104)

    @property
    def sum_registers(self) -> int:
        copies = 2 if self.method.parts > 1 else 1
        return math.prod(self.tile) * self.method.sums.size // WORD * copies // self.multipliers

    @cached_property
    def depth(self) -> int:
        """As deep as a line of the cache, if the loads fit in registers and two stages in shared memory."""
        size = self.method.stored[0].size
        least = SECTOR_BYTES // size if self.method.swizzled else 8
        asked = asked_side(self.job, self.product.depth) or power_above(self.lengths[3])
        depth = max(min(LINE_BYTES // size, power_below(asked)), least)
        if any(source.windows for source in self.sources):
            # A step stays within one tap.
            depth = math.gcd(depth, self.job.nest.extents[self.product.depth[-1]])
        registers = sum(s.registers_each * side for s, side in zip(self.sources, self.tile, strict=True))
        room = _MOST_LOAD_REGISTERS * self.loaders // (2 if self.register_shares == (168, 88) else 1)
        while depth > least and (registers * depth > room or self._stages_that_fit(depth) < 2):
            depth //= 2
        return depth

    def _stage_bytes(self, depth: int) -> int:
        method = self.method
        sizes = (side * depth * stored.size for side, stored in zip(self.tile, method.stored, strict=True))
        if method.swizzled:
            return sum(max(size, _SWIZZLE_ALIGNMENT) for size in sizes) * method.parts
        return sum(sizes) + sum(4 * depth * stored.size for stored in method.stored)

    @property
    def _other_bytes(self) -> int:
        """A piece for each warp, and room for the barriers."""
        return math.prod(self.warps) * math.prod(PIECE) * self.method.sums.size + _SWIZZLE_ALIGNMENT

    def _stages_that_fit(self, depth: int) -> int:
        return (self.job.target.block_shared_bytes - self._other_bytes) // self._stage_bytes(depth)

    @cached_property
    def stages(self) -> int:
        most = self._stages_that_fit(self.depth)
        if self.by_warpgroups:
            return min(most, self.job.target.ring_stages)
        copies = all(source.loading == "async" for source in self.sources)
        return 1 if self.lengths[3] <= self.depth else min(most, 3 if copies else 2)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes(self.depth) + self._other_bytes

    @property
    def steps(self) -> int:
        return ceil_div(self.lengths[3], self.depth * self.splits)

    @cached_property
    def cluster(self) -> int:
        """Two blocks on neighbouring rows can share each copy of the columns' tile.

        That pays for their waiting only if copies straddle cache lines, and so load the cache twice over.
        """
        rows, target = ceil_div(self.lengths[1], self.tile[0]), self.job.target
        straddles = any(source.straddles(self.depth) for source in self.sources)
        shares = self.is_mapped and self.tile[1] > _WARPGROUP_ROWS and straddles
        worth = self.steps >= target.clustered_steps and (rows % 2 == 0 or rows >= target.clustered_rows)
        return 2 if shares and worth and min(target.max_cluster, target.multiprocessors) > 1 else 1

    @property
    def band(self) -> int:
        """The rows of clusters in a band, so that the tiles that run together make about a square."""
        return _BAND * (2 if self.tile[1] > self.tile[0] * self.cluster else 1)

    @property
    def blocks(self) -> int:
        """Warpgroups stay resident. A few fewer blocks that all take as many tiles keep in step."""
        if not self.by_warpgroups:
            return self.tiles
        target, work = self.job.target, self.tiles // self.cluster
        most = min(work, min(target.multiprocessors, target.max_blocks) // self.cluster)
        even = ceil_div(work, ceil_div(work, most))
        return (even if even >= _LEAST_BUSY * most else most) * self.cluster

    @property
    def tiles(self) -> int:
        batch, rows, columns, _ = self.lengths
        down = ceil_div(rows, self.tile[0] * self.cluster) * self.cluster
        return batch * down * ceil_div(columns, self.tile[1]) * self.splits

    @property
    def resident(self) -> int:
        """The blocks that one multiprocessor runs at once."""
        if self.by_warpgroups:
            return 1
        by_registers = _REGISTERS // (self.threads * min(self.sum_registers + 64, 255))
        return max(min(self.job.target.block_shared_bytes // self.shared_bytes, by_registers), 1)

    @property
    def is_legal(self) -> bool:
        return (
            self.sum_registers <= _MOST_SUM_REGISTERS
            and self._stages_that_fit(self.depth) >= 2
            and self.steps * self.depth <= self.method.deepest
            and self.steps * self.depth * (self.splits - 1) < self.lengths[3]
        )


def largest_store(job: Job) -> Store:
    return max((a for a in job.nest.accesses if isinstance(a, Store)), key=job.nest.footprint)


def asked_side(job: Job, loops: tuple[str, ...]) -> int | None:
    """What the schedule's `tile` gives for these loops together."""
    sides = [side for axis, side in job.schedule.tile if any(axis in axes_of(loop) for loop in loops)]
    return math.prod(sides) if sides else None


def options(job: Job, product: Product) -> Iterator[Option]:
    """Every legal tiling, with the columns along either factor."""
    for turned in (product, product.transposed()):
        for method in methods(job, turned):
            # Tensor cores can turn 16-bit elements as they read them, but not bytes.
            only = None if method.stored[0].size == 2 else method.swizzled
            maps = method.engine == "warpgroups"
            sources = tuple(
                Source(job, turned, factor, stored, method.parts > 1, only, maps)
                for factor, stored in zip(turned.factors, method.stored, strict=True)
            )
            warpgroup_tiles = _PART_TILES if method.parts > 1 else _WARPGROUP_TILES
            for tile in warpgroup_tiles if maps else _WARP_TILES:
                whole = Option(job, turned, method, sources, tile)
                split = (replace(whole, splits=splits) for splits in _splits(whole))
                yield from (option for option in split if option.is_legal)


def _splits(whole: Option) -> set[int]:
    """As few as the sums' range allows, and enough to fill the GPU."""
    steps, room = whole.steps, whole.job.target.multiprocessors
    fewest = math.ceil(steps / max(min(whole.method.deepest / whole.depth, steps) // 1, 1))
    filling = (min(blocks // whole.tiles, steps) for blocks in (room, room * whole.resident))
    return {ceil_div(steps, ceil_div(steps, max(count, fewest))) for count in (1, *filling)}
