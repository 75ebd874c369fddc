"""Plans for rows that are too long for a block: a sort through memory, and what is picked from it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from kgen.dtypes import UINT8, UINT32
from kgen.formulas import estimate, greatest, surely_at_most
from kgen.lower.nest import Buffer
from kgen.schedule.orders import Order, Ordering, plan_in_registers
from kgen.schedule.selections import plan_selection, suits_blocks
from kgen.schedule.starts import plan_starts
from kgen.tile.job import Job, Launch, Step, ceil_div, in_position_order, power_above, power_below
from kgen.tile.kernel import BINS, COUNTERS, DIGIT_SUMS, DIGITS, KEYS, TALLIES, Moves, Tiling
from kgen.tile.packing import WORD
from kgen.tile.walks import Int

_TALLY_BYTES = 32
# Counting pays once a row is this many times as long as its bins. A block counts this many tiles.
_FILLS_BINS = 4
_COUNTED_TILES = 8
_FEWEST_KEYS = 4

Phase = Literal["clear", "count", "runs", "merge", "digits", "move", "longest", "first", "finish"]


@dataclass(frozen=True)
class Radix:
    """One pass, which sorts by the digit of `bits` bits above `shift`."""

    bits: int
    shift: Int
    # The digits whose counts one thread keeps.
    own: int
    # The tiles in the part of a row that one block counts.
    part_tiles: Int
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
    # For a pass of a radix sort, and for one of a merge sort the tiles in a sorted run.
    radix: Radix | None = None
    width: Int = 1

    @property
    def skips_counted_rows(self) -> bool:
        return self.bins > 0 and self.phase in ("runs", "merge", "digits", "move")

    def moves(self) -> Moves:
        phase, radix, copy = self.phase, self.radix, 1 / max(self.copies, 1)
        if radix is None:
            reads_keys = phase in ("merge", "longest") or (phase == "finish" and self.order.ranks is not None)
            workspace = {
                KEYS: (copy * reads_keys, copy * (phase in ("runs", "merge"))),
                BINS: (phase in ("count", "longest"), phase in ("clear", "count")),
            }
            skips = phase == "first" or self.skips_counted_rows
            return Moves(phase in ("count", "runs", "first"), phase == "finish", workspace, skips)
        is_move = phase == "move"
        stores = is_move and radix.is_last and self.order.ranks is not None
        workspace = {
            KEYS: (copy * (not radix.is_first), copy * (is_move and not stores)),
            DIGITS: (not is_move, not is_move),
            DIGIT_SUMS: (is_move, not is_move),
        }
        return Moves(radix.is_first, stores, workspace, self.skips_counted_rows)


def plan_order(job: Job) -> Step:
    ordering = Ordering(in_position_order(job))
    if "start" in ordering.picks:
        return plan_starts(ordering)
    if suits_blocks(ordering):
        return plan_selection(ordering)
    if in_registers := plan_in_registers(ordering):
        return in_registers
    ordering.order = replace(ordering.order, narrow=False)
    # A pass of either takes about as long. One takes a pass for each digit, and the other for each doubling.
    by_radix, by_merges = _RadixSorter(ordering), _MergeSorter(ordering)
    # Beside a key of one word, an index costs the comparisons of a merge much more than it costs digits.
    merges_pay = by_merges.passes + (ordering.order.indexed and by_radix.key.size <= WORD) <= by_radix.passes
    return (by_merges if merges_pay else by_radix).plan()


class _Sorter(ABC):
    """Sorts rows in memory, and picks from them."""

    # The copies of the keys that it keeps.
    copies = 2

    def __init__(self, ordering: Ordering, each: int) -> None:
        self.ordering, self.order, self.job, self.each = ordering, ordering.order, ordering.job, each
        self.rows, self.length, self.key = ordering.rows, ordering.length, ordering.source.key
        target = self.target = self.job.target
        self.tiles = ceil_div(self.length, target.threads * each)
        self.wants_mode = bool(ordering.picks & {"mode", "argmode"})
        # A row that is counted is never sorted, so nothing else can be picked from it.
        only_mode = self.wants_mode and ordering.picks <= {"mode", "argmode", "selected"}
        fills_bins = self.length * self.key.size >= _FILLS_BINS * target.bins * WORD
        self.bins = target.bins if only_mode and not self.key.is_float and fills_bins else 0
        self.row_blocks, self.side = self.job.arg("tiles", 0), self.job.arg("side", 0)

    def own_scratch(self) -> dict[str, int]:
        return {}

    @abstractmethod
    def sort(self) -> list[Launch]: ...

    @property
    def adds_to_tallies(self) -> bool:
        return self.wants_mode

    @property
    def stores_results(self) -> bool:
        return False

    @cached_property
    def scratch(self) -> dict[str, int]:
        stored = self.ordering.key_bytes if self.order.indexed else self.key.size
        sizes = {
            KEYS: self.copies * self.rows * self.length * stored,
            TALLIES: self.rows * _TALLY_BYTES * self.adds_to_tallies,
            BINS: self.rows * self.bins * WORD,
        }
        return {name: size for name, size in (sizes | self.own_scratch()).items() if size}

    def plan(self) -> Step:
        chunks = ceil_div(self.tiles, _COUNTED_TILES)
        launches = self.phase("clear", 1) if self.adds_to_tallies else []
        launches += self.phase("count", chunks) if self.bins else []
        launches += self.sort()
        launches += self.phase("longest", self.tiles) if self.wants_mode else []
        launches += self.phase("first", chunks) if "argmode" in self.ordering.picks else []
        return launches + ([] if self.stores_results else self.phase("finish", 1)), self.scratch

    def phase(
        self, phase: Phase, row_blocks: int, radix: Radix | None = None, width: Int = 1
    ) -> list[Launch]:
        job, threads, rows = self.job, self.target.threads, self.rows
        job.values[self.row_blocks] = row_blocks
        return job.launches(
            LongSort(
                self.order, phase, self.each, self.row_blocks, self.side, self.copies, self.bins, radix, width
            ),
            blocks=ceil_div(rows * self.ordering.wanted, threads) if phase == "finish" else rows * row_blocks,
            threads=threads,
            reason=f"Rows are too long for a block, so they are sorted in memory: {phase}"
            + (f", {radix.bits} bits at a time." if radix else "."),
            workspace=tuple(
                Buffer(name, UINT8 if name in (KEYS, TALLIES) else UINT32) for name in self.scratch
            ),
            resident=self.target.radix_blocks if radix else 0,
        )


class _MergeSorter(_Sorter):
    def __init__(self, ordering: Ordering) -> None:
        target = ordering.job.target
        super().__init__(ordering, power_below(target.merge_bytes // ordering.key_bytes // target.threads))
        self.passes = 1 + (self.tiles - 1).bit_length()

    @property
    def adds_to_tallies(self) -> bool:
        return self.wants_mode or bool(self.ordering.source.where and not self.order.ranks)

    def sort(self) -> list[Launch]:
        launches, values, width = self.phase("runs", self.tiles), self.job.values, self.job.arg("width", 1)
        for number in range(1, self.passes):
            launches += self.phase("merge", self.tiles, width=width)
            values[self.side], values[width] = number % 2, 2**number
        return launches


class _RadixSorter(_Sorter):
    def __init__(self, ordering: Ordering) -> None:
        target = ordering.job.target
        each = min(power_below(target.radix_bytes // ordering.key_bytes // target.threads), target.radix_keys)
        tiles = ceil_div(ordering.length, target.threads * each)
        is_brief = (
            surely_at_most(tiles, target.recounted_tiles)
            and estimate(ordering.rows * tiles) <= target.multiprocessors
        )
        # Otherwise a few rows are cut finer, so that every multiprocessor has a tile.
        share = ceil_div(estimate(ordering.rows * ordering.length), target.multiprocessors * target.threads)
        super().__init__(ordering, each if is_brief else min(each, max(power_above(share), _FEWEST_KEYS)))
        bits = self._key_bits()
        self.passes = ceil_div(bits, target.radix_bits)
        self.digit_bits = ceil_div(bits, self.passes)
        self.own_digits = ceil_div(2**self.digit_bits, target.threads)
        self.copies = min(self.passes - self.stores_results, 2)
        # The blocks that count all run at once. Those that move keys take one tile each, in order, so that
        # the sectors which neighbouring tiles share are written at about the same time.
        most_parts = greatest(target.multiprocessors * target.radix_blocks // self.rows, 1)
        self.part_tiles = ceil_div(self.tiles, most_parts)
        self.parts = ceil_div(self.tiles, self.part_tiles)
        self.group = 0 if is_brief else target.radix_group

    def _key_bits(self) -> int:
        """Those up to the highest in which two selected keys can differ."""
        source = self.ordering.source
        low, high = self.job.ranges.where(source.where)(source.value)
        return 8 * self.key.size if self.key.is_float or low < 0 else max(high.bit_length(), 1)

    @property
    def stores_results(self) -> bool:
        return self.order.ranks is not None

    def own_scratch(self) -> dict[str, int]:
        rows, sizes = self.rows, {}
        if self.copies and self.ordering.source.where:
            sizes[TALLIES] = rows * _TALLY_BYTES
        if self.group:
            groups, table = ceil_div(self.parts, self.group), self.target.threads * self.own_digits * WORD
            sizes[DIGITS] = rows * self.parts * table
            sizes[DIGIT_SUMS] = rows * (self.tiles + self.parts + groups) * table
            sizes[COUNTERS] = rows * groups * WORD
        return sizes

    def sort(self) -> list[Launch]:
        job, launches = self.job, list[Launch]()
        shift, part_tiles = job.arg("shift", 0), job.arg("tiles_in_part", self.part_tiles)
        for number in range(self.passes):
            job.values[shift] = number * self.digit_bits
            radix = Radix(self.digit_bits, shift, self.own_digits, part_tiles, self.group, number == 0, False)
            launches += self.phase("digits", self.parts, radix) if self.group else []
            launches += self.phase("move", self.tiles, replace(radix, is_last=number == self.passes - 1))
            job.values[self.side] = number % 2
        return launches
