"""The bytes that each of a plan's kernels moves, worked out from its nest, its launches and the scratch."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from kgen.call import Call
from kgen.explain.footprints import Pattern, covered
from kgen.explain.windows import halo_loads, within_reach
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Access, Fold, Nest, Read, Sorted, Store, where_of
from kgen.lower.parts import Parted
from kgen.lower.splits import PART
from kgen.runtime.arrays import layout_of
from kgen.schedule.planner import Plan
from kgen.schedule.stencils import Stencil
from kgen.target import SECTOR_BYTES
from kgen.tile.job import Job, Launch, ceil_div
from kgen.tile.kernel import Kernel, Moves


@dataclass(frozen=True)
class Moved:
    # The most that goes to or from memory, which moves whole sectors.
    size: int
    # What the kernel has a use for.
    used: int
    # What moves whatever the data is.
    certain: int

    @property
    def is_bound(self) -> bool:
        """Whether it may be noticeably less."""
        return self.certain < 0.99 * self.size

    def __add__(self, other: "Moved") -> "Moved":
        return Moved(self.size + other.size, self.used + other.used, self.certain + other.certain)


NOTHING = Moved(0, 0, 0)


@dataclass(frozen=True)
class Traffic:
    """Of one kernel's launches in a row."""

    launches: Sequence[Launch]
    reads: Mapping[str, Moved]
    writes: Mapping[str, Moved]
    # What its tiles load between them, counting an operand once for each tile that needs it.
    loads: Mapping[str, int]

    @property
    def total(self) -> Moved:
        return sum([*self.reads.values(), *self.writes.values()], NOTHING)


class Meter:
    def __init__(self, call: Call, plan: Plan) -> None:
        self.call, self.plan = call, plan
        self.jobs = list({id(launch.job): launch.job for launch in plan.launches}.values())

    def needed(self) -> Moved:
        """The bytes of the arguments and results that the call has a use for, each counted once."""
        accesses = [(job, access) for job in self.jobs for access in accesses_of(job.nest.stores)]
        own = (moved for name, moved in self._moved(accesses).items() if name not in self.plan.scratch)
        total = sum(own, NOTHING)
        return Moved(total.used, total.used, total.used - (total.size - total.certain))

    def kernels(self) -> Iterator[Traffic]:
        for _, of_job in groupby(self.plan.launches, lambda launch: id(launch.job)):
            groups = [list(own) for _, own in groupby(of_job, lambda launch: launch.kernel)]
            for i, launches in enumerate(groups):
                yield self._traffic(launches, is_first=i == 0, is_last=i == len(groups) - 1)

    def _traffic(self, launches: Sequence[Launch], is_first: bool, is_last: bool) -> Traffic:
        job, kernel = launches[0].job, launches[0].kernel
        moves = kernel.tiling.moves() or _usual_moves(kernel, is_first, is_last)
        rows = [node for node in job.nest.nodes if isinstance(node, Fold | Sorted)]
        accesses = accesses_of(rows) if moves.takes_rows else []
        accesses += accesses_of(job.nest.stores, rows) if moves.stores else []
        reads, writes = (
            self._moved((job, access) for access in accesses if isinstance(access, kind))
            for kind in (Read, Store)
        )
        if moves.skips or kernel.needs.bounds or any(isinstance(row, Fold) and row.bounded for row in rows):
            reads = {name: replace(moved, certain=0) for name, moved in reads.items()}
        # A grid that is too large for one launch is still one pass.
        passes = sum(not (kernel.first_block and launch.integers[-1]) for launch in launches)
        for name, shares in moves.workspace.items():
            for table, share in zip((reads, writes), shares, strict=True):
                if size := round(self.plan.scratch.get(name, 0) * share * passes):
                    table[name] = Moved(size, size, certain=0)
        return Traffic(launches, reads, writes, _tile_loads(job, kernel))

    def _moved(self, accesses: Iterable[tuple[Job, Access]]) -> dict[str, Moved]:
        by_buffer = defaultdict[str, dict[Any, _Touch]](dict)
        for job, access in accesses:
            by_buffer[access.buffer.name][id(job), access] = _Touch(within_reach(job, access), access)
        return {name: self._in_buffer(name, [*touches.values()]) for name, touches in by_buffer.items()}

    def _in_buffer(self, name: str, touches: Sequence["_Touch"]) -> Moved:
        item = touches[0].access.buffer.dtype.size
        start, steps = self._layout(name, item)

        def count(grain: int) -> tuple[int, int]:
            """With the gathers, and without them."""
            whole = Pattern.of(grain, start, item, steps)
            certain = covered([touch.pattern(grain, start) for touch in touches if not touch.gather], whole)
            gathered = sum(touch.most_gathered(grain, start, steps) for touch in touches if touch.gather)
            return min(certain + gathered, whole.size()), certain

        size, certain = count(SECTOR_BYTES)
        return Moved(size, count(item)[0], certain)

    def _layout(self, name: str, item: int) -> tuple[int, list[tuple[int, int]]]:
        """Where a buffer starts within a sector, and the stride in bytes and length of each dimension."""
        call = self.call
        if name in self.plan.scratch:
            return 0, [(item, self.plan.scratch[name] // item)]
        arrays = {**call.arrays, **dict(zip(call.program.outputs, call.destinations, strict=True))}
        if layout := layout_of(arrays[name]):
            return layout.address % SECTOR_BYTES, [*zip(layout.strides, layout.shape, strict=True)]
        return 0, [(item, math.prod(call.shapes.of(name)))]


@dataclass(frozen=True)
class _Touch:
    nest: Nest
    access: Access

    @property
    def gather(self) -> Node | None:
        return self.access.gather

    def pattern(self, grain: int, start: int) -> Pattern:
        """Of a gather, what it reads at one index."""
        at, item = where_of(self.access), self.access.buffer.dtype.size
        gathered = self.gather.axes if self.gather else frozenset()
        steps = ((s * item, self.nest.extents[loop]) for loop, s in at.strides if loop not in gathered)
        return Pattern.of(grain, start + at.offset * item, item, steps)

    def most_gathered(self, grain: int, start: int, steps: Iterable[tuple[int, int]]) -> int:
        """If no two indices are the same or near each other."""
        assert self.gather is not None
        each = self.pattern(grain, start)
        shifts = (stride for stride, _ in steps if abs(stride) >= each.run or each.steps)
        return self.nest.points(self.gather.axes) * each.size(shifts)


def accesses_of(roots: Iterable[Node], closed: Collection[Node] = ()) -> list[Access]:
    """Those under the roots and outside the `closed` nodes. A factor whose parts are stored is not read."""
    nodes = walk(roots, lambda node: node in closed or isinstance(node, Parted))
    parts = walk(part for node in nodes if isinstance(node, Parted) for part in node.parts)
    return [node for node in dict.fromkeys([*nodes, *parts]) if isinstance(node, Read | Store)]


def _usual_moves(kernel: Kernel, is_first: bool, is_last: bool) -> Moves:
    """A nest's first kernel takes in its rows, its last stores, and each hands the next its workspace."""
    stored = {store.buffer for store in kernel.stores if isinstance(store, Store)}
    shares = (1, 1) if is_first and is_last else (not is_first, not is_last)
    return Moves(is_first, is_last, {buffer.name: shares for buffer in kernel.writes if buffer not in stored})


def _tile_loads(job: Job, kernel: Kernel) -> Counter[str]:
    if isinstance(kernel.tiling, Stencil):
        return halo_loads(job, kernel.tiling)
    nest, loads = job.nest, Counter[str]()
    sides = kernel.tiling.reloaded_sides()
    for read in (access for access in accesses_of(nest.stores) if sides and isinstance(access, Read)):
        tiles = (
            ceil_div(nest.points(loops), length) for loops, length in sides if read.axes.isdisjoint(loops)
        )
        # The blocks that share a row each load what is the same all along it.
        parts = nest.extents[PART] if PART in nest.parallel and read.axes.isdisjoint((PART, *nest.row)) else 1
        loads[read.buffer.name] += nest.points(read.axes) * read.buffer.dtype.size * math.prod(tiles) * parts
    return loads
