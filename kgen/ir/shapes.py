"""The lengths of a call's axes, and the dimensions of its arrays that they stand for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

Shape = tuple[int, ...]
# One dimension of an axis. `...` and the axis that `axis=` places may have any number of them.
Dim = tuple[str, int]


@dataclass(frozen=True)
class Shapes:
    lengths: Mapping[str, Shape]
    # What each dimension of each input and output is. None is a 1 that broadcasts or was kept.
    dims: Mapping[str, tuple[Dim | None, ...]]

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {axis: math.prod(lengths) for axis, lengths in self.lengths.items()}

    def spanning(self, axes: Iterable[str]) -> frozenset[str]:
        """Those of the axes whose length is not 1."""
        return frozenset(axis for axis in axes if self.sizes[axis] != 1)

    def of(self, name: str) -> Shape:
        return tuple(self.lengths[dim[0]][dim[1]] if dim else 1 for dim in self.dims[name])
