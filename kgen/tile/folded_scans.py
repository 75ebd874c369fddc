"""The tiles in which a scan can be folded as it runs, and about how long each takes.

A block takes a few rows from end to end, a tile of steps at a time. Each thread keeps some of a row's states.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.ir.nodes import Apply, Cast, Node, walk
from kgen.lower.folded_scans import FoldedNest, Stage
from kgen.lower.nest import Fold, where_of
from kgen.passes.costs import instructions
from kgen.target import PACK_BYTES, REGISTERS, SECTOR_BYTES
from kgen.tile.job import Job, ceil_div, power_above, power_below
from kgen.tile.packing import WORD, fastest
from kgen.tile.rows import state_bytes
from kgen.tile.walks import WARP

# The steps that a thread takes at once, which lie side by side in shared memory.
RUN = 4
_THREADS = (256, 128, 64, 32)
# A multiprocessor's schedulers. With one warp, each is idle this much longer than it is busy.
_SCHEDULERS, _STALLS = 4, 0.4
# In instructions: a load or a store with its address, what a tile costs each thread beside its steps, and a
# value that is not staged. In cycles: what a block waits at each tile, or half with another beside it.
_ACCESS, _TILE, _UNSTAGED, _WAIT = 6, 60, 100, 1000
_MOST_REGISTERS, _BATCH = 232, 800


def _work(nodes: Iterable[Node]) -> int:
    return sum(instructions(node) for node in nodes if isinstance(node, Apply | Cast))


@dataclass(frozen=True)
class Sided:
    """A nest, and the loop along which a tile has several rows."""

    job: Job
    side: str | None

    @classmethod
    def options(cls, job: Job) -> list["Sided"]:
        nest = cls(job, None).nest
        sides = [loop for loop in nest.rows if all(loop in fold.loops for fold in nest.across_rows)]
        return [cls(job, side) for side in sides] or [cls(job, None)]

    @cached_property
    def nest(self) -> FoldedNest:
        return FoldedNest(self.job.nest, *self.job.nest.folded)

    def length(self, loop: str | None) -> int:
        return self.job.nest.extents[loop] if loop else 1

    @cached_property
    def stages(self) -> list[Stage]:
        return self.nest.stages(self.side)

    @cached_property
    def outlets(self) -> tuple[Stage, Stage, Stage]:
        """The stores of a tile: of folds along the states, of folds across the rows, and of every state."""
        nest, side = self.nest, [self.side] if self.side else []
        return (
            Stage((*side, nest.steps), nest.step_stores),
            Stage((nest.states, nest.steps), nest.stores_of(nest.across_rows)),
            Stage((nest.states, *side, nest.steps), tuple(replace(s, value=s.at) for s in nest.state_stores)),
        )

    def lane(self, stage: Stage) -> str:
        """The loop along which its largest array is nearest to contiguous."""
        largest = sorted(stage.accesses, key=lambda access: -self.job.nest.footprint(access))
        lanes = (fastest(self.job, access, stage.loops) for access in largest)
        return next(filter(None, lanes), self.nest.steps)

    @cached_property
    def passes(self) -> list[tuple[Stage, str, int]]:
        """Each with its lane, and its instructions for one point."""
        stages = (stage for stage in (*self.stages, *self.outlets) if stage.values)
        return [(stage, self.lane(stage), _work(stage.nodes)) for stage in stages]

    @cached_property
    def state_work(self) -> int:
        """For one state at one step."""
        staged, terms = {value for stage in self.stages for value in stage.values}, self.nest.terms()
        own = walk(terms, lambda node: node in staged or self.nest.steps not in node.axes)
        return _work(node for node in own if node not in staged and self.nest.steps in node.axes) + len(terms)

    def _bytes(self, folds: list[Fold]) -> int:
        return state_bytes(self.job, folds) if folds else 0

    @cached_property
    def share_bytes(self) -> int:
        """What a thread leaves in shared memory at each step."""
        return self._bytes(self.nest.along_states)

    @cached_property
    def cell_bytes(self) -> int:
        """What it leaves for each of its states."""
        stored = sum(max(store.buffer.dtype.size, WORD) for store in self.nest.state_stores)
        return stored + self._bytes(self.nest.across_rows)


@dataclass(frozen=True)
class Tile:
    sided: Sided
    rows: int
    # The threads that share a row's states.
    groups: int
    steps: int
    parts: int = 1
    is_staged: bool = True

    @cached_property
    def each(self) -> int:
        return int(ceil_div(self.sided.length(self.sided.nest.states), self.groups))

    @property
    def runs(self) -> int:
        """Enough that their work hides the wait for shared memory."""
        return min(power_below(_BATCH // (RUN * self.each * self.sided.state_work)), self.steps // RUN)

    @property
    def threads(self) -> int:
        return self.rows * self.groups

    @cached_property
    def sides(self) -> dict[str | None, int]:
        nest = self.sided.nest
        return {self.sided.side: self.rows, nest.states: self.groups * self.each, nest.steps: self.steps}

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.sided.length(self.sided.side), self.rows)

    @property
    def blocks(self) -> int:
        """For each part."""
        sided = self.sided
        return sided.job.nest.points(loop for loop in sided.nest.rows if loop != sided.side) * self.row_tiles

    def points(self, stage: Stage) -> int:
        return math.prod(self.sides[loop] for loop in stage.loops)

    @cached_property
    def shared_bytes(self) -> int:
        sided = self.sided
        stages = sided.stages * self.is_staged
        staged = sum(self.points(s) * max(value.dtype.size, WORD) for s in stages for value in s.values)
        left = self.threads * (sided.share_bytes + self.each * sided.cell_bytes)
        return (staged // self.steps + left) * (self.steps // RUN | 1) * RUN

    def widest(self, stage: Stage, lane: str) -> int:
        """Packs that divide the tile, and leave some for every thread."""
        return min(math.gcd(self.sides[lane], PACK_BYTES), power_below(self.points(stage) // self.threads))

    @property
    def _loads(self) -> int:
        """Those of a thread, from shared memory at each step."""
        states = self.sided.nest.states
        return sum(len(s.values) * (self.each if states in s.loops else 1) for s in self.sided.stages)

    @cached_property
    def registers(self) -> int:
        waiting = sum(
            ceil_div(self.points(stage) * access.buffer.dtype.size, self.threads * WORD)
            for stage, _, _ in self.sided.passes
            for access in stage.accesses
            if stage is not self.sided.outlets[2]
        )
        left = self.sided.share_bytes + self.each * self.sided.cell_bytes
        return 40 + waiting + RUN * (self._loads + self.runs * left // WORD) + 3 * self.each

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= self.sided.job.target.block_shared_bytes

    def _instructions(self) -> float:
        """Those of one thread, for one tile."""
        sided = self.sided
        moved = self._loads + (sided.share_bytes + self.each * sided.cell_bytes) * 2 / WORD
        total = _TILE + self.steps * (
            self.each * sided.state_work + moved * (1 if self.is_staged else _UNSTAGED)
        )
        for stage, lane, work in sided.passes:
            moving = 0.0
            for access in stage.accesses:
                size, is_dense = access.buffer.dtype.size, abs(where_of(access).stride(lane)) <= 1
                run = self.sides[lane] * size if is_dense else size
                moving += (
                    _ACCESS * max(2 * SECTOR_BYTES / run, 1) / min(self.widest(stage, lane), run // size)
                )
            total += ceil_div(self.points(stage), self.threads) * (work + moving + len(stage.values))
        return total * max(self.registers / _MOST_REGISTERS, 1) ** 2

    @cached_property
    def cycles(self) -> float:
        sided, target = self.sided, self.sided.job.target
        blocks, warps = (
            ceil_div(self.blocks * self.parts, target.multiprocessors),
            self.threads / WARP / _SCHEDULERS,
        )
        room = min(
            target.block_shared_bytes // self.shared_bytes, REGISTERS // (self.registers * self.threads)
        )
        resident = max(min(blocks, room), 1)
        busy = self._instructions() * max(resident * warps, 1) * (1 + _STALLS / max(resident * warps, 1))
        tiles = ceil_div(sided.length(sided.nest.steps), self.steps * self.parts)
        once = (
            tiles * (busy + _WAIT / min(resident, 2)) * (ceil_div(blocks, resident) + blocks / resident) / 2
        )
        # About half of the wait for memory hides behind that.
        once += self._moving(sum(map(self._streamed, sided.passes))) / 2
        # Each block reads the totals of the parts before it, and each tile of rows leaves its part of a fold.
        totals = self.blocks * self.threads * self.each * WORD * self.parts**2
        crossed = 2 * sided.job.points / self.rows * WORD * len(sided.nest.across_rows)
        return self._moving(totals + crossed) + (
            once if self.parts == 1 else 1.6 * once + target.launch_cycles
        )

    @property
    def rank(self) -> tuple[bool, float, float]:
        sides = [((loop,), n) for loop, n in self.sides.items() if loop and loop != self.sided.nest.states]
        return not self.fits, self.sided.job.misfit(sides, self.threads), self.cycles

    def _moving(self, size: float) -> float:
        target = self.sided.job.target
        return size / (target.memory_rate * target.multiprocessors)

    def _streamed(self, tile_pass: tuple[Stage, str, int]) -> float:
        """The bytes of a pass in all tiles. Memory is slower to move short runs."""
        stage, lane, _ = tile_pass
        footprint = self.sided.job.nest.footprint
        return sum(
            footprint(a) * (1 + SECTOR_BYTES / (self.sides[lane] * a.buffer.dtype.size))
            for a in stage.accesses
        )


def tiles_of(sided: Sided) -> Iterator[Tile]:
    target, states, length = sided.job.target, sided.length(sided.nest.states), sided.length(sided.nest.steps)
    most_steps = min(max(power_above(length), RUN), target.folded_steps)
    fewest_parts = ceil_div(length, target.folded_chain)
    for threads in (n for n in _THREADS if n <= target.threads):
        for groups in (2**power for power in range(threads.bit_length())):
            is_used = groups < 2 * states if sided.side else groups == threads
            if not is_used or states > groups * target.folded_each:
                continue
            tile = Tile(sided, threads // groups, groups, most_steps)
            while not tile.fits and tile.steps > RUN:
                tile = replace(tile, steps=tile.steps // 2)
            # Values that fit in no tile are worked out where they are used.
            tile = replace(tile, is_staged=tile.fits)
            room = target.multiprocessors * target.folded_threads // (tile.blocks * threads)
            for steps in (n for n in (tile.steps, tile.steps // 2, tile.steps // 4) if n >= RUN):
                yield replace(tile, steps=steps, parts=fewest_parts)
                if (parts := min(room, length // steps)) > max(fewest_parts, 2):
                    yield replace(tile, steps=steps, parts=parts)
