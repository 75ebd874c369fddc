"""Register tiles for pairs. A block's threads form a grid, and each takes a few rows and columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from kgen.target import REGISTERS
from kgen.tile.job import ceil_div, power_above, power_below
from kgen.tile.packing import WORD
from kgen.tile.pair_work import GLOBAL_ACCESS, Work
from kgen.tile.walks import WARP

# The threads that keep a multiprocessor busy.
_BUSY_THREADS = 512
# What a thread needs for indices, addresses and loads on their way.
_SPARE_REGISTERS = 40
# In instructions: a word from shared memory, a turn of a loop, the wait at a barrier, a shuffle, and the
# cache's time for a line.
_SHARED_WORD, _TURN, _BARRIER, _SHUFFLE, _LINE = 0.5, 3, 100, 4, 4
# With a warp for each scheduler, lanes are idle for this share of the time that they work, and with more
# warps for less. Ranking waits for one shuffle after another, and a block that is alone for its staging.
_IDLE, _IDLE_RANKING, _IDLE_STAGING = 0.4, 1.5, 0.1
# The instructions of a loop's body, up to which it is unrolled, and beyond which a tile is too large.
_UNROLLED_BODY, _LARGEST_BODY = 640, 2048
_MOST_UNROLL = 8
# The rows and columns that a thread may take. With no depth, it takes its columns one by one.
_DEEP_SHARES = ((8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (1, 1))
_SHALLOW_SHARES = ((8, 1), (4, 1), (2, 1), (1, 1))


@dataclass(frozen=True)
class RegisterTile:
    work: Work
    # Down the rows and across the columns: the threads, and the elements that each takes.
    threads: tuple[int, int]
    each: tuple[int, int]
    # The blocks that share the nest's row, which is the columns of a sweep, and otherwise the depth.
    parts: int = 1

    @property
    def block_threads(self) -> int:
        return self.threads[0] * self.threads[1]

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The rows, columns and terms of a step."""
        work, target = self.work, self.work.job.target
        rows, columns = self.threads[0] * self.each[0], self.threads[1] * self.each[1]
        if not work.pairs.depth:
            fitting = power_below(target.shared_bytes // 2 // ((work.staged_words[1] + 4) * WORD))
            enough = max(power_above(work.lengths[2]), self.block_threads)
            return rows, min(fitting, target.staged_columns, enough), 1
        fitting = power_below(target.shared_bytes // max(self._term_bytes, 1))
        return rows, columns, min(fitting, target.staged_terms, power_above(work.lengths[3]))

    @property
    def _term_bytes(self) -> int:
        sides = zip(self.work.staged_words, self.threads, self.each, strict=True)
        return sum(words * WORD * (threads * each + 4) for words, threads, each in sides)

    @property
    def share(self) -> int:
        """The points of the nest's row in each part, as a whole number of steps."""
        axis = 1 if self.work.pairs.sweeps else 2
        return ceil_div(self.work.lengths[1 + axis], self.parts * self.shape[axis]) * self.shape[axis]

    @property
    def tiles(self) -> tuple[int, int]:
        down, across = map(ceil_div, self.work.lengths[1:3], self.shape)
        return down, 1 if self.work.pairs.sweeps else across

    @property
    def blocks(self) -> int:
        return self.parts * self.work.lengths[0] * math.prod(self.tiles)

    def _own(self, words: Sequence[int]) -> int:
        """A thread's words, given those of one element of each side."""
        return self.each[0] * words[0] + self.each[1] * words[1]

    @cached_property
    def registers(self) -> int:
        work, (rows, columns) = self.work, self.each
        states = rows * (columns * work.pair_words + work.row_words)
        fresh = rows * (columns * work.pair_words or work.row_words) * work.passes
        return _SPARE_REGISTERS + self._own(work.held_words) + self._own(work.staged_words) + states + fresh

    @property
    def resident(self) -> int:
        """The blocks that must fit on a multiprocessor together."""
        most = min(_BUSY_THREADS, self.work.job.target.threads_per_multiprocessor)
        return max(min(REGISTERS // self.registers, most) // self.block_threads, 1)

    @property
    def _body(self) -> int:
        """The instructions of one turn of the innermost loop."""
        return math.prod(self.each) * self.work.innermost

    @property
    def unroll(self) -> int:
        if self.work.pairs.nest.sorted and not self.work.pairs.depth:
            return 1  # Each turn ends in a branch, and has a copy of the code that ranks.
        return min(power_below(_UNROLLED_BODY // self._body), _MOST_UNROLL)

    @property
    def fits(self) -> bool:
        work, target = self.work, self.work.job.target
        rows, columns, terms = self.shape
        if self.registers > target.pair_registers or (self._body > _LARGEST_BODY and self.each != (1, 1)):
            return False
        if not work.pairs.depth:
            return columns >= self.threads[1]
        # Every thread stages the same number of a side's elements.
        return min(rows, columns) * terms >= self.block_threads and self._term_bytes <= target.shared_bytes

    @property
    def _thread_instructions(self) -> float:
        work, shape = self.work, self.shape
        _, _, columns, depth = work.lengths
        if self.parts > 1:
            columns, depth = (self.share, depth) if work.pairs.sweeps else (columns, self.share)
        turn = self._body + self._own(work.staged_words) * _SHARED_WORD + _TURN / self.unroll
        staged = (shape[0] * work.staging[0] + shape[1] * work.staging[1]) * shape[2]
        step = 2 * _BARRIER + staged / self.block_threads
        if work.pairs.depth:
            tile = depth * turn + ceil_div(depth, shape[2]) * step + math.prod(self.each) * work.finishing
            main = tile * (ceil_div(columns, shape[1]) if work.pairs.sweeps else 1)
        else:
            main = ceil_div(columns, self.threads[1]) * turn + ceil_div(columns, shape[1]) * step
        each_row = work.ranking or work.row_words * _SHUFFLE * math.log2(self.threads[1])
        held = self._own(work.held_words)
        # The longer the rows that a warp holds, the more lines each load touches, and the cache may lag.
        lines = held * min(work.held_words[0], WARP) / self.threads[1]
        return max(main + held * GLOBAL_ACCESS + self.each[0] * each_row, lines * _LINE)

    @cached_property
    def cycles(self) -> float:
        work, target = self.work, self.work.job.target
        threads = ceil_div(self.blocks, target.multiprocessors) * self.block_threads
        warps = min(threads, REGISTERS // self.registers) / target.lane_rate
        idle = (_IDLE_RANKING if work.pairs.nest.sorted else _IDLE) / warps
        idle += _IDLE_STAGING / min(threads // self.block_threads, self.resident)
        own = self._thread_instructions * threads / target.lane_rate * (1 + idle)
        if self.parts == 1:
            return own
        batch, rows, columns, _ = work.lengths
        words = self.parts * batch * rows * (work.row_words or columns * work.pair_words)
        return own + work.handing_over(words * WORD)


def register_tiles(work: Work) -> Iterator[RegisterTile]:
    """Every tile that fits, by itself and with the nest's row shared among enough blocks to fill the GPU."""
    pairs, target = work.pairs, work.job.target
    acrosses = (WARP,) if pairs.nest.sorted else (4, 16, WARP) if pairs.depth else (1, 4, WARP)
    blocks = sorted({max(target.threads // 2, WARP), target.threads})
    for threads, across, each in product(blocks, acrosses, _DEEP_SHARES if pairs.depth else _SHALLOW_SHARES):
        tile = RegisterTile(work, (threads // across, across), each)
        if not tile.fits:
            continue
        yield tile
        shared = replace(tile, parts=max(target.multiprocessors * tile.resident // tile.blocks, 1))
        if (parts := ceil_div(pairs.nest.points(pairs.nest.row), shared.share)) > 1 and not pairs.nest.sorted:
            yield replace(tile, parts=parts)
