"""Register tiles for pairs: what each side keeps where, what that takes, and how long it runs.

A block's threads form a grid, and each takes a few rows and columns. A side's values are *held* in the
registers of every thread that needs them, or *staged* in shared memory once for the whole block.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from kgen.ir.nodes import Apply, Cast, Node, is_call, walk
from kgen.lower.narrow import narrow
from kgen.lower.nest import Fold, Read, Store
from kgen.lower.pairs import Loops, Pairs
from kgen.tile.job import Job, ceil_div, power_above, power_below
from kgen.tile.packing import PACK_BYTES, WORD
from kgen.tile.walks import WARP

# A multiprocessor's registers, its schedulers, and the bytes that all of memory moves in a cycle.
_REGISTERS, _SCHEDULERS, _MEMORY_BYTES = 2**16, 4, 1400
# What a thread needs for indices, addresses and loads on their way, and the threads that are enough.
_SPARE_REGISTERS, _BUSY_THREADS = 40, 512
# Costs in instructions: a division, a root or a function from the library; a word from shared memory;
# a word from global memory, with its address; a turn of a loop; a barrier; and a shuffle.
_FUNCTION, _SHARED_WORD, _GLOBAL_WORD, _TURN, _BARRIER, _SHUFFLE = 10, 0.5, 5, 3, 20, 4
# A scheduler with one warp is idle for this share of the time that it works, and with more for less.
_IDLE = 0.5
# The instructions of a loop's body, up to which it is unrolled, and beyond which a tile is too large.
_UNROLLED_BODY, _LARGEST_BODY = 640, 2048
_MOST_UNROLL = 8


@dataclass(frozen=True)
class SideValues:
    """The values that depend on one side alone."""

    held: tuple[Node, ...]
    staged: tuple[Node, ...]
    # Held too, but only once the depth is done.
    late: tuple[Node, ...]


@dataclass(frozen=True)
class Work:
    """What one way of seeing a nest as pairs takes, whatever the tile."""

    job: Job
    pairs: Pairs

    @cached_property
    def sides(self) -> tuple[SideValues, SideValues]:
        return self._values(self.pairs.rows), self._values(self.pairs.columns)

    def _values(self, side: Loops) -> SideValues:
        pairs = self.pairs
        for_pairs = tuple(pairs.one_sided(pairs.pair_work, side))
        if not pairs.depth:
            return SideValues(for_pairs, (), ()) if side is pairs.rows else SideValues((), for_pairs, ())
        for_terms = pairs.one_sided(pairs.term_work, side)
        held = tuple(value for value in for_terms if value.axes.isdisjoint(pairs.depth))
        staged = tuple(value for value in for_terms if value not in held)
        return SideValues(held, staged, tuple(value for value in for_pairs if value not in held))

    @cached_property
    def _narrowed(self) -> Mapping[Node, Node]:
        return narrow(self.pairs.nest, self.job.scalars, lambda at: replace(at, dtype=self.job.index))

    def _copies(self, node: Node) -> int:
        return self.pairs.nest.points(node.axes.intersection(self.pairs.unrolled))

    def words(self, values: Iterable[Node]) -> int:
        return sum(self._copies(v) * ceil_div(self._narrowed[v].dtype.size, WORD) for v in values)

    def state_words(self, folds: Iterable[Fold]) -> int:
        narrowed = (self._narrowed[fold] for fold in folds)
        fields = (slot for fold in narrowed if isinstance(fold, Fold) for slot in fold.reducer.fields)
        return sum(ceil_div(slot.dtype.size, WORD) for slot in fields)

    def _instructions(self, nodes: Iterable[Node]) -> int:
        return sum(self._copies(node) * _instructions(node) for node in nodes)

    def _taking_in(self, folds: Iterable[Fold]) -> int:
        total = 0
        for fold in folds:
            reducer = fold.reducer
            rules = reducer.sweeps[0].step if len(reducer.sweeps) == 1 else reducer.lift + reducer.combine
            points = self.pairs.nest.points({*fold.axes, *fold.loops}.intersection(self.pairs.unrolled))
            total += points * (sum(map(_instructions, walk(rules))) + bool(fold.where))
        return total

    def _paired(self, roots: Sequence[Node], taken_by: Sequence[Fold]) -> int:
        nodes = [node for node in self.pairs.paired(roots) if node not in self.pairs.deep]
        folds = [node for node in nodes if isinstance(node, Fold)]
        return max(self._instructions(nodes) + self._taking_in([*folds, *taken_by]), 1)

    @cached_property
    def swept(self) -> Sequence[Fold]:
        """The folds over the columns."""
        return self.pairs.nest.stages[0] if self.pairs.sweeps and self.pairs.nest.stages else ()

    @cached_property
    def per_term(self) -> int:
        return self._paired(self.pairs.term_work, self.pairs.deep)

    @cached_property
    def per_pair(self) -> int:
        return self._paired(self.pairs.pair_work, self.swept) + bool(self.pairs.nest.sorted)

    @cached_property
    def per_element(self) -> tuple[int, ...]:
        """To stage one element of each side."""
        return tuple(self._instructions(walk(side.staged)) for side in self.sides)

    @cached_property
    def staged_words(self) -> tuple[int, ...]:
        return tuple(self.words(side.staged) for side in self.sides)

    @cached_property
    def held_words(self) -> tuple[int, ...]:
        return tuple(self.words(side.held) for side in self.sides)

    @cached_property
    def pair_words(self) -> int:
        return self.state_words(self.pairs.deep)

    @cached_property
    def row_words(self) -> int:
        """What a sweep keeps for a row: its states, or a key of its order and the value to beat."""
        if order := self.pairs.nest.sorted:
            return 3 * ceil_div(order.key.size, WORD)
        return self.state_words(self.swept) * self.pairs.nest.points(self.pairs.carried)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """Of the batch, the rows, the columns and the depth."""
        pairs = self.pairs
        return tuple(map(pairs.nest.points, (pairs.batch, pairs.rows, pairs.columns, pairs.depth)))

    @property
    def record(self) -> tuple[int, bool]:
        """With no depth, a column's values lie together: their alignment, and whether padding follows.

        Threads that read neighbouring records use different banks if those are an odd number of packs long.
        """
        size = self.staged_words[1] * WORD
        return min(power_above(size), PACK_BYTES), ceil_div(size, PACK_BYTES) % 2 == 0

    @property
    def untiled_cycles(self) -> float:
        """If every pair loaded its own operands."""
        batch, rows, columns, depth = self.lengths
        loads = sum(self.staged_words) * self.job.target.untiled_word
        each = self.per_pair + depth * (loads + self.per_term * bool(self.pairs.depth))
        return batch * rows * columns * each / (self.job.target.multiprocessors * _SCHEDULERS * WARP)


def _instructions(node: Node) -> int:
    if isinstance(node, Read | Store):
        return _GLOBAL_WORD
    if not isinstance(node, Apply):
        return isinstance(node, Cast) and node.dtype.is_float != node.value.dtype.is_float
    if node.function.ulps or is_call(node, "divide", "sqrt", "floor_divide", "remainder"):
        return _FUNCTION
    # These modify an operand of the next instruction.
    return not (is_call(node, "abs", "negative", "logical_not", "logical_and") and not node.dtype.is_int)


@dataclass(frozen=True)
class RegisterTile:
    """One way to share pairs among threads."""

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
        """The rows, columns and terms of a step. A step with no depth has many columns, taken one by one."""
        work, target = self.work, self.work.job.target
        rows, columns = self.threads[0] * self.each[0], self.threads[1] * self.each[1]
        if not work.pairs.depth:
            record = work.staged_words[1] * WORD + PACK_BYTES
            return rows, min(power_below(target.shared_bytes // 2 // record), target.staged_columns), 1
        fitting = power_below(target.shared_bytes // max(self.term_bytes, 1))
        return rows, columns, min(fitting, target.staged_terms, power_above(work.lengths[3]))

    @property
    def term_bytes(self) -> int:
        sides = zip(self.work.staged_words, self.threads, self.each, strict=True)
        return sum(words * WORD * (threads * each + 4) for words, threads, each in sides)

    @property
    def share(self) -> int:
        """The points of the nest's row in each part, as a whole number of steps."""
        axis = 1 if self.work.pairs.sweeps else 2
        return ceil_div(self.work.lengths[1 + axis], self.parts * self.shape[axis]) * self.shape[axis]

    @property
    def tiles(self) -> tuple[int, int]:
        _, rows, columns, _ = self.work.lengths
        return ceil_div(rows, self.shape[0]), 1 if self.work.pairs.sweeps else ceil_div(
            columns, self.shape[1]
        )

    @property
    def blocks(self) -> int:
        return self.parts * self.work.lengths[0] * self.tiles[0] * self.tiles[1]

    @cached_property
    def registers(self) -> int:
        work, (rows, columns) = self.work, self.each
        sides = zip(self.each, work.held_words, work.staged_words, strict=True)
        operands = sum(each * (held + staged) for each, held, staged in sides)
        return _SPARE_REGISTERS + operands + rows * (columns * work.pair_words + work.row_words)

    @property
    def resident(self) -> int:
        """The blocks that run together on a multiprocessor."""
        threads = min(
            _REGISTERS // self.registers, _BUSY_THREADS, self.work.job.target.threads_per_multiprocessor
        )
        return max(threads // self.block_threads, 1)

    @property
    def body(self) -> int:
        """The instructions of one turn of the innermost loop."""
        work = self.work
        return self.each[0] * self.each[1] * (work.per_term if work.pairs.depth else work.per_pair)

    @property
    def unroll(self) -> int:
        if self.work.pairs.nest.sorted and not self.work.pairs.depth:
            return 1  # Each turn ends in a branch, and has a copy of the code that ranks.
        return min(power_below(_UNROLLED_BODY // self.body), _MOST_UNROLL)

    @property
    def fits(self) -> bool:
        work, target = self.work, self.work.job.target
        rows, columns, terms = self.shape
        small = self.body <= _LARGEST_BODY or self.each == (1, 1)
        if self.registers > target.pair_registers or not small:
            return False
        if not work.pairs.depth:
            return columns >= self.threads[1]
        # Every thread stages the same number of a side's elements.
        return min(rows, columns) * terms >= self.block_threads and self.term_bytes <= target.shared_bytes

    @cached_property
    def cycles(self) -> float:
        work, target = self.work, self.work.job.target
        _, _, columns, depth = work.lengths
        if self.parts > 1:
            columns, depth = (self.share, depth) if work.pairs.sweeps else (columns, self.share)
        loaded = sum(each * words for each, words in zip(self.each, work.staged_words, strict=True))
        turn = self.body + loaded * _SHARED_WORD + _TURN / self.unroll
        elements = sum(length * cost for length, cost in zip(self.shape, work.per_element, strict=False))
        step = 2 * _BARRIER + elements * self.shape[2] / self.block_threads
        if work.pairs.depth:
            tile = (
                depth * turn
                + ceil_div(depth, self.shape[2]) * step
                + self.each[0] * self.each[1] * work.per_pair
            )
            thread = tile * (ceil_div(columns, self.shape[1]) if work.pairs.sweeps else 1)
        else:
            thread = ceil_div(columns, self.threads[1]) * turn + ceil_div(columns, self.shape[1]) * step
        thread += (
            sum(each * words for each, words in zip(self.each, work.held_words, strict=True)) * _GLOBAL_WORD
        )
        thread += self.each[0] * work.row_words * _SHUFFLE * self.threads[1].bit_length()
        blocks, warps = ceil_div(self.blocks, target.multiprocessors), self.block_threads / WARP / _SCHEDULERS
        # Warps of one block stage at the same time, so they cover for each other less than other blocks do.
        covering = min(blocks, self.resident) * warps**0.5
        return float(thread * blocks * warps * (1 + _IDLE / covering) + self._combining_cycles)

    @property
    def _combining_cycles(self) -> float:
        work = self.work
        if self.parts == 1:
            return 0
        batch, rows, columns, _ = work.lengths
        words = batch * rows * (work.row_words if work.pairs.sweeps else columns * work.pair_words)
        return work.job.target.combining_cycles + 2 * self.parts * words * WORD / _MEMORY_BYTES


def register_tiles(work: Work) -> Iterator[RegisterTile]:
    """Every tile that fits, by itself and with the nest's row shared among enough blocks to fill the GPU."""
    pairs, target = work.pairs, work.job.target
    acrosses = (WARP,) if pairs.nest.sorted else (4, 16, WARP) if pairs.depth else (1, 4, WARP)
    shapes = (
        [(8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (1, 1)] if pairs.depth else [(8, 1), (4, 1), (2, 1), (1, 1)]
    )
    for threads, across, each in product({target.threads, max(target.threads // 2, WARP)}, acrosses, shapes):
        tile = RegisterTile(work, (threads // across, across), each)
        if not tile.fits:
            continue
        yield tile
        length = pairs.nest.points(pairs.nest.row)
        shared = replace(tile, parts=max(target.multiprocessors * tile.resident // tile.blocks, 1))
        if (parts := ceil_div(length, shared.share)) > 1 and not pairs.nest.sorted:
            yield replace(tile, parts=parts)
