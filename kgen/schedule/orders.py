"""Plans for nests that need their rows in order. The method follows the length of a row."""

from dataclasses import dataclass, replace

from kgen.dtypes import UINT8
from kgen.formulas import estimate, gcd, greatest, is_loose, least, surely_equal
from kgen.ir.nodes import Node, walk
from kgen.lower.bounds import span_of_order
from kgen.lower.nest import Buffer, Pick, Read
from kgen.target import PACK_BYTES
from kgen.tile.job import Job, Launch, Step, ceil_div, power_above, power_below
from kgen.tile.kernel import KEYS, Needs, Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest
from kgen.tile.walks import WARP, Int, Walk

# A row of at most this many is sorted by a network made for its exact length.
_EXACT_LENGTH = 9
_FEWEST_EACH = 8
_WARP_BLOCK = 128
# Indices below this fit in a word beside a 16-bit key and the sign of zero.
_NARROW_LENGTH = 2**15
_CHUNKS_FOR_EACH_PART = 8
# A prime, so that it visits every place of a circle whose length only the kernel knows.
ANY_HOP = 1_327_217_909


@dataclass(frozen=True)
class Order:
    """What every kernel of an ordering knows."""

    results: Walk
    elements: Walk
    ranks: Walk | None
    # Each key carries its element's index.
    indexed: bool
    # A key and its index fit in one word.
    narrow: bool = False


@dataclass(frozen=True)
class TeamSort(Tiling):
    """A thread, part of a warp or a block sorts each row in registers, `each` keys to a member."""

    order: Order
    members: int
    each: int

    @property
    def is_block(self) -> bool:
        return self.members > WARP


@dataclass(frozen=True)
class TeamTop(Tiling):
    """Each of a few threads keeps the best `kept` keys of its share of a row, and then they merge those."""

    order: Order
    members: int
    kept: int
    packs: Walk
    # The first element of a row that its mask can select, and the end.
    bounds: tuple[Node, ...]

    def needs(self) -> Needs:
        return Needs(bounds=self.bounds)


@dataclass(frozen=True)
class Select(Tiling):
    """A warp keeps the best 32 keys of a row, or of a part of one."""

    order: Order
    bounds: tuple[Node, ...]
    unroll: int
    # This pass's keys come from an earlier one's, and go to a later one.
    is_first: bool
    is_last: bool
    count: Int
    chunks: Int
    # Chunks are visited this far apart, so that a sorted row is no worse than a shuffled one.
    hop: Int
    parts: Int
    # Where in KEYS this pass reads and writes.
    source: Int
    sink: Int

    def needs(self) -> Needs:
        return Needs(bounds=self.bounds)


def plan_in_registers(planner: "Ordering") -> Step | None:
    """Unless the rows are too long for that."""
    length, target = planner.length, planner.job.target
    if planner.suits_team_top:
        return planner.team_top()
    if planner.order.ranks and planner.wanted <= WARP and length > target.select_length:
        return planner.select()
    return planner.team_sort() if length * planner.key_bytes <= target.block_sort_bytes else None


def golden_hop(count: int) -> int:
    """A step that visits all of `count` places in a circle. Those of the golden ratio spread most evenly."""
    if is_loose(count):
        return ANY_HOP % count
    return next(n for n in range(max(int(count * 0.618), 1), 2 * count + 1) if gcd(n, count) == 1)


class Ordering:
    def __init__(self, job: Job) -> None:
        self.job, nest, source = job, job.nest, job.nest.sorted
        assert source is not None
        self.source = source
        self.picks = {node.what for node in nest.nodes if isinstance(node, Pick)}
        self.loops, ranks = job.in_order(source.position), job.in_order(source.rank) if source.rank else None
        self.rows, self.length, self.wanted = (
            nest.points(loops or ()) for loops in (nest.parallel, self.loops, ranks)
        )
        self.span = span = span_of_order(nest, job.ranges, job.target.select_length)
        self.bounds = (span.start, span.stop) if span else ()
        indexed = bool(self.picks & {"index", "found"})
        self.order = Order(
            results=job.walk(nest.parallel, "rows"),
            elements=job.walk(self.loops, "elements"),
            ranks=None if ranks is None else job.walk(ranks, "ranks"),
            indexed=indexed,
            narrow=indexed and source.key.size <= 2 and self.length < _NARROW_LENGTH,
        )

    @property
    def key_bytes(self) -> int:
        """In registers."""
        return WORD if self.order.narrow else max(self.source.key.size, WORD) * (1 + self.order.indexed)

    @property
    def scalar_packing(self) -> Packing:
        nest = self.job.nest
        reads = [node for node in walk([self.source]) if isinstance(node, Read) and nest.along_row(node)]
        return Packing(self.job, (*nest.parallel, *self.loops), self.loops[-1], (), tuple(reads))

    @property
    def suits_team_top(self) -> bool:
        """Whether a small share of the row is wanted, which fits in a thread, and rows are many."""
        target, kept = self.job.target, power_above(self.wanted)
        # Selection skips most of a long row, which pays sooner where keys take two words.
        longest = 2 * target.select_length if self.key_bytes > WORD else target.top_length
        fills_gpu = estimate(self.rows) * WARP >= target.resident_threads // 4
        return (
            self.order.ranks is not None
            and not self.job.is_small
            and kept <= WARP
            and kept * self.key_bytes <= 2 * target.sort_bytes
            and max(2 * kept, _EXACT_LENGTH) < self.length <= (longest if fills_gpu else target.select_length)
        )

    def team_top(self) -> Step:
        job, kept = self.job, power_above(self.wanted)
        batch = max(kept, min(_FEWEST_EACH, job.target.sort_bytes // self.key_bytes))
        scalar = self.scalar_packing
        lead = next((read for read in job.major if read in scalar.accesses), None)
        packing = best_packing(scalar, ragged=None, most=batch)
        # More members load whole sectors and fill the GPU, but each costs a merge.
        for_loads = 1
        if lead and fastest(job, lead, scalar.walked) in self.loops:
            size = lead.buffer.dtype.size
            by_length = min(power_below(self.length * size // (WARP * self.key_bytes)), _FEWEST_EACH)
            for_loads = max(min(PACK_BYTES // self.key_bytes, 2 * size), by_length)
        wanted = max(for_loads, power_above(ceil_div(job.target.resident_threads // 2, estimate(self.rows))))
        members = min(wanted, power_below(self.length // max(2 * batch, 3 * kept)), WARP)
        packs, _ = packing.walks(self.loops, batch // packing.vector)
        threads = min(_WARP_BLOCK, job.target.threads)
        reason = f"{members} threads share each row, and each keeps its best {kept} keys in registers."
        blocks = ceil_div(self.rows * members, threads)
        return job.launches(
            TeamTop(self.order, members, kept, packs, self.bounds),
            blocks=blocks,
            threads=threads,
            reason=reason,
        ), {}

    def team_sort(self) -> Step:
        job, order, length = self.job, self.order, self.length
        most = max(job.target.sort_bytes // self.key_bytes, 1)
        capacity = max(power_above(length), 2 * _FEWEST_EACH)
        # Many keys in a thread save shuffles, and few keep more threads busy.
        crowded = estimate(self.rows) * capacity // most >= job.target.resident_threads // 16
        each = min(
            most if crowded else max(min(_FEWEST_EACH, most), capacity // job.target.held_threads), capacity
        )
        if length <= _EXACT_LENGTH and not job.is_small:
            each = capacity = length
        if surely_equal(length, capacity) and not job.is_small:
            # With its length known, a full row needs no guards.
            extents = tuple(job.nest.extents[loop] for loop in self.loops)
            order = replace(order, elements=Walk(tuple(self.loops), extents[1:], length))
        members = capacity // each
        threads = members if members > WARP else min(_WARP_BLOCK, job.target.threads)
        reason = f"{members} threads sort each row in registers, {each} keys each."
        blocks = ceil_div(self.rows * members, threads)
        return job.launches(TeamSort(order, members, each), blocks=blocks, threads=threads, reason=reason), {}

    def select(self) -> Step:
        job, target = self.job, self.job.target
        self.order = replace(self.order, indexed=True, narrow=False)
        unroll = target.select_unroll * 8 // max(self.key_bytes, 8)
        usual = self.span.usual if self.span else self.length
        unroll = min(unroll, power_above(ceil_div(usual, WARP))) if self.span else unroll
        args = [job.arg(name, 0) for name in ("count", "chunks", "hop", "parts", "source", "sink")]
        launches: list[Launch] = []
        count, source, end = self.length, 0, 0
        while True:
            chunks = ceil_div(count, WARP * unroll)
            filling = target.resident_threads // (2 * WARP) // self.rows
            parts = greatest(least(filling, chunks // _CHUNKS_FOR_EACH_PART), 1)
            bounds = () if launches else self.bounds
            hop = ANY_HOP if bounds else golden_hop(chunks)
            job.values.update(zip(args, (count, chunks, hop, parts, source, end), strict=True))
            tiling = Select(self.order, bounds, unroll, not launches, parts == 1, *args)
            threads = min(_WARP_BLOCK, target.threads)
            launches += job.launches(
                tiling,
                blocks=ceil_div(self.rows * parts * WARP, threads),
                threads=threads,
                reason=f"A warp keeps the best of each of {parts} parts of a row.",
                workspace=(Buffer(KEYS, UINT8),) if launches or parts > 1 else (),
            )
            if parts == 1:
                return launches, {KEYS: end * self.key_bytes} if end else {}
            count, source, end = parts * WARP, end, end + self.rows * parts * WARP
