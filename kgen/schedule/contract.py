"""Composes a product's kernel from the tiling that was chosen: staging, a ring, multiplying, an epilogue."""

from dataclasses import dataclass, replace
from typing import Literal

from kgen.dtypes import UINT32
from kgen.formulas import gcd
from kgen.ir.nodes import conjuncts
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Position
from kgen.lower.splits import PART
from kgen.target import LINE_BYTES, SECTOR_BYTES, Engine
from kgen.tile.engines import WARPGROUP_ROWS, Option
from kgen.tile.factors import Source
from kgen.tile.job import Job, Step, ceil_div, power_below
from kgen.tile.kernel import COUNTERS, Moves, Needs, Tiling
from kgen.tile.masks import Masking, plan_masking
from kgen.tile.methods import Method, Multiplication, Total
from kgen.tile.operands import PIECE, Operand, Sliding, TensorMap
from kgen.tile.packing import WORD
from kgen.tile.results import Epilogue, plan_epilogue
from kgen.tile.shared import Member, total_bytes
from kgen.tile.walks import WARP, Int, Walk

Redone = Literal["all", "partial"]

_ENGINES = {"lanes": "Each lane's own arithmetic", "warps": "mma.sync", "warpgroups": "wgmma"}
_LOADINGS = {"tensor_map": "the copy engine", "async": "asynchronous copies", "registers": "registers"}


@dataclass(frozen=True)
class Contract(Tiling):
    """A block stages tiles of its operands in shared memory, multiplies them, and runs an epilogue."""

    method: Method
    operands: tuple[Operand, ...]
    multiplications: tuple[Multiplication, ...]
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
        counts = {"tensor_map": 1, "async": self.loaders, "registers": self.loaders // WARP}
        return sum(counts[loading] for loading in {operand.loading for operand in self.operands})

    @property
    def mapped_bytes(self) -> int:
        """What the copy engine puts in a stage."""
        return sum(self.tile[o.side] * self.tile[2] * o.stored.size for o in self.operands if o.box)

    @property
    def shared(self) -> list[Member]:
        """The largest first, so that alignment leaves no holes."""
        return sorted(self.ring + self.epilogue.shared, key=lambda member: -gcd(member.bytes_each, 1024))

    def tile_sides(self) -> list[tuple[tuple[str, ...], int]]:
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
        epilogue=epilogue,
        ring=(*option.ring(option.depth, option.stages), *option.mask_members),
        stages=option.stages,
        batch=job.walk((PART,) * (option.splits > 1) + product.batch, "batches"),
        depth=job.walk(product.depth, "terms"),
        part_depth=job.arg("part_depth", option.part * option.depth) if has_fixed_parts else None,
        run_columns=job.arg("run_columns", option.run * option.tile[1]) if option.run > 1 else None,
        tile=(*option.tile, option.depth),
        warps=option.warps,
        loaders=option.loaders,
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
    if method.products > 1 or any(test not in product.unapplied for test in tests):
        return "all"
    return "partial" if any(product.side_of(test) is not None for test in tests) else None


def _reason(option: Option, tiling: Contract) -> str:
    method, count = option.method, len(option.product.totals)
    sides = " x ".join(map(str, tiling.tile))
    ways = " and ".join(dict.fromkeys(_LOADINGS[operand.loading] for operand in tiling.operands))
    return (
        f"{_ENGINES[method.engine]} multiplies {sides} tiles of {method.stored[0]}"
        f"{' parts' * (method.products > 1)}{f' for {count} products' * (count > 1)}, loaded through {ways}."
        + " Of the tilings that fit, this has the least estimated time."
        + f" {option.splits} blocks share the depth of each tile." * (option.splits > 1)
        + " Steps that the mask leaves out are skipped." * bool(tiling.mask)
        + " Rows are folded in registers." * option.product.reduced
        + f" {option.column_runs} blocks share each." * (option.product.reduced and option.column_runs > 1)
    )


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
    job, side, packing, size = source.job, source.side, source.packing, source.stored.size
    length, lines = (option.tile[side], option.depth)[:: -1 if source.along_depth else 1]
    packing = replace(packing, vector=min(packing.vector, length))
    turns = source.depth_major != source.along_depth
    # Bytes that are turned go in words, from four lines at once.
    together = max(WORD // size, 1) if turns else 1
    # Neighbouring threads stay within one panel of a tile whose side is no power of two.
    abreast = gcd(length, power_below(length)) // packing.vector
    if turns:
        # A sector of each line keeps the loads whole, and the stores on different banks.
        abreast = min(abreast, max(SECTOR_BYTES // (packing.vector * size), 1))
    steps = ceil_div(length // packing.vector * lines // together, option.loaders)
    box, sharers = None, option.cluster if side == 1 else 1
    if source.loading == "tensor_map":
        box = gcd(length, LINE_BYTES // size), lines // (sharers if source.along_depth else 1)
    return Operand(
        value=source.factor.value,
        copied=source.factor.lead if source.is_copy else None,
        stored=source.stored,
        side=side,
        tile=tile,
        offset=place * option.tile[side],
        part=part,
        is_split=source.is_split,
        free=_side_walk(option, job, side),
        loading=source.loading,
        along_depth=source.along_depth,
        depth_major=source.depth_major,
        packs=(packing if box is None else replace(packing, accesses=())).lane_walk(steps * together),
        overlaps=packing.overlap,
        abreast=abreast,
        together=together,
        box=box,
        sharers=sharers,
        mapped_batch=source.mapped_batch,
        picks=source.picks,
        sliding=tuple(_sliding(job, s.sliding) for s in source.windows.slides) if source.windows else (),
        ends=tuple(_terms(job, at) for at in (source.windows.channel, source.windows.image))
        if source.windows
        else (),
    )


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


def _terms(job: Job, at: Position) -> tuple[tuple[str, Int], ...]:
    return tuple((loop, job.number(f"{label_of(loop)}_step", stride)) for loop, stride in at.strides)


def _sliding(job: Job, sliding: Sliding[int]) -> Sliding[Int]:
    loop = sliding.place or sliding.tap
    label = label_of(loop) if loop else "window"
    return Sliding(
        sliding.place,
        sliding.tap,
        job.number(f"{label}_step", sliding.step),
        job.number(f"{label}_dilation", sliding.dilation),
        job.number(f"{label}_start", sliding.start),
        job.number(f"{label}_first_tap", sliding.first_tap),
    )
