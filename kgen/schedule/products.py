"""Plans for nests that are a matrix product and an epilogue."""

import math
from dataclasses import dataclass, replace

from kgen.dtypes import DType
from kgen.ir.nodes import Node, walk
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Fold, Nest
from kgen.lower.products import PART, Product, factors_of, find_product, product_of, split_depth
from kgen.lower.splits import split_fold, storing_fold
from kgen.target import Engine
from kgen.tile.costs import cycles
from kgen.tile.engines import Option, asked_side, largest_store, options
from kgen.tile.factors import Source
from kgen.tile.job import Job, Launch, ceil_div, power_below
from kgen.tile.kernel import Needs, Tiling
from kgen.tile.operands import Operand, Sliding, TensorMap
from kgen.tile.packing import LINE_BYTES, SECTOR_BYTES, WORD
from kgen.tile.results import plan_results
from kgen.tile.walks import Int, Walk

# Results that are stored along the rows cross shared memory one by one, and cannot be held.
_TURNED_COST = 1.1
_ENGINES = {"lanes": "Each lane's own arithmetic", "warps": "mma.sync", "warpgroups": "wgmma"}
_LOADINGS = {"tensor_map": "the copy engine", "async": "asynchronous copies", "registers": "registers"}


@dataclass(frozen=True)
class Contract(Tiling):
    """A block multiplies tiles of two operands in shared memory, and runs the epilogue on its sums."""

    engine: Engine
    sums: DType
    # The bfloat16 parts that each float32 is split into, or 1.
    parts: int
    swizzled: bool
    total: Node
    operands: tuple[Operand, Operand]
    batch: Walk
    depth: Walk
    # If the depth is split, the terms of each part. The parts are the first loop of the batch.
    part_depth: Int | None
    # Rows, columns and depth.
    tile: tuple[int, int, int]
    # The warps that multiply, down and across, and the threads that load.
    warps: tuple[int, int]
    loaders: int
    # What each of those two kinds of thread keeps, if they differ.
    registers: tuple[int, int] | None
    stages: int
    shared_bytes: int
    cluster: int
    # Tiles are taken down bands of this many rows.
    band: int
    # Down and across one matrix, counting a cluster's tiles as one.
    tiles: tuple[Int, Int]
    # With warpgroups, this many clusters stay resident and take tile after tile.
    clusters: Int | None
    # Results are stored along the rows, and not along the columns.
    turned: bool
    results: Walk
    # If results wait in registers while the next tile is multiplied, the packs that they are stored in.
    held_stores: Walk | None
    # Those results are too many to stay in the cache, so they should not push the operands out of it.
    streams: bool

    def needs(self) -> Needs:
        mapped = tuple(operand for operand in self.operands if operand.box)
        return Needs(self.shared_bytes, self.cluster, self.engine == "warpgroups", mapped)


def tileable_product(job: Job) -> Product | None:
    """The nest's product, unless it is so small or so thin that tiles would be mostly empty."""
    product = find_product(job.nest)
    return product if product and _fills_tiles(job, product) else None


def _fills_tiles(job: Job, product: Product) -> bool:
    nest, target = job.nest, job.target
    results = math.prod(nest.points(factor.free) for factor in product.factors)
    return (
        not job.is_small
        and nest.points(product.depth) >= target.product_depth
        and results >= target.product_results
    )


def split_unfused_product(job: Job, tag: str) -> tuple[Nest, Nest] | None:
    """Stores a product first if it gains from tiles, and the rest of its nest keeps it from them."""
    nest, target = job.nest, job.target
    own = find_product(nest)
    for fold in job.folds:
        if not factors_of(fold) or (own and fold is own.total.fold):
            continue
        alone = job.with_nest(storing_fold(nest, fold, tag))
        # Folds that the nest shares among threads would be worked out again in a factor, so they go first.
        below = [node for node in walk(fold.args) if isinstance(node, Fold) and nest.is_outer(node)]
        product = product_of(alone.nest, fold)
        if not (product and _fills_tiles(alone, product)):
            continue
        depth, sides = nest.points(fold.loops), [nest.points(factor.free) for factor in product.factors]
        pays = min(depth, *sides) >= target.product_side or depth > target.unrolled_points
        if pays and nest.points(fold.axes) * product.total.dtype.size <= target.stored_product_bytes:
            return split_fold(nest, below[0] if below else fold, tag)
    return None


def best_option(job: Job, product: Product) -> Option:
    def rank(option: Option) -> tuple[bool, float, float]:
        asked = (asked_side(job, factor.free) for factor in option.product.factors)
        distance = sum(
            abs(math.log2(side / own)) for side, own in zip(asked, option.tile, strict=True) if side
        )
        return (
            option.method.engine not in job.target.engines,
            distance,
            cycles(option) * (_TURNED_COST if option.turned else 1),
        )

    return min(options(job, product), key=rank)


def plan_product(job: Job, product: Product, tag: str) -> tuple[list[Launch], Nest, Nest | None]:
    """The launches, the nest that they run, and the nest that is left if they split the depth."""
    option, rest = best_option(job, product), None
    nest = job.nest
    if option.splits > 1:
        nest, rest = split_depth(
            nest, option.product, option.splits, Buffer(f"partial sums {tag}", option.method.sums)
        )
    counts = (option.tiles, *option.lengths[1:], option.steps * option.depth * option.splits)
    return _launches(replace(job.with_nest(nest), counts=counts), option), nest, rest


def _launches(job: Job, option: Option) -> list[Launch]:
    product, method, target = option.product, option.method, job.target
    sources = [replace(source, job=job) for source in option.sources]
    operands = [_operand(job, option, source, side) for side, source in enumerate(sources)]
    turned = option.turned and option.splits == 1
    results, held_stores = plan_results(job, option, turned)
    row_tiles, column_tiles = map(ceil_div, option.lengths[1:3], option.tile)
    tiling = Contract(
        engine=method.engine,
        sums=method.sums,
        parts=method.parts,
        swizzled=method.swizzled,
        total=product.total,
        operands=(operands[0], operands[1]),
        batch=job.walk((PART,) * (option.splits > 1) + product.batch, "batches"),
        depth=job.walk(product.depth, "terms"),
        part_depth=job.arg("part_depth", option.steps * option.depth) if option.splits > 1 else None,
        tile=(*option.tile, option.depth),
        warps=option.warps,
        loaders=option.loaders,
        registers=option.register_shares,
        stages=option.stages,
        shared_bytes=option.shared_bytes,
        cluster=option.cluster,
        band=option.band,
        tiles=(
            job.arg("row_tiles", ceil_div(row_tiles, option.cluster)),
            job.arg("column_tiles", column_tiles),
        ),
        clusters=job.arg("clusters", option.blocks // option.cluster) if option.by_warpgroups else None,
        turned=turned,
        results=results,
        held_stores=held_stores,
        streams=bool(held_stores) and job.nest.footprint(largest_store(job)) > target.cached_bytes,
    )
    ways = " and ".join(dict.fromkeys(_LOADINGS[operand.loading] for operand in operands))
    sides = " x ".join(map(str, tiling.tile))
    reason = (
        f"{_ENGINES[method.engine]} multiplies {sides} tiles of {method.stored[0]}"
        f"{' parts' * (method.parts > 1)}, loaded through {ways}."
        + " Of the tilings that fit, this has the least estimated time."
        + f" {option.splits} blocks share the depth of each tile." * (option.splits > 1)
    )
    resident = min(option.resident, 2)
    launches = job.launches(
        tiling, blocks=option.blocks, threads=option.threads, reason=reason, resident=resident
    )
    pairs = zip(sources, operands, strict=True)
    maps = tuple(_boxed(source, operand) for source, operand in pairs if operand.box)
    return [replace(launch, maps=maps) for launch in launches]


def _boxed(source: Source, operand: Operand) -> TensorMap:
    assert source.tensor_map and operand.box
    return replace(source.tensor_map, box=operand.box)


def _operand(job: Job, option: Option, source: Source, side: int) -> Operand:
    packing, size = source.packing, source.stored.size
    length, lines = (option.tile[side], option.depth)[:: -1 if source.along_depth else 1]
    packing = replace(packing, vector=min(packing.vector, length))
    turns = source.depth_major != source.along_depth
    # Bytes that are turned go in words, from four lines at once.
    together = max(WORD // size, 1) if turns else 1
    # Neighbouring threads stay within one panel of a tile whose side is no power of two.
    abreast = math.gcd(length, power_below(length)) // packing.vector
    if turns:
        # A sector of each line keeps the loads whole, and the stores on different banks.
        abreast = min(abreast, max(SECTOR_BYTES // (packing.vector * size), 1))
    steps = ceil_div(length // packing.vector * lines // together, option.loaders)
    box = None
    if source.loading == "tensor_map":
        shared_by = option.cluster if side == 1 and source.along_depth else 1
        box = min(length, LINE_BYTES // size), lines // shared_by
    return Operand(
        value=source.factor.value,
        copied=source.factor.lead if source.is_copy else None,
        stored=source.stored,
        free=job.walk(source.factor.free, ("rows", "columns")[side]),
        loading=source.loading,
        along_depth=source.along_depth,
        depth_major=source.depth_major,
        packs=(packing if box is None else replace(packing, accesses=())).lane_walk(steps * together),
        overlaps=packing.overlap,
        abreast=abreast,
        together=together,
        box=box,
        mapped_batch=source.mapped_batch,
        sliding=tuple(_sliding(job, s.sliding) for s in source.windows.slides) if source.windows else (),
    )


def _sliding(job: Job, sliding: Sliding[int]) -> Sliding[Int]:
    loop = sliding.place or sliding.tap
    label = label_of(loop) if loop else "window"
    return Sliding(
        sliding.place,
        sliding.tap,
        job.number(f"{label}_step", sliding.step),
        job.number(f"{label}_dilation", sliding.dilation),
        job.number(f"{label}_start", sliding.start),
    )
