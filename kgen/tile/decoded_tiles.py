"""The ways to tile a product whose weights are decoded in registers, and about how long each takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kgen.dtypes import FLOAT32
from kgen.formulas import alignment, gcd
from kgen.ir.nodes import walk
from kgen.lower.decoding import PackedProduct, pitch_of
from kgen.lower.indices import Packs
from kgen.lower.nest import Read, Store, where_of
from kgen.target import LINE_BYTES, PACK_BYTES, REGISTERS, RESERVED_BYTES, SECTOR_BYTES
from kgen.tile.costs import with_passes
from kgen.tile.job import Job, ceil_div, power_below
from kgen.tile.packing import WORD
from kgen.tile.walks import WARP, WARPGROUP

# mma.sync takes this many columns of weights, and this many rows. A quad of lanes shares a column.
TILE_COLUMNS, TILE_ROWS, QUAD = 16, 8, 4
# Each entry of a table fills a line, with a copy in every bank.
TABLE_BYTES = 256 * LINE_BYTES
# With wgmma: the warps that multiply, and the terms of a line of the rows' tile.
GROUP_WARPS, PANEL = 8, 64
_MOST_REGISTERS, _MOST_STAGES = 255, 8


@dataclass(frozen=True)
class Costs:
    """In cycles of one multiprocessor, as timed on Hopper."""

    # With mma.sync, for 512 packed bytes: copying them, a word of each one's entry, the loads for a run of 16
    # bytes, a tile of rows for each slot, and each row for each slot if only one tile shares it.
    copy: float = 10
    lookup: float = 15
    group_read: float = 1.5
    multiply: float = 2
    row: float = 2.2
    # Memory moves a step of one line in the time of this many bytes more.
    line_gap: float = 6
    # For a block, and until its first bytes arrive.
    block: float = 500
    ramp: float = 3000
    # With this many warps, a multiprocessor would be half idle.
    few_warps: float = 1.2
    # Where blocks come in several waves, the share of a wave that the last ones take by themselves.
    tail: float = 0.5
    # With wgmma, for 16 terms of a tile: a word of each pair's entry, the rest of their decoding, and a row.
    wide_lookup: float = 38
    wide_decoding: float = 34
    wide_row: float = 0.86
    # For a step, for each row of sums that are scaled, and for each row of results.
    step: float = 200
    scaling: float = 0.3
    result_row: float = 10


@dataclass(frozen=True)
class Decoder:
    """What all the tilings of one product have in common."""

    job: Job
    product: PackedProduct

    @cached_property
    def lengths(self) -> tuple[int, int, int]:
        """The matrices, rows and columns."""
        points, product = self.job.nest.points, self.product
        return points(product.batch), points(product.sides[0]), points(product.sides[1])

    @cached_property
    def tables(self) -> int:
        return len({decoding.table for decoding in self.product.decodings})

    @property
    def entry_size(self) -> int:
        return max(decoding.entry.size for decoding in self.product.decodings)

    @property
    def group_reads(self) -> int:
        return sum(len(decoding.reads) for decoding in self.product.decodings)

    @cached_property
    def partner_reads(self) -> tuple[Read, ...]:
        return tuple(node for node in walk(self.product.partners) if isinstance(node, Read))

    def is_aligned(self, read: Read, line: tuple[str, ...]) -> bool:
        """Whether each of its lines along these loops starts at a pack."""
        at, size = where_of(read), read.buffer.dtype.size
        starts = [at.offset, *(stride for loop, stride in at.strides if loop not in line)]
        if read.gather:
            gathered = Packs(self.job.ranges).progression(read.gather)
            assert gathered
            starts += [gathered.rest, gathered.modulus]
        first = self.job.misalignment.get(read.buffer.name, 0)
        return alignment(PACK_BYTES, first, *(start * size for start in starts)) == PACK_BYTES

    def has_lines(self, read: Read, line: tuple[str, ...]) -> bool:
        """Whether its lines along these loops are whole packs."""
        nest = self.job.nest
        is_whole = nest.points(line) * read.buffer.dtype.size % PACK_BYTES == 0
        return pitch_of(nest, read, line) == 1 and is_whole and self.is_aligned(read, line)

    def is_matrix(self, read: Read, line: tuple[str, ...], across: tuple[str, ...]) -> bool:
        """Whether the copy engine can take it."""
        is_plain = not (read.gather or read.guard)
        return is_plain and self.has_lines(read, line) and pitch_of(self.job.nest, read, across) > 0

    @property
    def lead_loops(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those along which packed elements are neighbours, and the others."""
        line, columns = self.product.line, self.product.sides[1]
        return (columns, line) if self.product.turned else (line, columns)

    @cached_property
    def copied_partner(self) -> Read | None:
        """The rows' factor, if it lies in memory as the tensor cores take it."""
        partner, *others = self.product.partners
        if others or not (isinstance(partner, Read) and partner.buffer.dtype is self.product.half):
            return None
        return partner if not partner.gather and self.has_lines(partner, self.product.depth) else None

    @cached_property
    def maps_partner(self) -> bool:
        partner = self.copied_partner
        return partner is not None and self.is_matrix(partner, self.product.depth, self.product.sides[0])


@dataclass(frozen=True)
class Streaming:
    """A block takes some tiles of columns. Its warps take steps along the depth in turn."""

    decoder: Decoder
    warps: int
    tiles: int
    row_tiles: int
    # The bytes of each line in a step.
    step: int

    @property
    def tile(self) -> tuple[int, int]:
        return self.row_tiles * TILE_ROWS, self.tiles * TILE_COLUMNS

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def run(self) -> int:
        """The neighbouring bytes that a lane decodes. Sums that are scaled need a whole quad in one group."""
        product = self.decoder.product
        if product.is_scaled:
            return int(gcd(self.step, product.group_bytes)) // QUAD
        return int(gcd(self.step // QUAD, product.group_bytes))

    @property
    def units(self) -> int:
        """The tiles of all the products."""
        return self.tiles * len(self.decoder.product.decodings)

    @cached_property
    def counts(self) -> tuple[int, int]:
        """The blocks down and across one matrix."""
        _, rows, columns = self.decoder.lengths
        return ceil_div(rows, self.tile[0]), ceil_div(columns, self.tile[1])

    @cached_property
    def blocks(self) -> int:
        return self.decoder.lengths[0] * self.counts[0] * self.counts[1]

    @cached_property
    def registers(self) -> int:
        decoder, product = self.decoder, self.decoder.product
        terms = self.row_tiles * self.step // QUAD * product.slots
        loaded = sum(read.buffer.dtype.size for read in decoder.partner_reads if not read.gather)
        rows = terms * loaded // WORD
        if not decoder.copied_partner:  # A run passes through floats, and into words of their own.
            rows += 32 + terms * len(product.partners) // 2
        held = 2 * self.tiles * self.step // QUAD // self.run * decoder.group_reads
        sums = 4 * (self.units + 4 * product.is_scaled) * self.row_tiles
        is_simple = len(product.sides[1]) == 1 and all(decoding.paired for decoding in product.decodings)
        return (26 if is_simple else 42) + sums + rows + held

    @cached_property
    def resident(self) -> int:
        """The blocks that are meant to share a multiprocessor."""
        target = self.decoder.job.target
        fitting = min(
            REGISTERS // (self.threads * self.registers),
            target.block_shared_bytes // (self._bytes(2) + RESERVED_BYTES),
            max(16 // self.warps, 1),
        )
        return next((n for n in (1, 2) if n < fitting and self.blocks <= n * target.multiprocessors), fitting)

    @cached_property
    def stages(self) -> int:
        target = self.decoder.job.target
        each = self.resident * self.warps * TILE_COLUMNS * self.step
        # More in flight only holds up a single wave's first steps.
        wanted = 1 + ceil_div(target.streamed_bytes * (1 + self.has_waves), each)
        room = target.block_shared_bytes // self.resident - RESERVED_BYTES
        return max(
            n for n in range(2, _MOST_STAGES + 1) if n == 2 or (n <= wanted and self._bytes(n) <= room)
        )

    @property
    def has_waves(self) -> bool:
        return self.blocks > self.resident * self.decoder.job.target.multiprocessors

    @property
    def prefetched(self) -> int:
        """The bytes of each line that a block asks for first, if it can without reading any data."""
        product = self.decoder.product
        if product.turned or any(own.lead.gather or own.lead.guard for own in product.decodings):
            return 0
        lines = self.resident * self.units * TILE_COLUMNS
        return power_below(max(2 * self.decoder.job.target.streamed_bytes // lines, LINE_BYTES))

    @property
    def shared_bytes(self) -> int:
        """Too much for one block more, so that blocks which start early spread evenly."""
        least = self.decoder.job.target.block_shared_bytes // (self.resident + 1) + RESERVED_BYTES
        return max(self._bytes(self.stages), least - least % RESERVED_BYTES)

    def _bytes(self, stages: int) -> int:
        sums = (
            len(self.decoder.product.decodings) * self.row_tiles * TILE_ROWS * (self.tiles * TILE_COLUMNS + 4)
        )
        each = max(stages * TILE_COLUMNS * self.step, sums * FLOAT32.size)
        size = self.decoder.tables * TABLE_BYTES + self.warps * each
        return size + -size % LINE_BYTES

    def cycles(self, costs: Costs = Costs()) -> float:
        decoder, product, target = self.decoder, self.decoder.product, self.decoder.job.target
        rows = self.row_tiles * TILE_ROWS if self.counts[0] > 1 else decoder.lengths[1]
        apart = (self.run * product.slots / SECTOR_BYTES) ** 0.5
        each = (
            costs.copy * (1 + SECTOR_BYTES / self.step)
            + costs.lookup * max(product.slots * decoder.entry_size / WORD, 1)
            + costs.group_read * decoder.group_reads / len(product.decodings) * PACK_BYTES / self.run
            + costs.multiply * product.slots * self.row_tiles
            + costs.row * product.slots * rows * len(decoder.partner_reads) * max(apart, 1) / self.units
        )
        moving = 512 / target.memory_rate / self.counts[0] * (1 + costs.line_gap / self.step)
        # Warps with a step fewer leave memory to the others.
        whole = product.line_bytes // self.step
        steps = max(self.warps, whole + -whole % self.warps / 4)
        work = (
            steps
            * self.units
            * self.step
            / SECTOR_BYTES
            * (max(each, moving) * 0.8 + min(each, moving) * 0.2)
        )
        turns = ceil_div(self.blocks, target.multiprocessors)
        busy = (turns + costs.tail * self.resident * self.has_waves) * work
        # A block's neighbours keep memory busy while it starts.
        starts = turns if self.resident == 1 else 1
        idle = costs.few_warps / (self.warps * self.resident)
        return busy * (1 + idle) + turns * costs.block + starts * costs.ramp


@dataclass(frozen=True)
class Grouping:
    """Resident blocks whose two warpgroups each decode 64 lines of weights, and share a tile of rows."""

    decoder: Decoder
    rows: int
    # The terms of a step, and the blocks that share a tile's depth.
    depth: int
    splits: int

    @property
    def step(self) -> int:
        """The bytes of each line in a step."""
        return self.depth // self.decoder.product.slots

    @property
    def columns(self) -> int:
        return GROUP_WARPS * TILE_COLUMNS // len(self.decoder.product.decodings)

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def threads(self) -> int:
        return GROUP_WARPS * WARP + WARPGROUP

    @property
    def chunk(self) -> int:
        """The bytes of each line that are decoded and then multiplied together."""
        product = self.decoder.product
        return int(gcd(self.step, product.group_bytes)) if product.is_scaled else self.step // 2

    @property
    def run(self) -> int:
        return int(gcd(self.chunk, self.decoder.product.group_bytes))

    @property
    def groups(self) -> int:
        return self.step // int(gcd(self.step, self.decoder.product.group_bytes))

    @cached_property
    def counts(self) -> tuple[int, int]:
        _, rows, columns = self.decoder.lengths
        return ceil_div(rows, self.rows), ceil_div(columns, self.columns)

    @property
    def tiles(self) -> int:
        return self.counts[0] * self.counts[1] * self.splits

    @property
    def steps(self) -> int:
        return self.decoder.product.line_bytes // (self.step * self.splits)

    @property
    def stage_bytes(self) -> int:
        return (
            self.rows * self.depth * self.decoder.product.half.size + GROUP_WARPS * TILE_COLUMNS * self.step
        )

    @property
    def stages(self) -> int:
        target = self.decoder.job.target
        room = target.block_shared_bytes - self.decoder.tables * TABLE_BYTES - RESERVED_BYTES
        return min(room // self.stage_bytes, target.ring_stages)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.decoder.tables * TABLE_BYTES + RESERVED_BYTES

    @property
    def registers(self) -> int:
        product = self.decoder.product
        held = 4 * ceil_div(self.groups, QUAD) * self.decoder.group_reads // len(product.decodings)
        return 40 + self.rows // 2 * (1 + product.is_scaled) + self.depth // 4 + held

    def cycles(self, costs: Costs = Costs()) -> float:
        decoder, product, job = self.decoder, self.decoder.product, self.decoder.job
        lookups = max(decoder.entry_size / 2, 2 / product.slots)
        each = costs.wide_decoding + costs.wide_lookup * lookups + costs.wide_row * self.rows
        chunks = self.step / self.chunk if product.is_scaled else 1
        step = self.depth / 16 * each + chunks * (costs.step + costs.scaling * self.rows * product.is_scaled)
        lines = GROUP_WARPS * TILE_COLUMNS / self.counts[0]
        moving = lines * (self.step + costs.line_gap) / job.target.memory_rate
        step = max(step, moving * (1 + costs.few_warps / GROUP_WARPS))
        stores = [store for store in job.nest.stores if isinstance(store, Store)]
        turned = self.splits == 1 and any(where_of(s).stride(product.sides[1][-1]) != 1 for s in stores)
        tile = self.steps * step + costs.result_row * self.rows * len(stores) * (1 + 3 * turned) + costs.block
        time = ceil_div(self.tiles, job.target.multiprocessors) * tile + costs.ramp
        _, rows, columns = decoder.lengths
        sizes = [2 * rows * product.line_bytes * product.slots * product.half.size] * (
            not decoder.maps_partner
        )
        sizes += [rows * columns * len(product.totals) * self.splits * FLOAT32.size] * (self.splits > 1)
        time = with_passes(job, time, sizes) if sizes else time
        return time * (job.target.shared_depth_gain if self.splits > 1 else 1)


def streamings(decoder: Decoder) -> Iterator[Streaming]:
    product, (_, rows, columns), target = decoder.product, decoder.lengths, decoder.job.target
    if "warps" not in target.engines or rows > target.streamed_rows:
        return
    if not all(decoder.has_lines(decoding.lead, decoder.lead_loops[0]) for decoding in product.decodings):
        return
    row_tiles = next((n for n in (1, 2, 3) if rows <= n * TILE_ROWS), 4)
    for step in (step for step in (128, 64, 32) if product.line_bytes % step == 0):
        for tiles in (n for n in range(1, 9) if n * TILE_COLUMNS <= columns):
            for warps in (16, 8, 4):
                for own in {row_tiles, min(row_tiles, 2)}:
                    found = Streaming(decoder, warps, tiles, own, step)
                    # Only a product with rows is sure to allow a scale for each part of a group.
                    cuts_groups = (
                        product.is_scaled and not product.sides[0] and QUAD * found.run < product.group_bytes
                    )
                    if (
                        found.run >= WORD
                        and found.registers <= _MOST_REGISTERS
                        and found.resident
                        and not cuts_groups
                    ):
                        yield found


def groupings(decoder: Decoder) -> Iterator[Grouping]:
    product, job, (_, rows, columns) = decoder.product, decoder.job, decoder.lengths
    if "warpgroups" not in job.target.engines or product.batch or not product.sides[0]:
        return
    if (
        len(product.decodings) > 2
        or len(product.partners) > 1
        or max(rows, columns, product.line_bytes * product.slots) >= 2**31
    ):
        return
    if not {*product.depth} <= product.partners[0].axes:
        return
    if not all(decoder.is_matrix(decoding.lead, *decoder.lead_loops) for decoding in product.decodings):
        return
    for height in (16, 32, 48, 64, 96, 128, 160, 192, 208, 224, 256):
        for depth in (256, 128, 64):
            for splits in (1, 2, 4, 8):
                found = Grouping(decoder, height, depth, splits)
                if (
                    SECTOR_BYTES <= found.step <= LINE_BYTES
                    and found.columns <= columns
                    and product.line_bytes % (found.step * splits) == 0
                    and found.run >= WORD
                    and min(found.chunk, 2 * found.run) * product.slots >= 16
                    and found.stages >= min(3, job.target.ring_stages)
                    and found.registers <= 232
                    and (splits == 1 or found.tiles <= job.target.multiprocessors)
                ):
                    yield found
        if height >= rows:
            return
