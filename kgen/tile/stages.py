"""What is known of a nest's stages before any tile is chosen: how each lies, and how far it reaches."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from kgen.ir.nodes import Cast, Node
from kgen.ir.stencils import Side, Staged, Tap, reaches, taps_of, unshifted
from kgen.lower.nest import Store, where_of
from kgen.target import PACK_BYTES
from kgen.tile.halos import (
    Extent,
    Layout,
    alignment_of,
    held_in,
    is_dense,
    layout_of,
    plain_read,
    whole_sides,
)
from kgen.tile.job import Job
from kgen.tile.packing import WORD
from kgen.tile.walks import Int

# Stages with one box that are worked out together, as they may have parts in common. None is the results.
Siblings = tuple[Staged, ...]


class Stages:
    def __init__(self, job: Job, outgoing: Collection[Node] = ()) -> None:
        """`outgoing` are the stages that hold results on their way to memory."""
        self.job, self.extents, self.outgoing = job, job.nest.extents, outgoing
        self.stores = [store for store in job.nest.stores if isinstance(store, Store)]
        self.taps: list[Tap] = taps_of(self.stores)
        self.reaches = {
            stage: dict(zip(stage.sides, spans, strict=True))
            for stage, spans in reaches(self.stores, self.extents).items()
        }
        self.levels: dict[Staged, int] = {}
        for stage in job.stages:
            self.levels[stage] = 1 + max((self.levels[tap.source] for tap in stage.taps), default=-1)
        moving, first = {side.along for s in job.stages for side in s.sides}, where_of(self.stores[0])
        loops = sorted(job.nest.parallel, key=lambda loop: -abs(first.stride(loop)))
        # Taps may take any element along a short loop, so a tile has them all.
        whole = [Side(loop) for loop in loops if loop not in moving and self.is_short(loop)]
        self.results = layout_of(job, [Side(x) if Side(x) in whole else Side(x, x, 1) for x in loops], whole)
        still = whole_sides(job)
        self.layouts = {
            stage: layout_of(job, self._in_order(stage, loops), still[stage]) for stage in job.stages
        }
        self.dtypes = {stage: held_in(job, stage) for stage in job.stages}
        self.lane = next(side.axis for side in reversed(self.results.sides) if side.along)

    def is_short(self, loop: str) -> bool:
        return self.extents[loop] <= self.job.target.repeated_points

    def layout(self, stages: Sequence[Staged]) -> Layout:
        """Of stages that are worked out together, or with none of the results."""
        return self.layouts[stages[0]] if stages else self.results

    def roots(self, siblings: Siblings) -> Sequence[Node]:
        return [stage.value for stage in siblings] or self.stores

    def siblings(self, unstored: Collection[Staged] = ()) -> list[Siblings]:
        """Of the stages that are worked out into tiles, and then the results, in running order."""
        found = dict[object, Siblings]()
        for stage in sorted(self.levels, key=self.levels.__getitem__):
            if stage.taps and stage not in unstored:
                key = self.levels[stage], self.layouts[stage], *self.reaches[stage].items()
                found[key] = (*found.get(key, ()), stage)
        return [*found.values(), ()]

    def placed(
        self, sides: Sequence[Side], box: Sequence[tuple[int, int]], batch: Collection[str] = ()
    ) -> tuple[Extent, ...]:
        """`box` has the start and the length along each side."""

        def size(side: Side) -> Int:
            is_known = not side.along and self.is_short(side.axis)
            return int(self.extents[side.axis]) if is_known else self.job.extent(side.axis)

        return tuple(Extent(s, *own, size(s), s.along in batch) for s, own in zip(sides, box, strict=True))

    def batch(self, tile: Mapping[str, int]) -> tuple[str, ...]:
        """The loops along which every stage has just the tile's own point."""
        moved = {layout.lane.along for layout in (self.results, *self.layouts.values())}
        for side, reach in (item for own in self.reaches.values() for item in own.items()):
            is_shorter = side.along and self.extents[side.axis] < self.extents[side.along]
            moved.update([side.along] * bool(reach != (0, 0) or side.scale > 1 or side.outside or is_shorter))
        return tuple(loop for loop, length in tile.items() if length == 1 and loop not in moved)

    def unit(self, stage: Staged, size: int) -> int:
        """The fewest points of a line that fill a multiple of these bytes."""
        return size // math.gcd(size, self.layouts[stage].channels * self.dtypes[stage].size)

    def pack(self, store: Store, width: int) -> int:
        """The bytes that a line of so many points is stored in at a time, or 0 if that is under a word."""
        job, layout = self.job, self.results
        size = math.gcd(width * layout.channels * store.buffer.dtype.size, PACK_BYTES)
        alignment = alignment_of(job, store, layout, size) if is_dense(job, store, layout) else 0
        return alignment if alignment >= WORD else 0

    @cached_property
    def reused(self) -> set[str]:
        """The loops along which neighbouring results have some taps in common."""
        found = set()
        for stage, reach in self.reaches.items():
            found |= {s.along for s, (low, high) in reach.items() if s.along and high - low >= s.scale}
            if any(side.along == self.lane for side in stage.sides) and len(stage.sides) > 1:
                found |= {*self.job.nest.parallel} - {side.along for side in stage.sides}
        return found

    def _in_order(self, stage: Staged, loops: Sequence[str]) -> list[Side]:
        """As its array lies if it is copied in pieces, or else as the results do."""
        if (read := plain_read(stage)) and not self.job.target.is_cpu:
            own = sorted(stage.sides, key=lambda side: -abs(where_of(read).stride(side.axis)) or -math.inf)
            # A small array, such as a filter, is turned as it is staged, so that patches load it in packs.
            if read in self.job.major or loops[-1] not in {side.along for side in own[:-1]}:
                return own
        places = {loop: place for place, loop in enumerate(loops)}
        return sorted(stage.sides, key=lambda side: places.get(side.along or side.axis, -1))


def with_results_staged(stages: Stages) -> Stages:
    """Results that cannot be stored in packs go through a tile, so that a warp still fills whole sectors."""
    job, sides, outgoing = stages.job, stages.results.sides, list[Node]()
    sizes = ((stages.pack(store, PACK_BYTES), store.buffer.dtype.size) for store in stages.stores)
    if not any(pack <= size <= WORD for pack, size in sizes):
        return stages

    def staged(value: Node) -> Node:
        if isinstance(value, Cast) and value.to.is_float:
            return replace(value, value=staged(value.value))  # The store rounds it.
        if isinstance(value, Tap) or not taps_of([value]):
            return value
        own = tuple(side for side in sides if side.axis in value.axes)
        outgoing.append(stage := Staged(value.dtype, value, own, number=len(job.stages) + len(outgoing)))
        return Tap(value.dtype, stage, tuple(unshifted(side.axis) for side in own))

    stores = tuple(replace(store, value=staged(store.value)) for store in stages.stores)
    labels = {**job.nest.labels, **dict.fromkeys(outgoing, "result")}
    return Stages(job.with_nest(replace(job.nest, stores=stores, labels=labels)), outgoing)
