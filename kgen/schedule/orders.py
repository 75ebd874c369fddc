"""Plans for nests that need their rows in order. The method follows the length of a row."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from kgen.dtypes import UINT8, UINT32
from kgen.formulas import gcd
from kgen.ir.nodes import walk
from kgen.lower.nest import Buffer, Pick, Read
from kgen.target import PACK_BYTES
from kgen.tile.job import Job, Launch, Step, ceil_div, in_position_order, power_above, power_below
from kgen.tile.kernel import BINS, KEYS, TALLIES, Moves, Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest
from kgen.tile.walks import WARP, Int, Walk

# A row of at most this many is sorted by a network made for its exact length.
_EXACT_LENGTH = 9
_FEWEST_EACH = 8
_WARP_BLOCK = 128
# Indices below this fit in a word beside a 16-bit key and the sign of zero.
_NARROW_LENGTH = 2**15
_TALLY_BYTES = 32
# Counting pays once a row is this many times as long as its bins. A block counts this many tiles.
_FILLS_BINS = 4
_COUNTED_TILES = 8
_CHUNKS_FOR_EACH_PART = 8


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


@dataclass(frozen=True)
class Select(Tiling):
    """A warp keeps the best 32 keys of a row, or of a part of one."""

    order: Order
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


@dataclass(frozen=True)
class LongSort(Tiling):
    """One phase of a merge sort through memory, and of what is then picked from the sorted rows."""

    order: Order
    phase: Literal["clear", "count", "runs", "merge", "longest", "first", "finish"]
    each: int
    tiles: Int
    # Which half of KEYS has the sorted runs, and the tiles in one of them.
    side: Int
    width: Int
    # A row whose keys span no more than this is counted, and not sorted. 0 if none is.
    bins: int

    @property
    def skips_counted_rows(self) -> bool:
        return self.bins > 0 and self.phase in ("runs", "merge")

    def moves(self) -> Moves:
        phase = self.phase
        reads_keys = phase in ("merge", "longest") or (phase == "finish" and self.order.ranks is not None)
        workspace = {
            KEYS: (reads_keys / 2, (phase in ("runs", "merge")) / 2),
            BINS: (phase in ("count", "longest"), phase in ("clear", "count")),
        }
        skips = phase == "first" or self.skips_counted_rows
        return Moves(phase in ("count", "runs", "first"), phase == "finish", workspace, skips)


def plan_order(job: Job) -> Step:
    planner = Ordering(in_position_order(job))
    length, target = planner.length, job.target
    if planner.suits_team_top:
        return planner.team_top()
    if planner.order.ranks and planner.wanted <= WARP and length > target.select_length:
        return planner.select()
    return (
        planner.team_sort() if length * planner.key_bytes <= target.block_sort_bytes else planner.long_sort()
    )


def golden_hop(count: int) -> int:
    """A step that visits all of `count` places in a circle. Those of the golden ratio spread most evenly."""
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
    def suits_team_top(self) -> bool:
        """Whether a small share of the row is wanted, which fits in a thread, and rows are many."""
        target, kept = self.job.target, power_above(self.wanted)
        # Selection skips most of a long row, which pays sooner where keys take two words.
        longest = 2 * target.select_length if self.key_bytes > WORD else target.top_length
        fills_gpu = self.rows * WARP >= target.resident_threads // 4
        return (
            self.order.ranks is not None
            and not self.job.is_small
            and kept <= WARP
            and kept * self.key_bytes <= 2 * target.sort_bytes
            and max(2 * kept, _EXACT_LENGTH) < self.length <= (longest if fills_gpu else target.select_length)
        )

    def team_top(self) -> Step:
        job, nest, kept = self.job, self.job.nest, power_above(self.wanted)
        batch = max(kept, min(_FEWEST_EACH, job.target.sort_bytes // self.key_bytes))
        reads = [node for node in walk([self.source]) if isinstance(node, Read) and nest.along_row(node)]
        lead = next((read for read in job.major if read in reads), None)
        scalar = Packing(job, (*nest.parallel, *self.loops), self.loops[-1], (), tuple(reads))
        packing = best_packing(scalar, ragged=None, most=batch)
        # More members load whole sectors and fill the GPU, but each costs a merge.
        for_loads = 1
        if lead and fastest(job, lead, scalar.walked) in self.loops:
            size = lead.buffer.dtype.size
            by_length = min(power_below(self.length * size // (WARP * self.key_bytes)), _FEWEST_EACH)
            for_loads = max(min(PACK_BYTES // self.key_bytes, 2 * size), by_length)
        wanted = max(for_loads, power_above(ceil_div(job.target.resident_threads // 2, self.rows)))
        members = min(wanted, power_below(self.length // max(2 * batch, 3 * kept)), WARP)
        packs, _ = packing.walks(self.loops, batch // packing.vector)
        threads = min(_WARP_BLOCK, job.target.threads)
        reason = f"{members} threads share each row, and each keeps its best {kept} keys in registers."
        blocks = ceil_div(self.rows * members, threads)
        return job.launches(
            TeamTop(self.order, members, kept, packs), blocks=blocks, threads=threads, reason=reason
        ), {}

    def team_sort(self) -> Step:
        job, order, length = self.job, self.order, self.length
        most = max(job.target.sort_bytes // self.key_bytes, 1)
        capacity = max(power_above(length), 2 * _FEWEST_EACH)
        # Many keys in a thread save shuffles, and few keep more threads busy.
        crowded = self.rows * capacity // most >= job.target.resident_threads // 16
        each = min(
            most if crowded else max(min(_FEWEST_EACH, most), capacity // job.target.held_threads), capacity
        )
        if length <= _EXACT_LENGTH and not job.is_small:
            each = capacity = length
        if length == capacity and not job.is_small:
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
        names = ("count", "chunks", "hop", "parts", "source", "sink")
        args = [job.arg(name, 0) for name in names]
        launches: list[Launch] = []
        count, source, end = self.length, 0, 0
        while True:
            chunks = ceil_div(count, WARP * unroll)
            parts = max(
                min(target.resident_threads // (2 * WARP) // self.rows, chunks // _CHUNKS_FOR_EACH_PART), 1
            )
            hop = golden_hop(chunks)
            job.values.update(zip(args, (count, chunks, hop, parts, source, end), strict=True))
            tiling = Select(self.order, unroll, not launches, parts == 1, *args)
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

    def long_sort(self) -> Step:
        job, target, key = self.job, self.job.target, self.source.key
        self.order = replace(self.order, narrow=False)
        threads = target.threads
        each = power_below(target.merge_bytes // self.key_bytes // threads)
        tiles = ceil_div(self.length, threads * each)
        wants_mode = bool(self.picks & {"mode", "argmode"})
        # A row that is counted is never sorted, so nothing else can be picked from it.
        only_mode = wants_mode and self.picks <= {"mode", "argmode", "selected"}
        counts = only_mode and not key.is_float and self.length * key.size >= _FILLS_BINS * target.bins * WORD
        row_blocks, side, width = job.arg("tiles", 1), job.arg("side", 0), job.arg("width", 1)
        stored = self.key_bytes if self.order.indexed else key.size
        scratch = {KEYS: 2 * self.rows * self.length * stored, TALLIES: self.rows * _TALLY_BYTES}
        scratch |= {BINS: self.rows * target.bins * WORD} if counts else {}
        workspace = tuple(Buffer(name, UINT32 if name == BINS else UINT8) for name in scratch)

        def phase(name: Any, per_row: int, blocks: int | None = None) -> list[Launch]:
            job.values[row_blocks] = per_row
            tiling = LongSort(self.order, name, each, row_blocks, side, width, target.bins * counts)
            reason = f"Rows are too long for a block, so they are merged in memory: {name}."
            return job.launches(
                tiling,
                blocks=blocks or self.rows * per_row,
                threads=threads,
                reason=reason,
                workspace=workspace,
            )

        chunks = ceil_div(tiles, _COUNTED_TILES)
        launches = phase("clear", 1) + (phase("count", chunks) if counts else []) + phase("runs", tiles)
        while job.values[width] < tiles:
            launches += phase("merge", tiles)
            job.values[side], job.values[width] = 1 - job.values[side], 2 * job.values[width]
        launches += phase("longest", tiles) if wants_mode else []
        launches += phase("first", chunks) if "argmode" in self.picks else []
        return launches + phase("finish", 1, ceil_div(self.rows * self.wanted, threads)), scratch
