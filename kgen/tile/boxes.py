"""For one size of tile: the box that each stage needs with its halo, and where that lies in shared memory."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from kgen.ir.ranges import Range, hull
from kgen.ir.stencils import Staged, Tap
from kgen.target import PACK_BYTES
from kgen.tile.halos import alignment_of, is_dense, plain_read
from kgen.tile.job import ceil_div
from kgen.tile.packing import WORD
from kgen.tile.stages import Stages

# The first index and the length along each side.
Box = list[tuple[int, int]]


class Boxes:
    """Each is large enough for all the patches that read it, and is made of whole patches itself."""

    def __init__(
        self,
        stages: Stages,
        tile: Mapping[str, int],
        phases: Sequence[tuple[Sequence[Staged], Sequence[int], Collection[Staged]]],
    ) -> None:
        """Each phase has the stages that it works out, its patch and the stages that it reads."""
        self.stages, self.tile, self.phases = stages, tile, phases
        sides = stages.results.sides
        self.results: Box = [(0, tile.get(side.axis) or int(stages.extents[side.axis])) for side in sides]
        self.of: dict[Staged, Box] = {}
        self._needed: dict[Staged, dict[str, Range]] = {}
        self._spread(stages.taps, {s.axis: (0, n - 1) for s, (_, n) in zip(sides, self.results, strict=True)})
        worked = {stage: (siblings, patch) for siblings, patch, _ in phases for stage in siblings}
        for stage in sorted(stages.levels, key=stages.levels.__getitem__, reverse=True):
            ranges, sides = self._needed[stage], stages.layouts[stage].sides
            if stage in worked or not stage.taps:
                box = self.of[stage] = self._box(*worked.get(stage, ([stage], [1] * len(sides))))
                ranges = {side.axis: (low, low + n - 1) for side, (low, n) in zip(sides, box, strict=True)}
            self._spread(stage.taps, ranges)

    def _spread(self, taps: Sequence[Tap], ranges: Mapping[str, Range]) -> None:
        for tap in taps:
            known = {loop: ranges.get(loop) or (0, int(self.stages.extents[loop]) - 1) for loop in tap.axes}
            needed = self._needed.setdefault(tap.source, {})
            for side, index in zip(tap.source.sides, tap.shifts, strict=True):
                span = index.range(known)
                needed[side.axis] = hull(needed.get(side.axis, span), span)

    def _box(self, siblings: Sequence[Staged], patch: Sequence[int]) -> Box:
        stages, first, box = self.stages, siblings[0], []
        layout, piece = stages.layouts[first], self.piece(first)
        for number, (side, unit) in enumerate(zip(layout.sides, patch, strict=True)):
            low, high = stages.reaches[first][side]
            high += (self.tile[side.along] - 1) * side.scale if side.along else 0
            low, high = hull((low, high), *(self._needed[stage][side.axis] for stage in siblings))
            if number > layout.line:
                low, high = 0, int(stages.extents[side.axis]) - 1
            elif number == layout.line and (side.along or piece):
                unit = math.lcm(unit, *(stages.unit(stage, PACK_BYTES) for stage in siblings))
                low -= low % stages.unit(first, piece[0]) if piece else 0
            box.append((low, ceil_div(high - low + 1, unit) * unit))
        return box

    def piece(self, stage: Staged) -> tuple[int, int] | None:
        """If its lines can be copied: the bytes of a piece, and their alignment."""
        job, layout, read = self.stages.job, self.stages.layouts[stage], plain_read(stage)
        if job.target.is_cpu or not (read and is_dense(job, read, layout)):
            return None
        points = self.tile.get(layout.lane.along or "", 0) * layout.lane.scale
        piece = math.gcd(points * layout.channels * read.buffer.dtype.size, PACK_BYTES)
        alignment = alignment_of(job, read, layout, piece)
        return (alignment, alignment) if alignment >= WORD else (piece, alignment) if piece > WORD else None

    def bytes(self, stage: Staged) -> int:
        size = math.prod(length for _, length in self.of[stage]) * self.stages.dtypes[stage].size
        return size + -size % PACK_BYTES

    @cached_property
    def offsets(self) -> dict[Staged, int]:
        """A tile may take the place of one that no later phase reads."""
        born = dict.fromkeys((stage for stage in self.stages.levels if not stage.taps), -1)
        born |= {stage: number for number, (siblings, *_) in enumerate(self.phases) for stage in siblings}
        spent = {stage: number for number, (*_, reads) in enumerate(self.phases) for stage in reads}
        found: dict[Staged, int] = {}
        for stage, phase in born.items():
            start, size = 0, self.bytes(stage)
            for other in sorted(found, key=found.__getitem__):
                if spent[other] >= phase and found[other] < start + size:
                    start = max(start, found[other] + self.bytes(other))
            found[stage] = start
        return found

    @property
    def shared_bytes(self) -> int:
        return max(offset + self.bytes(stage) for stage, offset in self.offsets.items())
