"""How a nest with a row lies in memory: which loop lanes follow, and what a thread must keep."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kgen.formulas import gcd
from kgen.ir.nodes import Node, walk
from kgen.lower.comparisons import clamp_compared
from kgen.lower.loops import split_loop
from kgen.lower.narrow import narrow
from kgen.lower.nest import Access, Fold, Position, Read, Store, where_of
from kgen.target import PACK_BYTES, SECTOR_BYTES
from kgen.tile.factors import work_of
from kgen.tile.job import Job, ceil_div, in_position_order
from kgen.tile.packing import WORD, Packing, best_packing, fastest, short_loops, unrolled_inner_loops
from kgen.tile.walks import Patch

# The most that the states of one thread's results may take.
_STATE_BYTES = 128
# Combining states larger than this costs a block as much as several batches of loads do.
_LIGHT_STATE_BYTES = 32
# The pieces that `load_straddling` loads, and the points of its packs.
STRADDLED_BYTES = _STRADDLED_POINTS = 8
# The most that those packs may add to a short lane, by overlapping.
_MOST_OVERLAP = 1.25


def row_is_short(job: Job) -> bool:
    """Whether one thread should unroll the whole row, while packs run across several rows."""
    nest, short = job.nest, job.target.short_loop
    points, lead = nest.points(nest.row), job.major[0]
    if job.is_small:
        return False
    across = fastest(job, lead, nest.parallel + nest.row) in nest.parallel
    return (
        points <= short or (points <= 2 * short and across) or points * lead.buffer.dtype.size <= WORD * short
    )


def stores_turn_rows(job: Job) -> bool:
    """Whether the rows are read in one direction and stored in the other, which takes a map's tiles."""
    nest, loops = job.nest, job.nest.parallel + job.nest.row
    stores = [access for access in job.major if access in nest.row_stores]
    if job.is_small or job.target.is_cpu or not stores or not (stored := fastest(job, stores[0], loops)):
        return False

    def is_turned(read: Access) -> bool:
        lane, at, size = fastest(job, read, loops), where_of(read), read.buffer.dtype.size
        if not lane or (lane in nest.row) == (stored in nest.row) or abs(at.stride(lane)) != 1:
            return False
        shortest = min(nest.extents[lane], nest.extents[stored])
        return abs(at.stride(stored)) * size >= SECTOR_BYTES and shortest > 2 * job.target.short_loop

    reads = [access for access in job.major if isinstance(access, Read)]
    turned, target = sum(map(is_turned, reads)), job.target
    # A block that holds several rows uses whole sectors of a turned read, at a cycle for each element.
    if stored in nest.row and nest.points(nest.row) <= target.threads:
        work = work_of(filter(nest.along_row, nest.nodes)) / target.lane_rate
        return turned > sum(read.buffer.dtype.size for read in reads) / target.memory_rate + work
    return turned > 0


def with_square_patches(job: Job) -> Job:
    """Where two large reads are contiguous along different loops, gives a thread whole packs of both.

    The second's loop is split, so that its inner part is a short loop that packs run across.
    """
    nest, loops = job.nest, job.nest.parallel + job.nest.row
    reads = [access for access in job.major if isinstance(access, Read) and nest.along_row(access)]
    is_one_pass = len(nest.stages) == 1 and not (nest.row_stores or nest.cross_folds)
    if job.is_small or not (is_one_pass and reads) or not (lane := fastest(job, reads[0], loops)):
        return job
    for read in reads[1:]:
        own, at, size = fastest(job, read, loops), where_of(read), read.buffer.dtype.size
        if own and at.stride(own) == 1 and abs(at.stride(lane)) * size >= SECTOR_BYTES:
            points = gcd(nest.extents[own], min(PACK_BYTES // size, job.target.short_loop))
            if 2 < points < nest.extents[own] and not short_loops(job, loops):
                return job.with_nest(split_loop(nest, own, points))
    return job


def _taps(job: Job) -> list[str]:
    """The parallel loops that only shift a window along the row, as in a filter's gradient.

    The nearest comes first. A thread that has several of their results works out what those share once.
    """
    nest = job.nest
    if job.is_small or len(nest.stages) != 1 or nest.row_stores or nest.cross_folds:
        return []
    reads = [access for access in job.major if isinstance(access, Read) and nest.along_row(access)]
    steps = {
        loop: abs(step)
        for read in reads
        if not read.gather and nest.points(read.at.axes) * read.buffer.dtype.size >= 2 * nest.footprint(read)
        for loop, step in where_of(read).strides
        if loop in nest.parallel and any(loop not in other.axes for other in reads)
    }
    return sorted(steps, key=lambda loop: (steps[loop], loop))


def with_short_taps(job: Job) -> Job:
    """A long loop of taps is split, so that a thread can take its inner part."""
    for loop in _taps(job)[:1]:
        length = job.nest.extents[loop]
        parts = [
            n
            for n in range(job.target.short_loop, 2, -1)
            if length > job.target.short_loop and length % n == 0
        ]
        if parts:
            return job.with_nest(split_loop(job.nest, loop, parts[0]))
    return job


class Rows:
    def __init__(self, job: Job) -> None:
        job = in_position_order(job.with_nest(clamp_compared(job.nest, job.scalars)))
        nest = job.nest
        lead = next((access for access in job.major if nest.along_row(access)), job.major[0])
        short = short_loops(job, nest.parallel + nest.row)
        if set(nest.row) <= set(short):
            short = []
        for tap in _taps(job):
            short += [tap] * (tap not in short and nest.points([*short, tap]) <= job.target.short_loop)
        # The loops that threads share out, with the lane last.
        self.parallel = [loop for loop in nest.parallel if loop not in short]
        self.row = [loop for loop in nest.row if loop not in short]
        drawn = None if nest.along_row(lead) else next(filter(job.draws_along, self.row), None)
        lane = drawn or fastest(job, lead, self.parallel + self.row) or self.row[-1]
        for loops in (self.parallel, self.row):
            loops.sort(key=lambda loop: loop == lane)
        self.across = lane in self.parallel
        self.element_bytes = lead.buffer.dtype.size
        self.job = job = trusting_order(job, [*self.row, *(loop for loop in nest.row if loop in short)])
        nest = job.nest

        self.stores_rows = bool(nest.row_stores)
        # Whether a last pass over the row follows its stages.
        self.ends_along_row = self.stores_rows or bool(nest.cross_folds)
        self.revisits = self.ends_along_row or len(nest.stages) > 1
        self.short_results = nest.points(set(short) & set(nest.parallel))
        self.state_bytes = max((state_bytes(job, stage) for stage in nest.stages), default=WORD)
        self.cross_bytes = state_bytes(job, nest.cross_folds) if nest.cross_folds else 0
        unrolled = (*short, *unrolled_inner_loops(job, nest.points(short)))
        moved = (access for access in nest.accesses if access not in nest.cross_stores)
        accesses = tuple(access for access in moved if isinstance(access, Read) or nest.along_row(access))
        self.base = Packing(job, (*self.parallel, *self.row), lane, unrolled, accesses)

    def packings(self) -> Iterator[Packing]:
        """The best packing, and then one for when that cannot be held: with no edges, or fewer results."""
        if not self.across:
            most = max(min(PACK_BYTES, _STATE_BYTES // max(self.cross_bytes, 1)), 1)
            yield best_packing(self.base, ragged="edges", most=most)
            yield best_packing(self.base, ragged=None, most=most)
            return
        # Results are stored one at a time, which suits only narrow packs if they are many.
        many = any(isinstance(a, Store) and not self.job.nest.along_row(a) for a in self.job.major)
        for room in (_LIGHT_STATE_BYTES,) if self.cross_bytes else (_STATE_BYTES, _LIGHT_STATE_BYTES):
            most = max(min(WORD if many else PACK_BYTES, room // (self.state_bytes * self.short_results)), 1)
            usual = best_packing(self.base, ragged=None if self.ends_along_row else "overlap", most=most)
            yield self._straddling(usual, most) or usual

    def _straddling(self, usual: Packing, most: int) -> Packing | None:
        """Packs of small elements that the usual costs rule out, if their loads can straddle."""
        aligned = all(patch.alignment >= WORD for patch in self.streamed(usual))
        if aligned or self.job.is_small or self.element_bytes >= WORD:
            return None
        most = min(most, self.job.schedule.vector or most, usual.length)
        for vector in (_STRADDLED_POINTS, STRADDLED_BYTES // self.element_bytes):
            packing = replace(self.base, vector=vector, overlap=usual.length % vector > 0)
            repeats_little = packing.steps * vector <= usual.length * _MOST_OVERLAP
            if vector <= most and repeats_little and self.straddles(packing):
                return packing
        return None

    def straddles(self, packing: Packing) -> bool:
        """Whether misaligned packs can be cut from the aligned pieces around them.

        Those reach a few bytes past a pack. A row's last step is loaded otherwise, so none leaves the array.
        """
        job = self.job
        shifted = [patch for patch in packing.loads(job.nest.row) if patch.run and patch.alignment < WORD]

        def can_straddle(patch: Patch) -> bool:
            read, size = patch.access, patch.access.buffer.dtype.size
            plain = isinstance(read, Read) and not (read.guard or read.gather or patch.repeats)
            rises = all(where_of(read).stride(loop) * size >= STRADDLED_BYTES for loop in self.row)
            return plain and rises and patch.length * size % STRADDLED_BYTES == 0

        # Two 16-bit loads serve a word well enough, and leave more registers for states of several fields.
        simple = all(len(fold.reducer.fields) == 1 for stage in job.nest.stages for fold in stage)
        pays = self.across and not self.revisits and (simple or self.element_bytes == 1)
        fits = packing.registers(packing.patches) <= job.target.pack_registers
        return pays and fits and bool(shifted) and all(map(can_straddle, shifted))

    def steps(self, packing: Packing, loops: list[str]) -> int:
        return math.prod(
            packing.steps if loop == packing.lane else self.job.nest.extents[loop] for loop in loops
        )

    def results_each(self, packing: Packing) -> int:
        return self.short_results * (packing.vector if self.across else 1)

    def own_row_loops(self, packing: Packing) -> list[str]:
        """The loops of the row that lie within one pack."""
        return [loop for loop in self.job.nest.row if loop == packing.lane or loop in packing.unrolled]

    def crossing_registers(self, packing: Packing) -> int:
        """What one pack takes, with the cross states of its points."""
        states = packing.points(self.own_row_loops(packing)) * self.cross_bytes // WORD
        return packing.registers(packing.loads(self.job.nest.row)) + states

    def result_registers(self, packing: Packing) -> int:
        """What a thread with several results keeps for them: states, what follows from those, and loads."""
        along = packing.registers(packing.loads(self.job.nest.row))
        states = 2 * self.results_each(packing) * self.state_bytes // WORD
        return states + packing.registers(packing.loads()) - along if self.results_each(packing) > 1 else 0

    def is_light(self, packing: Packing) -> bool:
        return self.state_bytes * self.results_each(packing) <= _LIGHT_STATE_BYTES

    def streamed(self, packing: Packing) -> list[Patch]:
        """The loads along the row that come from memory. The others are shared by many rows, and cached."""
        loads = packing.loads(self.job.nest.row)
        return [patch for patch in loads if patch.access in self.job.major] or loads

    def kept(self, packing: Packing) -> list[Patch]:
        """The loads that a held row keeps in registers. What only its stores use can come late."""
        folded = {*walk(fold for stage in self.job.nest.stages for fold in stage)}
        streamed = self.streamed(packing)
        return [p for p in packing.loads(self.job.nest.row) if p in streamed or p.access in folded]


def state_bytes(job: Job, folds: Iterable[Fold]) -> int:
    """The size of the struct that holds these folds' states, whose fields are laid out widest first."""
    new = narrow(job.nest, job.scalars, lambda at: replace(at, dtype=job.index))
    narrowed = [fold for fold in map(new.get, folds) if isinstance(fold, Fold)]
    sizes = [max(slot.dtype.size, WORD) for fold in narrowed for slot in fold.reducer.fields]
    return ceil_div(sum(sizes), max(sizes)) * max(sizes)


def trusting_order(job: Job, visited: list[str]) -> Job:
    """Drops the shortcut of each outer fold that needs an order which memory does not give."""

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(node, Fold) and node.reducer.ordered and job.nest.is_outer(old)):
            return node
        at = node.args[-1]
        assert isinstance(at, Position)
        strides = [at.stride(loop) for loop in visited]
        if strides == sorted(strides, reverse=True):
            return node
        return replace(node, reducer=replace(node.reducer, sweeps=()))

    return job.with_nest(job.nest.rewritten(change))
