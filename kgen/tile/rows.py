"""How a nest with a row lies in memory: which loop lanes follow, and what a thread must keep."""

import math
from collections.abc import Iterable
from dataclasses import replace

from kgen.ir.nodes import Node
from kgen.lower.narrow import narrow
from kgen.lower.nest import Fold, Position, Read, Store
from kgen.tile.job import Job, ceil_div, in_position_order
from kgen.tile.packing import (
    PACK_BYTES,
    WORD,
    Packing,
    Ragged,
    best_packing,
    fastest,
    short_loops,
    unrolled_inner_loops,
)
from kgen.tile.walks import Patch

# The most that the states of one thread's results may take.
_STATE_BYTES = 128
# Combining states larger than this costs a block as much as several batches of loads do.
_LIGHT_STATE_BYTES = 32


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


class Rows:
    def __init__(self, job: Job) -> None:
        job = in_position_order(job)
        nest = job.nest
        lead = next((access for access in job.major if nest.along_row(access)), job.major[0])
        short = short_loops(job, nest.parallel + nest.row)
        if set(nest.row) <= set(short):
            short = []
        # The loops that threads share out, with the lane last.
        self.parallel = [loop for loop in nest.parallel if loop not in short]
        self.row = [loop for loop in nest.row if loop not in short]
        lane = fastest(job, lead, self.parallel + self.row) or self.row[-1]
        for loops in (self.parallel, self.row):
            loops.sort(key=lambda loop: loop == lane)
        self.across = lane in self.parallel
        self.element_bytes = lead.buffer.dtype.size
        self.job = job = trusting_order(job, [*self.row, *(loop for loop in nest.row if loop in short)])
        nest = job.nest

        self.stores_rows = any(map(nest.along_row, nest.stores))
        self.revisits = self.stores_rows or len(nest.stages) > 1
        self.short_results = nest.points(set(short) & set(nest.parallel))
        self.state_bytes = max(state_bytes(job, stage) for stage in nest.stages)
        unrolled = (*short, *unrolled_inner_loops(job, nest.points(short)))
        accesses = tuple(a for a in nest.accesses if isinstance(a, Read) or nest.along_row(a))
        self._base = Packing(job, (*self.parallel, *self.row), lane, unrolled, accesses)

    def packings(self) -> list[Packing]:
        """The best packing, and then the best with no edges, for when those cannot be held."""
        ways: list[Ragged] = ["edges", None] if not self.across else [None if self.stores_rows else "overlap"]
        most = PACK_BYTES
        if self.across:
            most = max(min(most, _STATE_BYTES // (self.state_bytes * self.short_results)), 1)
            # Results are stored one at a time, which suits only narrow packs if they are many.
            if any(isinstance(a, Store) and not self.job.nest.along_row(a) for a in self.job.major):
                most = min(most, WORD)
        return [best_packing(self._base, ragged=ragged, most=most) for ragged in ways]

    def steps(self, packing: Packing, loops: list[str]) -> int:
        return math.prod(
            packing.steps if loop == packing.lane else self.job.nest.extents[loop] for loop in loops
        )

    def results_each(self, packing: Packing) -> int:
        return self.short_results * (packing.vector if self.across else 1)

    def is_light(self, packing: Packing) -> bool:
        return self.state_bytes * self.results_each(packing) <= _LIGHT_STATE_BYTES

    def streamed(self, packing: Packing) -> list[Patch]:
        """The loads along the row that come from memory. The others are shared by many rows, and cached."""
        loads = packing.loads(self.job.nest.row)
        return [patch for patch in loads if patch.access in self.job.major] or loads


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
