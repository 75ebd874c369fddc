"""Counts the bytes that some accesses touch in one buffer, in whole sectors, however they overlap."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

# Where two patterns overlap only in part, the share is estimated from this many places.
_SAMPLES = 4096


@dataclass(frozen=True)
class Pattern:
    """Runs of `run` bytes from `start`, repeated at each (stride, count) of `steps`, innermost first.

    Memory moves in aligned pieces of `grain` bytes, so a shorter gap than that is part of the run.
    """

    grain: int
    start: int
    run: int
    steps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, grain: int, start: int, run: int, steps: Iterable[tuple[int, int]]) -> Self:
        """The strides may be in any order and of either sign, and may overlap as a window's do."""
        moving = [(stride, count) for stride, count in steps if stride and count > 1]
        start += sum(stride * (count - 1) for stride, count in moving if stride < 0)
        kept: list[tuple[int, int]] = []
        for stride, count in sorted((abs(stride), count) for stride, count in moving):
            inner, repeats = kept[-1] if kept else (0, 0)
            if not kept and stride < run + grain:
                run += stride * (count - 1)
            elif kept and stride % inner == 0 and stride <= inner * repeats:
                kept[-1] = inner, repeats + stride // inner * (count - 1)
            else:
                kept.append((stride, count))
        return cls(grain, start, run, tuple(kept))

    @property
    def runs(self) -> int:
        return math.prod(count for _, count in self.steps)

    def size(self, shifts: Iterable[int] = ()) -> int:
        """On average, if it may also be moved by multiples of `shifts`."""
        unit = math.gcd(self.grain, *shifts, *(stride for stride, _ in self.steps))
        # A run starts equally often at each multiple of `unit` within a grain.
        return self.runs * (-(-(self.start % unit + self.run) // unit) * unit + self.grain - unit)

    def sample(self) -> Any:
        """Some of its grains, by their first bytes."""
        draw = np.random.default_rng(0).integers
        starts = np.full(_SAMPLES, self.start) + sum(s * draw(n, size=_SAMPLES) for s, n in self.steps)
        return draw(starts // self.grain, (starts + self.run - 1) // self.grain + 1) * self.grain

    def touches(self, grains: Any) -> Any:
        rest = grains + (self.grain - 1 - self.start)
        inside = rest >= 0
        for stride, count in reversed(self.steps):
            rest = rest - np.minimum(rest // stride, count - 1) * stride
        return inside & (rest < self.run + self.grain - 1)


def covered(patterns: Sequence[Pattern], whole: Pattern) -> int:
    """The bytes of `whole` that any of the patterns touches."""
    total, ordered = 0.0, sorted(dict.fromkeys(patterns), key=Pattern.size, reverse=True)
    for i, pattern in enumerate(ordered):
        new = pattern.sample()
        new = new[whole.touches(new)]
        for earlier in ordered[:i]:
            if not len(new := new[~earlier.touches(new)]):
                break
        total += pattern.size() * len(new) / _SAMPLES
    return min(round(total), whole.size())
