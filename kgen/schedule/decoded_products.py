"""Composes the kernels of products whose weights are decoded between their load and the tensor cores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from kgen.dtypes import FLOAT32, DType
from kgen.ir.nodes import Node, walk
from kgen.lower.decoding import Decoding, PackedProduct, find_packed_product, pitch_of
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Access, Nest, Read, Store, where_of
from kgen.lower.parts import store_parts
from kgen.lower.splits import PART, split_depth
from kgen.schedule.products import Work, tiled_cycles
from kgen.schedule.stored_factors import unless_stored
from kgen.target import LINE_BYTES
from kgen.tile.decoded_tiles import (
    PANEL,
    QUAD,
    Decoder,
    Grouping,
    Streaming,
    groupings,
    streamings,
)
from kgen.tile.job import Job, Step
from kgen.tile.kernel import Needs, Sides, Tiling
from kgen.tile.operands import TensorMap
from kgen.tile.packing import WORD, Packing
from kgen.tile.walks import Int, Walk

# What a reduction's thread spends on a term that it decodes by itself.
_TERM_INSTRUCTIONS = 12


@dataclass(frozen=True)
class Decoded(Tiling):
    """What both kernels have. The decoded weights are the tensor cores' first factor, in registers."""

    decodings: tuple[Decoding, ...]
    # For each of those, the first that has the same table.
    tables: tuple[int, ...]
    half: DType
    slots: int
    slot: str | None
    turned: bool
    batch: Walk
    rows: Walk
    columns: Walk
    # Numbers the packed elements of a line.
    line: Walk
    # A block's rows and columns, and how many such tiles there are down and across.
    tile: tuple[int, int]
    tiles: tuple[Int, Int]
    # The bytes of each line in a step, the steps of a tile, and the bytes that share their group's values.
    step: int
    steps: Int
    run: int
    stages: int
    shared_bytes: int
    starts_early: bool

    def scheduled_sides(self) -> Sides:
        return [(self.rows.loops, self.tile[0]), (self.columns.loops, self.tile[1])]

    def reloaded_sides(self) -> Sides:
        return [*self.scheduled_sides(), *(((loop,), 1) for loop in self.batch.loops if loop != PART)]

    def needs(self) -> Needs:
        values = (node for own in self.decodings for node in (own.weight, own.scale, own.partner) if node)
        return Needs(
            shared_bytes=self.shared_bytes,
            starts_early=self.starts_early,
            totals=tuple(decoding.total for decoding in self.decodings),
            factors=tuple(values),
        )


@dataclass(frozen=True)
class StreamedProduct(Decoded):
    """Each warp copies its own steps of the weights, and reads those of the rows straight from memory."""

    # A lane's packs of the rows' factors, one for each of its runs in each tile of rows.
    partners: Walk
    # The bytes of each line that it asks for before the kernel ahead of it has ended.
    prefetched: int


@dataclass(frozen=True)
class Mapped:
    """A matrix that the copy engine takes. Two products that read the same bytes each have their own."""

    number: int
    copied: Access | None


@dataclass(frozen=True)
class DecodedProduct(Decoded):
    """The copy engine fills a ring with the rows and the packed weights, and two warpgroups empty it."""

    # The rows' factor, and then each product's packed weights.
    mapped: tuple[Mapped, ...]
    chunk: int
    # The groups that a step meets.
    groups: int
    # A lane's packs of results, of which it takes a strip at a time.
    results: Walk
    blocks: Int

    @property
    def sharers(self) -> int:
        return min(self.groups, QUAD)

    def needs(self) -> Needs:
        needs = super().needs()
        copied = tuple(matrix.copied for matrix in self.mapped if matrix.copied)
        return replace(needs, mapped=self.mapped, totals=needs.totals + copied)


def plan_decoded_product(job: Job, tag: str) -> Work | None:
    """None if the nest has no packed factor, or if another kernel is estimated to be quicker."""
    if not (product := find_packed_product(job.nest, job.ranges, job.target.fixed_lists)):
        return None
    decoder, target = Decoder(job, product), job.target

    def rank(option: Streaming | Grouping) -> tuple[float, float]:
        return job.misfit([*zip(product.sides, option.tile, strict=True)], option.threads), option.cycles()

    options: list[Streaming | Grouping] = [*streamings(decoder), *groupings(decoder)]
    if best := min(options, key=rank, default=None):
        cycles = best.cycles()
        if cycles <= target.decoding_loss * min(_in_lanes(job, product), tiled_cycles(job, tag, cycles)):
            return [_plan_streamed(best)] if isinstance(best, Streaming) else _plan_in_warpgroups(best, tag)
    return _decoded_first(decoder, tag)


def _in_lanes(job: Job, product: PackedProduct) -> float:
    """About the cycles of a reduction whose threads each decode their own terms."""
    target, terms = job.target, job.nest.points(job.nest.parallel + product.depth) * len(product.totals)
    each = max(_TERM_INSTRUCTIONS / target.lane_rate, 1 / (product.slots * target.memory_rate))
    return target.launch_cycles + terms * each / target.multiprocessors


def _decoded_first(decoder: Decoder, tag: str) -> Work | None:
    """Where many rows use each weight, a map stores them in the order of their bytes, for a plain product."""
    job, product, (matrices, rows, columns) = decoder.job, decoder.product, decoder.lengths
    size = matrices * columns * product.line_bytes * product.slots * product.half.size
    if product.is_scaled or product.turned or product.slots == 1 or rows < job.target.stored_parts_reuse:
        return None
    if size > job.target.stored_product_bytes:
        return None
    before, nest = _with_stored(job, product, [own.weight for own in product.decodings], 1, tag)
    return [*before, simplify_loops(nest)]


def _with_stored(
    job: Job, product: PackedProduct, factors: Sequence[Node], side: int, tag: str
) -> tuple[list[Nest], Nest]:
    """The nests that store some factors of one side, and the nest that reads them."""
    before, new = list[Nest](), dict[Node, Node]()
    for factor in dict.fromkeys(factors):
        name = f"{('row', 'column')[side]} part{{}} {tag}" + "+" * len(new)
        outer = product.batch + product.sides[side]
        storing, parted = store_parts(job.nest, factor, outer, product.depth, product.half, 1, name)
        needed, (new[factor],) = unless_stored(job, storing, parted.parts)
        before += needed
    return before, job.nest.rewritten(new.get, new.__contains__)


def _decoded(job: Job, option: Streaming | Grouping, steps: int) -> Decoded:
    product, extents = option.decoder.product, job.nest.extents
    tables = [decoding.table for decoding in product.decodings]
    columns = job.walk(product.sides[1], "columns")
    radices = zip((extents[loop] for loop in columns.loops[1:]), columns.radices, strict=True)
    return Decoded(
        decodings=product.decodings,
        tables=tuple(map(tables.index, tables)),
        half=product.half,
        slots=product.slots,
        slot=product.slot,
        turned=product.turned,
        batch=job.walk((PART,) * (PART in extents) + product.batch, "matrices"),
        rows=job.walk(product.sides[0], "rows"),
        columns=replace(
            columns, radices=tuple(int(n) if n <= job.target.short_loop else own for n, own in radices)
        ),
        line=Walk(product.line, tuple(int(extents[loop]) for loop in product.line[1:]), 0),
        tile=option.tile,
        tiles=(job.number("row_tiles", option.counts[0]), job.arg("column_tiles", option.counts[1])),
        step=option.step,
        steps=job.arg("steps", steps),
        run=option.run,
        stages=option.stages,
        shared_bytes=option.shared_bytes,
        starts_early=job.target.starts_early or isinstance(option, Grouping),
    )


def _for_kernel(job: Job, product: PackedProduct, *counts: int) -> Job:
    depth = product.line_bytes * product.slots
    fixed = frozenset(product.depth[len(product.line) - 1 :])
    return replace(job, counts=(*counts, 2 * depth), fixed_loops=fixed, values={})


def _unrolled(job: Job, product: PackedProduct) -> list[str]:
    """The loops of the depth that have no length among the kernel's arguments."""
    return [loop for loop in product.depth if loop == product.slot or loop not in job.nest.row]


def _reason(product: PackedProduct, engine: str, tile: tuple[int, int]) -> str:
    count = len(product.decodings)
    rest = "in pairs of 16-bit floats" if all(own.paired for own in product.decodings) else "in float32"
    return (
        f"{engine} multiplies {tile[0]} x {tile[1]} tiles of {product.half}"
        + f" for {count} products" * (count > 1)
        + f". A table decodes each byte into {product.slots} weight{'s' * (product.slots > 1)},"
        + f" and the rest is worked out in registers, {rest}."
        + " Each group's sums are scaled." * product.is_scaled
    )


def _plan_streamed(option: Streaming) -> Step:
    decoder, product = option.decoder, option.decoder.product
    job = _for_kernel(decoder.job, product, option.blocks, *decoder.lengths)
    packing = Packing(
        job,
        walked=job.nest.parallel + product.line,
        lane=product.line[-1],
        unrolled=product.depth[len(product.line) :],
        accesses=decoder.partner_reads,
        vector=option.run // product.decodings[0].lead.buffer.dtype.size,
    )
    shared = _decoded(job, option, product.line_bytes // option.step)
    runs = option.step // QUAD // option.run
    tiling = StreamedProduct(
        **vars(shared), partners=packing.lane_walk(option.row_tiles * runs), prefetched=option.prefetched
    )
    return job.launches(
        tiling,
        blocks=option.blocks,
        threads=option.threads,
        reason=_reason(product, "mma.sync", option.tile) + f" {option.warps} warps share the depth.",
        unrolled=_unrolled(job, product),
        resident=option.resident,
    ), {}


def _plan_in_warpgroups(option: Grouping, tag: str) -> Work:
    job, product = option.decoder.job, option.decoder.product
    before, after = list[Nest](), list[Nest]()
    if not option.decoder.maps_partner:
        before, nest = _with_stored(job, product, product.partners, 0, tag)
        job = job.with_nest(nest)
        found = find_packed_product(job.nest, job.ranges, job.target.fixed_lists)
        assert found
        product = found
    if option.splits > 1:
        first, *after = split_depth(job.nest, product, option.splits, FLOAT32, tag)
        job = job.with_nest(first)
    return [*before, _plan_ring(replace(option, decoder=Decoder(job, product))), *after]


def _plan_ring(option: Grouping) -> Step:
    decoder, product = option.decoder, option.decoder.product
    job = _for_kernel(decoder.job, product, 2 * option.tiles, *decoder.lengths)
    blocks = min(option.tiles, job.target.multiprocessors)
    (partner,), lane = product.partners, product.sides[1][-1]
    assert isinstance(partner, Read)
    leads = [decoding.lead for decoding in product.decodings]
    # A lane has two neighbouring columns of one product, or one column of two.
    in_pairs = len(leads) == 1 and job.nest.extents[lane] % 2 == 0
    accesses = _accesses(walk(job.nest.stores, {*product.totals}.__contains__))
    results = Packing(job, job.nest.parallel, lane, (), accesses, vector=1 + in_pairs)
    tiling = DecodedProduct(
        **vars(_decoded(job, option, option.steps)),
        mapped=tuple(starmap(Mapped, enumerate((partner, *leads)))),
        chunk=option.chunk,
        groups=option.groups,
        results=results.lane_walk(4 if option.rows % 32 else 8),
        blocks=job.arg("blocks", blocks),
    )
    launches = job.launches(
        tiling,
        blocks=blocks,
        threads=option.threads,
        reason=_reason(product, "wgmma", option.tile)
        + f" {option.splits} blocks share the depth of each tile." * (option.splits > 1),
        unrolled=_unrolled(job, product),
        resident=1,
    )
    box = (LINE_BYTES // WORD, option.step // WORD) if product.turned else (option.step, option.columns)
    maps = (
        _tensor_map(
            job.nest, partner, product.depth, product.sides[0], product.half.size, (PANEL, option.rows)
        ),
        *(
            _tensor_map(job.nest, lead, *decoder.lead_loops, WORD if product.turned else 1, box)
            for lead in leads
        ),
    )
    return [replace(launch, maps=maps) for launch in launches], {}


def _accesses(nodes: Iterable[Node]) -> tuple[Access, ...]:
    return tuple(node for node in nodes if isinstance(node, Read | Store))


def _tensor_map(
    nest: Nest, read: Read, line: tuple[str, ...], across: tuple[str, ...], size: int, box: tuple[int, int]
) -> TensorMap:
    """Its elements are of this size, whatever the buffer's are."""
    own = read.buffer.dtype.size
    pitch, lengths = (
        pitch_of(nest, read, across) * own,
        (nest.points(line) * own // size, nest.points(across), 1, 1),
    )
    return TensorMap(read.buffer.name, where_of(read).offset * own, (size, pitch, pitch, pitch), lengths, box)
