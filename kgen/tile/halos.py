"""A stage's tile in shared memory, with its halo: how it is laid out, and how it is filled from memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import GROUPS, DType
from kgen.formulas import surely_equal
from kgen.ir.nodes import Const, Node
from kgen.ir.ranges import within
from kgen.ir.stencils import Side, Staged, taps_of
from kgen.lower.nest import Access, Read, where_of
from kgen.tile.job import Job
from kgen.tile.walks import Int


@dataclass(frozen=True)
class Layout:
    """How a stage or the results lie, whatever the size of the tile.

    A *line* runs along the last side that moves with the tile, and holds all of the sides after it.
    """

    sides: tuple[Side, ...]
    # Where the line's sides start, and the elements at each point of its first.
    line: int
    channels: int

    @property
    def lane(self) -> Side:
        return self.sides[self.line]

    @property
    def rows(self) -> tuple[Side, ...]:
        return self.sides[: self.line]

    @property
    def packed(self) -> tuple[Side, ...]:
        return self.sides[self.line + 1 :]


def layout_of(job: Job, sides: Sequence[Side], whole: Collection[Side]) -> Layout:
    """`whole` has the sides that a tile may have exactly all of."""
    line = len(sides) - 1
    while line and sides[line] in whole and _points(job, sides[line:]) <= job.target.repeated_points:
        line -= 1
    return Layout(tuple(sides), line, int(_points(job, sides[line + 1 :])))


def _points(job: Job, sides: Sequence[Side]) -> int:
    return job.nest.points(side.axis for side in sides)


def whole_sides(job: Job) -> dict[Staged, set[Side]]:
    """Those that stay still from tile to tile, and that no patch reads past the ends of."""
    extents = job.nest.extents
    found = {stage: {s for s in stage.sides if not (s.along or s.outside)} for stage in job.stages}
    for owner in (None, *reversed(job.stages)):
        stray = {side.axis for side in owner.sides if side not in found[owner]} if owner else set()
        for tap in owner.taps if owner else taps_of(job.nest.stores):
            for side, index in zip(tap.source.sides, tap.shifts, strict=True):
                if side in found[tap.source]:
                    ranges = {loop: (0, extents[loop] - 1) for loop, _ in index.steps}
                    if stray & ranges.keys() or not within(index.range(ranges), (0, extents[side.axis] - 1)):
                        found[tap.source].remove(side)
    return found


@dataclass(frozen=True)
class Extent:
    """A box along one side. It starts `start` past the tile's first point, as the side's scale counts."""

    side: Side
    start: int
    length: int
    # The length of the stage itself.
    size: Int
    # Whether it is just the block's own point.
    is_batch: bool
    # If it moves with the results: the first and last index that the result at 0 depends on, and their count.
    reach: tuple[int, int, Int] | None = None


@dataclass(frozen=True)
class Copy:
    """A tile is copied in pieces. Those that are not wholly inside the array are left to its padding."""

    read: Node
    elements: int
    # Below a word, pieces go through registers.
    alignment: int
    # Where the last whole piece of a line ends, in points.
    end: Int
    # Whether zeros will do for all the other pieces.
    zeroes: bool


@dataclass(frozen=True)
class SharedTile:
    stage: Staged
    dtype: DType
    layout: Layout
    box: tuple[Extent, ...]
    copy: Copy | None
    # In the block's shared memory.
    offset: int = 0

    @property
    def line_elements(self) -> int:
        return self.box[self.layout.line].length * self.layout.channels

    @property
    def line_steps(self) -> list[tuple[Extent, int]]:
        """Each of a line's sides, and the elements of one step along it."""
        line = self.box[self.layout.line :]
        return [(own, math.prod(extent.length for extent in line[i + 1 :])) for i, own in enumerate(line)]

    @property
    def in_elements(self) -> "SharedTile":
        """With each line as one side."""
        *rows, lane = self.box[: self.layout.line + 1]
        return replace(self, box=(*rows, replace(lane, start=0, length=self.line_elements)))

    @property
    def bytes(self) -> int:
        return math.prod(extent.length for extent in self.box) * self.dtype.size


def plain_read(stage: Staged) -> Read | None:
    """The stage's value, if that is an array whose dtype can hold the fill too."""
    read, fill = stage.value, stage.fill
    if not isinstance(read, Read) or read.gather or read.guard:
        return None
    dtype = read.buffer.dtype
    if fill is None or dtype is stage.dtype:
        return read
    holds = isinstance(fill, Const) and (dtype.represents if dtype.is_float else dtype.holds)(fill.value)
    return read if holds else None


def held_in(job: Job, stage: Staged) -> DType:
    # The CPU would take many instructions to widen a 16-bit float for each tap.
    if (read := plain_read(stage)) and not (job.target.is_cpu and stage.dtype.is_float):
        return read.buffer.dtype
    if not stage.dtype.is_int:
        return stage.dtype
    return min((d for d in GROUPS["ints"] if within(job.ranges(stage), d.limits)), key=lambda d: d.size)


def is_dense(job: Job, access: Access, layout: Layout) -> bool:
    """Whether a line is contiguous in the array too."""
    step = 1
    for side in reversed(layout.sides[layout.line :]):
        if where_of(access).stride(side.axis) != step:
            return False
        step *= job.nest.extents[side.axis]
    return True


def alignment_of(job: Job, access: Access, layout: Layout, most: int) -> int:
    """The bytes, up to `most`, that the start of every line of the array is aligned to."""
    at, size = where_of(access), access.buffer.dtype.size
    starts = [job.misalignment.get(access.buffer.name, 0) + at.offset * size]
    along = {side.axis for side in layout.sides[layout.line :]}
    starts += [stride * size for loop, stride in at.strides if loop not in along]
    while most > size and not all(surely_equal(start % most, 0) for start in starts):
        most //= 2
    return most
