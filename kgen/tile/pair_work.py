"""What a nest of pairs takes, whatever its tile: the values of each side, the states, and the instructions.

A side's values are *held* in the registers of every thread that needs them, or *staged* in shared memory
once for the whole block.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.ir.nodes import Apply, Cast, Node, Reducer, is_call, merges_by, walk
from kgen.lower.narrow import narrow
from kgen.lower.nest import Fold, Read, Store
from kgen.lower.pairs import Loops, Pairs
from kgen.passes import costs
from kgen.target import PACK_BYTES
from kgen.tile.job import Job, ceil_div, power_above
from kgen.tile.packing import WORD, Packing, best_packing, fastest
from kgen.tile.walks import WARP

# In instructions: an access to global memory with its address, a store to shared memory, a branch, and
# ranking a value that beats a row's leaders.
GLOBAL_ACCESS, _SHARED_STORE, _BRANCH, _LEADER = 9, 3, 6, 150
# What a word of an operand costs without tiles: in a serial loop, in a reduction that shares it among a few
# rows, and in an ordering, which waits for each.
_DEEP_WORD, _SHALLOW_WORD, _ORDERING_WORD = 4, 1.3, 14
# The share of the time that lanes work.
_BUSY = 0.8


@dataclass(frozen=True)
class SideValues:
    """The values that depend on one side alone."""

    held: tuple[Node, ...]
    staged: tuple[Node, ...]
    # Held too, but only once the depth is done.
    late: tuple[Node, ...]


@dataclass(frozen=True)
class Work:
    job: Job
    pairs: Pairs

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """Of the batch, the rows, the columns and the depth."""
        pairs = self.pairs
        return tuple(map(pairs.nest.points, (pairs.batch, pairs.rows, pairs.columns, pairs.depth)))

    @cached_property
    def sides(self) -> tuple[SideValues, ...]:
        return tuple(map(self._values, self.pairs.sides))

    def _values(self, side: Loops) -> SideValues:
        pairs = self.pairs
        for_pairs = tuple(pairs.one_sided(pairs.pair_work, side))
        if not pairs.depth:
            return SideValues(for_pairs, (), ()) if side == pairs.rows else SideValues((), for_pairs, ())
        for_terms = pairs.one_sided(pairs.term_work, side)
        held = tuple(value for value in for_terms if value.axes.isdisjoint(pairs.depth))
        staged = tuple(value for value in for_terms if value not in held)
        return SideValues(held, staged, tuple(value for value in for_pairs if value not in held))

    @cached_property
    def packings(self) -> tuple[Packing, ...]:
        """How each side's staged values are read. A lane is along the depth.

        Held values are read one by one, which leaves the compiler free to spread them over register banks.
        """
        return tuple(map(self._packing, self.pairs.sides, self.sides))

    def _packing(self, side: Loops, values: SideValues) -> Packing:
        job, pairs = self.job, self.pairs
        reads = tuple(node for node in walk(values.staged) if isinstance(node, Read))
        lead = max(reads, key=pairs.nest.footprint, default=None)
        lane = pairs.depth[-1] if lead and fastest(job, lead, side + pairs.depth) in pairs.depth else None
        base = Packing(job, pairs.batch + side + pairs.depth, lane, pairs.unrolled, reads)
        return best_packing(base, ragged=None, most=PACK_BYTES // WORD)

    @property
    def record(self) -> tuple[int, bool]:
        """With no depth, a column's values lie together: their alignment, and whether padding follows.

        Threads that read neighbouring records use different banks if those are an odd number of packs long.
        """
        size = self.staged_words[1] * WORD or PACK_BYTES
        return min(power_above(size), PACK_BYTES), ceil_div(size, PACK_BYTES) % 2 == 0

    @cached_property
    def swept(self) -> Sequence[Fold]:
        """The folds over the columns."""
        return self.pairs.nest.stages[0] if self.pairs.sweeps and self.pairs.nest.stages else ()

    @cached_property
    def passes(self) -> int:
        """How often the innermost loop runs over a step, to make fresh states that join the running ones.

        That suits a reducer with several sweeps, and keeps a long float sum accurate. With 0, the loop runs
        once and extends the running states.
        """
        folds = self.pairs.deep or self.swept
        most = max((len(fold.reducer.sweeps) for fold in folds), default=0)
        if most > 1 and self._innermost(most) < self._innermost(1):
            return most
        return int(not self.pairs.depth and any(_rounds(fold.reducer) for fold in folds))

    # Registers, in words.

    @cached_property
    def _narrowed(self) -> Mapping[Node, Node]:
        return narrow(self.pairs.nest, self.job.scalars, lambda at: replace(at, dtype=self.job.index))

    def _copies(self, loops: Iterable[str]) -> int:
        return self.pairs.nest.points(set(loops).intersection(self.pairs.unrolled))

    def _words(self, values: Iterable[Node]) -> int:
        return sum(self._copies(v.axes) * ceil_div(self._narrowed[v].dtype.size, WORD) for v in values)

    def _state_words(self, folds: Iterable[Fold]) -> int:
        narrowed = (self._narrowed[fold] for fold in folds)
        fields = (slot for fold in narrowed if isinstance(fold, Fold) for slot in fold.reducer.fields)
        return sum(ceil_div(slot.dtype.size, WORD) for slot in fields)

    @cached_property
    def staged_words(self) -> tuple[int, ...]:
        return tuple(self._words(side.staged) for side in self.sides)

    @cached_property
    def held_words(self) -> tuple[int, ...]:
        return tuple(self._words(side.held) for side in self.sides)

    @cached_property
    def pair_words(self) -> int:
        return self._state_words(self.pairs.deep)

    @cached_property
    def row_words(self) -> int:
        """What a sweep keeps for a row: its states, or a key of its order and the value to beat."""
        if order := self.pairs.nest.sorted:
            return 3 * ceil_div(order.key.size, WORD)
        return self._state_words(self.swept) * self.pairs.nest.points(self.pairs.carried)

    # Instructions.

    def _computing(self, nodes: Iterable[Node]) -> int:
        return sum(self._copies(node.axes) * _instructions(node) for node in nodes)

    def _taking_in(self, fold: Fold, passes: int) -> int:
        reducer = fold.reducer
        if takes_sweeps(reducer, passes):
            each = sum(_instructions(node) for sweep in reducer.sweeps for node in walk(sweep.step))
        else:
            each = sum(map(_instructions, walk(reducer.lift + reducer.combine))) + _BRANCH
        return self._copies({*fold.axes, *fold.loops}) * (each + bool(fold.where))

    def _paired(self, roots: Sequence[Node], taken_by: Sequence[Fold], passes: int) -> int:
        nodes = [node for node in self.pairs.paired(roots) if node not in self.pairs.deep]
        inner = sum(self._taking_in(n, len(n.reducer.sweeps)) for n in nodes if isinstance(n, Fold))
        taken = sum(self._taking_in(fold, passes) for fold in taken_by)
        return max((self._computing(nodes) + inner) * max(passes, 1) + taken, 1)

    def _innermost(self, passes: int) -> int:
        pairs = self.pairs
        return self._paired(pairs.term_work or pairs.pair_work, pairs.deep or self.swept, passes)

    @cached_property
    def innermost(self) -> int:
        """For each term of a pair, or with no depth for each pair."""
        return self._innermost(self.passes)

    @cached_property
    def finishing(self) -> int:
        """For each pair, after the depth."""
        return self._paired(self.pairs.pair_work, self.swept, 0) if self.pairs.depth else 0

    @cached_property
    def staging(self) -> tuple[float, ...]:
        """For one element of each side."""
        each = []
        for side, words, packing in zip(self.sides, self.staged_words, self.packings, strict=True):
            nodes = walk(side.staged)
            loads = self._computing(node for node in nodes if isinstance(node, Read))
            saved = loads - loads / packing.vector
            each.append(self._computing(nodes) - saved + words * _SHARED_STORE)
        return tuple(each)

    @cached_property
    def ranking(self) -> float:
        """For each row, in every lane of its warp. Of n values, about k * log(n / k) lead when they come."""
        nest = self.pairs.nest
        if not (nest.sorted and nest.sorted.rank):
            return 0
        wanted = nest.points(nest.sorted.rank.axes)
        return _LEADER * wanted * (self.lengths[2] // wanted).bit_length() * math.log(2)

    # Cycles.

    def _cycles(self, loading: float) -> float:
        """With no part of the device left empty, and this many more instructions for each term."""
        (batch, rows, columns, depth), target = self.lengths, self.job.target
        each = depth * (loading + self.innermost) + self.finishing
        lanes = target.multiprocessors * target.lane_rate * _BUSY
        return batch * rows * (columns * each + WARP * self.ranking) / lanes

    def handing_over(self, size: int) -> float:
        """One more kernel, which reads this many bytes that the one before stores."""
        target = self.job.target
        return target.combining_cycles + 2 * size / (target.memory_rate * target.multiprocessors)

    @cached_property
    def untiled_cycles(self) -> float:
        """If every pair loaded its own operands."""
        word = _ORDERING_WORD if self.ranking else _DEEP_WORD if self.pairs.depth else _SHALLOW_WORD
        return self._cycles(sum(self.staged_words) * word)

    @cached_property
    def stored_cycles(self) -> float:
        """If a deep sweep stored its matrix first. Scratch is worth saving, so it counts twice."""
        size = math.prod(self.lengths[:3]) * self.pair_words * WORD
        if not (self.pairs.sweeps and self.pairs.depth) or size > self.job.target.stored_product_bytes:
            return math.inf
        return self._cycles(self.innermost / 4) + 2 * self.handing_over(size)


def takes_sweeps(reducer: Reducer, passes: int) -> bool:
    """Whether there are passes enough for a reducer's sweeps. If not, it lifts and combines each element."""
    return 0 < len(reducer.sweeps) <= max(passes, 1)


def _rounds(reducer: Reducer) -> bool:
    merges = (merges_by(reducer, i) for i, slot in enumerate(reducer.fields) if slot.dtype.is_float)
    return not reducer.ordered and any(merge not in ("minimum", "maximum") for merge in merges)


def _instructions(node: Node) -> int:
    if isinstance(node, Read | Store):
        return GLOBAL_ACCESS
    if isinstance(node, Cast):
        return node.dtype.is_float != node.value.dtype.is_float
    # These only modify an operand of the next instruction.
    is_free = is_call(node, "abs", "negative", "logical_not", "logical_and") and not node.dtype.is_int
    return costs.instructions(node) if isinstance(node, Apply) and not is_free else 0
