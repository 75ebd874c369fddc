"""The lengths that a search for tiles is told, so that images of about one size share a replay."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import cast

from kgen.formulas import estimate
from kgen.lower.products import Product
from kgen.tile.job import Job, ceil_div, power_above, power_below

# Up to this length, it matters just where a side's last tile ends.
_LONGEST_EXACT = 256
# So many channels or images are no batch.
_FEW = 4
# The steps in which the bytes for each result are told, to each doubling.
_TRAFFIC_STEPS = 4


class Typical:
    """Each side of a lone image stands for all the lengths between two powers of two.

    Other lengths stay as they are. A batch's shape mostly recurs, and so is worth a plan of its own.
    """

    def __init__(self, job: Job, loops: Iterable[str]) -> None:
        self.job = job
        sides = {loop: length for loop in loops if (length := estimate(job.nest.extents[loop])) > _FEW}
        is_image = len(sides) == 2 and all(length > _LONGEST_EXACT for length in sides.values())
        self._rounded = {loop: power_above(length) * 3 // 4 for loop, length in sides.items() if is_image}

    @classmethod
    def of_product(cls, job: Job, product: Product) -> "Typical":
        """A convolution's image is the side that has several loops."""
        rows, columns = product.sides
        return cls(job, rows if len(rows) >= len(columns) else columns)

    def length(self, loop: str) -> int:
        return self._rounded.get(loop) or estimate(self.job.nest.extents[loop])

    def length_beside(self, axis: str, loop: str, scale: int) -> int:
        """That of an axis which a loop's windows slide along."""
        return self.length(loop) * scale if loop in self._rounded else estimate(self.job.nest.extents[axis])

    def is_rounded(self, loop: str) -> bool:
        return loop in self._rounded

    def points(self, loops: Iterable[str]) -> int:
        return math.prod(map(self.length, loops))

    def tiles(self, loop: str, side: int) -> float:
        return (_expected_ceiling if loop in self._rounded else ceil_div)(self.length(loop), side)

    def turns(self, work: float, at_once: int) -> float:
        """For work that grows with the image."""
        return _expected_ceiling(work, at_once) if self._rounded else ceil_div(cast(int, work), at_once)

    @cached_property
    def traffic(self) -> float:
        """In bytes."""
        nest = self.job.nest
        size: int = sum(map(nest.footprint, self.job.major))
        if not self._rounded:
            return size
        each = size / estimate(nest.points(nest.parallel))
        return _nearest(each) * self.points(nest.parallel)


def _expected_ceiling(count: float, step: int) -> float:
    return max((count + (step - 1) / 2) / step, 1)


def _nearest(size: float) -> float:
    """A plain number, even for a Formula."""
    step = power_below(round(size)) / _TRAFFIC_STEPS
    return float(round(size / step)) * step
