"""Plans for rows that are too long for a block: a radix sort through memory, and what is picked from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from kgen.dtypes import UINT8, UINT32
from kgen.lower.nest import Buffer
from kgen.schedule.orders import Order, Ordering, plan_in_registers
from kgen.schedule.starts import plan_starts
from kgen.tile.job import Job, Launch, Step, ceil_div, in_position_order, power_below
from kgen.tile.kernel import BINS, COUNTERS, DIGIT_SUMS, DIGITS, INDICES, KEYS, TALLIES, Moves, Tiling
from kgen.tile.packing import WORD
from kgen.tile.walks import Int

_TALLY_BYTES = 32
# Counting pays once a row is this many times as long as its bins. A block counts this many tiles.
_FILLS_BINS = 4
_COUNTED_TILES = 8

Phase = Literal["clear", "count", "digits", "move", "longest", "first", "finish"]


@dataclass(frozen=True)
class Radix:
    """One pass, which sorts by the digit of `bits` bits above `shift`."""

    bits: int
    shift: Int
    # The digits whose counts one thread keeps.
    own: int
    # The keys in one block's part of a row.
    span: Int
    # The parts whose counts are added up together. With 0, each block counts the whole row by itself.
    group: int
    # The first pass works out the keys, and leaves out those that are masked.
    is_first: bool
    is_last: bool

    @property
    def recounts(self) -> bool:
        return self.group == 0


@dataclass(frozen=True)
class LongSort(Tiling):
    """One phase of the sort, or of what is then picked from the sorted rows."""

    order: Order
    phase: Phase
    each: int
    # The blocks of each row.
    tiles: Int
    # Which of the copies in KEYS is the latest, and how many there are.
    side: Int
    copies: int
    # A row whose keys span no more than this is counted, and not sorted. 0 if none is.
    bins: int
    radix: Radix | None

    @property
    def skips_counted_rows(self) -> bool:
        return self.bins > 0 and self.radix is not None

    def moves(self) -> Moves:
        phase, radix, copy = self.phase, self.radix, 1 / max(self.copies, 1)
        if radix is None:
            workspace = {
                KEYS: (copy * (phase == "longest"), 0.0),
                BINS: (phase in ("count", "longest"), phase in ("clear", "count")),
            }
            return Moves(phase in ("count", "first"), phase == "finish", workspace, phase == "first")
        is_move = phase == "move"
        stores = is_move and radix.is_last and self.order.ranks is not None
        read, written = copy * (not radix.is_first), copy * (is_move and not stores)
        workspace = {KEYS: (read, written), INDICES: (read * is_move, written)}
        workspace |= {DIGITS: (not is_move, not is_move), DIGIT_SUMS: (is_move, not is_move)}
        return Moves(radix.is_first, stores, workspace, self.skips_counted_rows)


def plan_order(job: Job) -> Step:
    ordering = Ordering(in_position_order(job))
    if "start" in ordering.picks:
        return plan_starts(ordering)
    return plan_in_registers(ordering) or _LongSorter(ordering).plan()


class _LongSorter:
    def __init__(self, ordering: Ordering) -> None:
        ordering.order = self.order = replace(ordering.order, narrow=False)
        self.ordering, self.job, self.target = ordering, ordering.job, ordering.job.target
        self.rows, self.length, self.key = ordering.rows, ordering.length, ordering.source.key
        target = self.target
        self.each = min(
            power_below(target.radix_bytes // ordering.key_bytes // target.threads), target.radix_keys
        )
        self.tiles = ceil_div(self.length, target.threads * self.each)
        self.passes = ceil_div(self.key_bits, target.radix_bits)
        self.digit_bits = ceil_div(self.key_bits, self.passes)
        # The last pass stores the results if they are ranks.
        self.copies = min(self.passes - (self.order.ranks is not None), 2)
        # All the blocks run at once, and each takes the same number of tiles.
        most_parts = max(target.multiprocessors * target.radix_blocks // self.rows, 1)
        self.part_tiles = ceil_div(self.tiles, most_parts)
        self.parts = ceil_div(self.tiles, self.part_tiles)
        is_brief = self.tiles <= target.recounted_tiles and self.rows * self.parts <= target.multiprocessors
        self.group = 0 if is_brief or self.parts == 1 else target.radix_group
        self.own_digits = ceil_div(2**self.digit_bits, target.threads)
        self.wants_mode = bool(ordering.picks & {"mode", "argmode"})
        # A row that is counted is never sorted, so nothing else can be picked from it.
        only_mode = self.wants_mode and ordering.picks <= {"mode", "argmode", "selected"}
        fills_bins = self.length * self.key.size >= _FILLS_BINS * target.bins * WORD
        self.bins = target.bins if only_mode and not self.key.is_float and fills_bins else 0
        self.row_blocks, self.side, self.shift, self.span = (
            self.job.arg(name, 0) for name in ("tiles", "side", "shift", "span")
        )

    @cached_property
    def key_bits(self) -> int:
        """Those up to the highest in which two selected keys can differ."""
        source = self.ordering.source
        low, high = self.job.ranges.where(source.where)(source.value)
        return 8 * self.key.size if self.key.is_float or low < 0 else max(high.bit_length(), 1)

    @cached_property
    def scratch(self) -> dict[str, int]:
        rows, elements = self.rows, self.copies * self.rows * self.length
        sizes = {KEYS: elements * self.key.size} if self.copies else {}
        if self.copies and self.order.indexed:
            sizes[INDICES] = elements * WORD
        if self.wants_mode or (self.copies and self.ordering.source.where):
            sizes[TALLIES] = rows * _TALLY_BYTES
        if self.bins:
            sizes[BINS] = rows * self.bins * WORD
        if self.group:
            groups = ceil_div(self.parts, self.group)
            table = self.target.threads * self.own_digits * WORD
            sizes[DIGITS] = rows * self.parts * table
            sizes[DIGIT_SUMS] = rows * (self.parts + groups) * table
            sizes[COUNTERS] = rows * groups * WORD
        return sizes

    def plan(self) -> Step:
        values, chunks = self.job.values, ceil_div(self.tiles, _COUNTED_TILES)
        launches = self._phase("clear", 1) if self.wants_mode else []
        launches += self._phase("count", chunks) if self.bins else []
        values[self.span] = self.part_tiles * self.each * self.target.threads
        for number in range(self.passes):
            values[self.shift] = number * self.digit_bits
            radix = Radix(
                self.digit_bits, self.shift, self.own_digits, self.span, self.group, number == 0, False
            )
            launches += self._phase("digits", self.parts, radix) if self.group else []
            launches += self._phase("move", self.parts, replace(radix, is_last=number == self.passes - 1))
            values[self.side] = number % 2
        launches += self._phase("longest", self.tiles) if self.wants_mode else []
        launches += self._phase("first", chunks) if "argmode" in self.ordering.picks else []
        return launches + ([] if self.order.ranks else self._phase("finish", 1)), self.scratch

    def _phase(self, phase: Phase, row_blocks: int, radix: Radix | None = None) -> list[Launch]:
        job, threads = self.job, self.target.threads
        job.values[self.row_blocks] = row_blocks
        tiling = LongSort(
            self.order, phase, self.each, self.row_blocks, self.side, self.copies, self.bins, radix
        )
        return job.launches(
            tiling,
            blocks=ceil_div(self.rows, threads) if phase == "finish" else self.rows * row_blocks,
            threads=threads,
            reason=f"Rows are too long for a block, so their {self.key_bits}-bit keys are sorted in memory, "
            f"{self.digit_bits} bits at a time: {phase}.",
            workspace=tuple(
                Buffer(name, UINT8 if name in (KEYS, TALLIES) else UINT32) for name in self.scratch
            ),
            resident=self.target.radix_blocks if radix else 0,
        )
