"""Composes a product's kernel from the tiling that was chosen: staging, a ring, multiplying, an epilogue."""

from dataclasses import dataclass, replace
from typing import Literal

from kgen.dtypes import UINT32
from kgen.formulas import gcd
from kgen.ir.nodes import conjuncts
from kgen.lower.nest import Buffer
from kgen.lower.repacking import unmasked
from kgen.lower.splits import PART
from kgen.target import Engine
from kgen.tile.engines import WARPGROUP_ROWS, Option
from kgen.tile.factors import Source, operand_of
from kgen.tile.job import Job, Step, ceil_div
from kgen.tile.kernel import COUNTERS, Moves, Needs, Sides, Tiling
from kgen.tile.masks import Masking, plan_masking
from kgen.tile.methods import Method, Multiplication, Total
from kgen.tile.operands import PIECE, Operand, TensorMap
from kgen.tile.promotion import Promotion, Scale
from kgen.tile.results import Epilogue, plan_epilogue
from kgen.tile.shared import Member, total_bytes
from kgen.tile.walks import WARP, Int, Walk

Redone = Literal["all", "partial"]

ENGINES = {"lanes": "Each lane's own arithmetic", "warps": "mma.sync", "warpgroups": "wgmma"}
LOADINGS = {"tensor_map": "the copy engine", "async": "asynchronous copies", "registers": "registers"}


@dataclass(frozen=True)
class Contract(Tiling):
    """A block stages tiles of its operands in shared memory, multiplies them, and runs an epilogue."""

    method: Method
    operands: tuple[Operand, ...]
    multiplications: tuple[Multiplication, ...]
    promotion: Promotion | None
    epilogue: Epilogue
    # The stages of the operands' tiles, and their barriers.
    ring: tuple[Member, ...]
    stages: int
    batch: Walk
    depth: Walk
    # If the depth is split, the terms of each part. The parts are the first loop of the batch.
    part_depth: Int | None
    # If a block takes a run of tiles along a row, their columns.
    run_columns: Int | None
    # Rows, columns and depth.
    tile: tuple[int, int, int]
    # The warps that multiply, down and across, and the threads that load.
    warps: tuple[int, int]
    loaders: int
    # So many sets of such warps take the block's tiles in turn.
    crews: int
    # What each of those two kinds of thread keeps, if they differ.
    registers: tuple[int, int] | None
    cluster: int
    # Tiles are taken down bands of this many rows.
    band: int
    # Bands run on from one matrix of the batch into the next, which may well pick the same columns.
    stacked: bool
    # Down and across one matrix, counting a cluster's tiles as one, and a run's.
    tiles: tuple[Int, Int]
    # With warpgroups, this many clusters stay resident and take tile after tile.
    clusters: Int | None
    mask: Masking | None
    # The tiles in which a sum that is not finite may be wrong, so that it is done again from the factors.
    redoes: Redone | None

    @property
    def engine(self) -> Engine:
        return self.method.engine

    @property
    def sides(self) -> tuple[Walk, Walk]:
        """They number the rows and the columns."""
        return self.operands[0].free, self.operands[-1].free

    @property
    def totals(self) -> list[Total]:
        return [total for multiplication in self.multiplications for total in multiplication.totals]

    @property
    def scales(self) -> tuple[Scale, ...]:
        return self.promotion.scales if self.promotion else ()

    @property
    def pieces(self) -> tuple[int, int]:
        """Those of each product that a warp makes, down and across."""
        return self.tile[0] // self.warps[0] // PIECE[0], self.tile[1] // self.warps[1] // PIECE[1]

    @property
    def piece_rows(self) -> int:
        """How far apart a warp's pieces lie, down the tile."""
        return WARPGROUP_ROWS if self.engine == "warpgroups" else PIECE[0]

    @property
    def ahead(self) -> int:
        """Where all warps load, the steps by which their loads lead."""
        return max(self.stages - 1, 1)

    @property
    def arrivals(self) -> int:
        """A stage is full once the copy engine's thread, each copying thread and each storing warp arrive."""
        storing = self.loaders if self.arrives_by_threads else self.loaders // WARP
        counts = {"tensor_map": 1, "async": self.loaders, "registers": storing}
        loadings = {operand.loading for operand in self.operands}
        return sum(counts[loading] for loading in loadings | ({"registers"} if self.scales else set()))

    @property
    def arrives_by_threads(self) -> bool:
        """If warps erase or read what others have stored, compute-sanitizer needs each thread's arrival."""
        is_stored = any(operand.loading == "registers" for operand in self.operands)
        return bool(self.scales) or (is_stored and bool(self.mask and any(self.mask.erased)))

    @property
    def mapped_bytes(self) -> int:
        """What the copy engine puts in a stage."""
        return sum(self.tile[o.side] * self.tile[2] * o.stored.size for o in self.operands if o.box)

    @property
    def shared(self) -> list[Member]:
        """The largest first, so that alignment leaves no holes."""
        return sorted(self.ring + self.epilogue.shared, key=lambda member: -gcd(member.bytes_each, 1024))

    def scheduled_sides(self) -> Sides:
        return [(walk.loops, n) for walk, n in zip((*self.sides, self.depth), self.tile, strict=True)]

    def reloaded_sides(self) -> Sides:
        # The copy engine loads the columns once for all the rows of a cluster.
        rows, columns = self.sides
        matrices = [((loop,), 1) for loop in self.batch.loops if loop != PART]
        return [(rows.loops, self.tile[0] * self.cluster), (columns.loops, self.tile[1]), *matrices]

    def moves(self) -> Moves | None:
        if not self.mask:
            return None
        return Moves(True, True, {COUNTERS: (1, 1)} if self.mask.draws else {}, skips=True)

    def needs(self) -> Needs:
        mapped = tuple(operand for operand in self.operands if operand.box)
        factors = [operand.value for operand in self.operands if not operand.box]
        for operand in (operand for operand in mapped if operand.picks):
            factors += filter(None, (*operand.picks, operand.guard))
        for total in self.totals if self.redoes else ():
            factors += filter(None, (*total.factors, total.where))
        factors += [scale.value for scale in self.scales]
        factors += self.mask.nodes if self.mask else ()
        return Needs(
            shared_bytes=total_bytes(self.shared),
            cluster=self.cluster,
            starts_early=self.engine == "warpgroups",
            mapped=mapped,
            totals=tuple(total.value for total in self.totals),
            factors=tuple(factors),
        )


def plan_contract(job: Job, option: Option) -> Step:
    """`job` has the nest that the kernel runs, which stores partial results if the option leaves any."""
    product = option.product
    job = replace(
        job,
        counts=(option.tiles, *option.lengths[1:], option.steps * option.depth * option.splits),
        fixed_stride=int(option.outlet.woven),
    )
    loads = [
        (replace(load, job=job), name, place, number if source.factor.parted and source.parts > 1 else None)
        for name, group in option.groups.items()
        for place, source in enumerate(group)
        for number, load in enumerate(source.loads)
    ]
    operands = tuple(_operand(option, *load) for load in loads)
    epilogue = plan_epilogue(job, option)
    mask = plan_masking(job, option)
    has_fixed_parts = option.splits > 1 and not (mask and (mask.parts or mask.part_sections))
    tiling = Contract(
        method=option.method,
        operands=operands,
        multiplications=_multiplications(option),
        promotion=option.promotion(option.depth),
        epilogue=epilogue,
        ring=(*option.ring(option.depth, option.stages), *option.mask_members, *option.turn_members),
        stages=option.stages,
        batch=job.walk((PART,) * (option.splits > 1) + product.batch, "batches"),
        depth=job.walk(product.depth, "terms"),
        part_depth=job.arg("part_depth", option.part * option.depth) if has_fixed_parts else None,
        run_columns=job.arg("run_columns", option.run * option.tile[1]) if option.run > 1 else None,
        tile=(*option.tile, option.depth),
        warps=option.warps,
        loaders=option.loaders,
        crews=option.crews,
        registers=option.register_shares,
        cluster=option.cluster,
        band=option.band,
        stacked=bool(product.batch) and any(factor.is_picked for factor in product.factors(1)),
        tiles=(
            job.arg("row_tiles", ceil_div(option.lengths[1], option.tile[0] * option.cluster)),
            job.arg("column_tiles", option.column_runs),
        ),
        clusters=job.arg("clusters", option.blocks // option.cluster) if option.by_warpgroups else None,
        mask=mask,
        redoes=_redone(option),
    )
    launches = job.launches(
        tiling,
        blocks=option.blocks,
        threads=option.threads,
        reason=_reason(option, tiling),
        resident=min(option.resident, 2),
        workspace=(Buffer(COUNTERS, UINT32),) * option.draws,
    )
    pairs = zip(loads, operands, strict=True)
    maps = tuple(_boxed(source, operand) for (source, *_), operand in pairs if operand.box)
    return [replace(launch, maps=maps) for launch in launches], {
        COUNTERS: UINT32.size
    } if option.draws else {}


def _redone(option: Option) -> Redone | None:
    """A term that is left out of one factor alone may be a zero times an infinity."""
    product, method = option.product, option.method
    tests = [
        test
        for fold in product.folds
        if fold.where and method.sums.is_float
        for test in conjuncts(fold.where)
    ]
    # Its scale may be an infinity too.
    hides_scales = any(f.scale and (tests or unmasked(f.whole)[0]) for pair in product.pairs for f in pair)
    if method.products > 1 or hides_scales or any(test not in product.unapplied for test in tests):
        return "all"
    return "partial" if any(product.side_of(test) is not None for test in tests) else None


def _reason(option: Option, tiling: Contract) -> str:
    method, count = option.method, len(option.product.totals)
    sides = " x ".join(map(str, tiling.tile))
    types = " and ".join(dict.fromkeys(map(str, method.stored)))
    ways = " and ".join(dict.fromkeys(LOADINGS[operand.loading] for operand in tiling.operands))
    return (
        f"{ENGINES[method.engine]} multiplies {sides} tiles of {types}"
        f"{' parts' * (method.products > 1)}{f' for {count} products' * (count > 1)}, loaded through {ways}."
        + _promoted(tiling)
        + " Of the tilings that fit, this has the least estimated time."
        + f" {option.splits} blocks share the depth of each tile." * (option.splits > 1)
        + " Steps that the mask leaves out are skipped." * bool(tiling.mask)
        + " Two warpgroups take turns, so that one finishes while the other multiplies." * (option.crews > 1)
        + " Rows are folded in registers." * option.product.reduced
        + f" {option.column_runs} blocks share each." * (option.product.reduced and option.column_runs > 1)
    )


def _promoted(tiling: Contract) -> str:
    if not tiling.promotion:
        return ""
    how = "scaled and added" if tiling.scales else "added"
    return f" Each sum of {tiling.promotion.terms} terms is {how} in float32."


def _multiplications(option: Option) -> tuple[Multiplication, ...]:
    names = {source.factor: name for name, group in option.groups.items() for source in group}
    pairs = zip(option.product.totals, option.product.folds, option.product.pairs, strict=True)
    each = [
        Multiplication((names[a], names[b]), (Total(total, (a.whole, b.whole), fold.where),))
        for total, fold, (a, b) in pairs
    ]
    if option.width > option.tile[1]:
        return (replace(each[0], totals=tuple(one.totals[0] for one in each)),)
    return tuple(each)


def _boxed(source: Source, operand: Operand) -> TensorMap:
    assert source.tensor_map and operand.box
    return replace(source.tensor_map, box=operand.box)


def _operand(option: Option, source: Source, tile: str, place: int, part: int | None) -> Operand:
    side = source.side
    free, sharers = _side_walk(option, source.job, side), option.cluster if side == 1 else 1
    operand = operand_of(source, tile, (option.tile[side], option.depth), option.loaders, free, sharers)
    return replace(operand, offset=place * option.tile[side], part=part)


def _side_walk(option: Option, job: Job, side: int) -> Walk:
    """The lengths of residues are written into the kernel, which then finds their results' places at once."""
    loops, extents = option.product.sides[side], job.nest.extents
    walk = job.walk(loops, ("rows", "columns")[side])
    if option.outlet.woven == 1 or side != option.outlet.turned:
        return walk
    pairs = zip(loops[1:], walk.radices, strict=True)
    return replace(
        walk, radices=tuple(int(extents[a]) if extents[a] == option.outlet.woven else n for a, n in pairs)
    )
