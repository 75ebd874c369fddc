"""The lengths of a call's axes, and the dimensions of its arrays that they stand for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")
Shape = tuple[int, ...]
# One dimension of an axis. `...` and the axis that `axis=` places may have any number of them.
Dim = tuple[str, int]
# An axis that kgen makes is named as a part of one of the spec's, as in `k.inner`.
PART = "."


def sorted_axis(axes: Iterable[str]) -> str:
    """An axis that passes may add, with one place for each point of these. Its name gives its length."""
    return ":".join(["sorted", *axes])


def edges_axis(axes: Iterable[str]) -> str:
    """Likewise, with one more place."""
    return ":".join(["edges", *axes])


def is_derived(axis: str) -> bool:
    return ":" in axis


def derived_from(axis: str) -> tuple[list[str], int]:
    """The axes whose points it has places for, and how many more places it has."""
    kind, *axes = axis.split(":")
    return axes, int(kind == "edges")


class _Lengths(dict[str, Shape]):
    def __missing__(self, axis: str) -> Shape:
        if not is_derived(axis):
            raise KeyError(axis)
        axes, more = derived_from(axis)
        return (math.prod(length for own in axes for length in self[own]) + more,)


class _Sizes(dict[str, int]):
    def __init__(self, lengths: Mapping[str, Shape]) -> None:
        super().__init__((axis, math.prod(own)) for axis, own in lengths.items())
        self.lengths = lengths

    def __missing__(self, axis: str) -> int:
        return math.prod(self.lengths[axis])


# An index along an axis, as its step for each of some dimensions and its start, and that axis's length.
Limit = tuple[Mapping[Dim, int], int, int]


@dataclass(frozen=True)
class Piece:
    """Where an output lies in one of the call's."""

    whole: str
    start: int = 0
    # One for each axis of the whole that it overhangs. Nothing is stored or read there.
    limits: tuple[Limit, ...] = ()


@dataclass(frozen=True)
class Shapes:
    """`lengths` and `sizes` list the spec's axes, and also answer for those derived from them."""

    lengths: Mapping[str, Shape]
    # What each dimension of each input and output is. None is a 1 that broadcasts or was kept.
    dims: Mapping[str, tuple[Dim | None, ...]]
    # For the arrays with a dimension of several axes: how many of `dims` each real dimension is.
    compounds: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # The axes whose length is what the others leave of such a dimension, with its input and its place.
    solved: Mapping[str, tuple[str, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", _Lengths(self.lengths))

    @classmethod
    def of_dimensions(
        cls,
        lengths: Mapping[str, Shape],
        real: Mapping[str, Sequence[Sequence[Dim | None]]],
        solved: Mapping[str, tuple[str, int]],
    ) -> "Shapes":
        """`real` has the `dims` of each array, gathered by its real dimensions."""
        dims = {name: tuple(dim for group in groups for dim in group) for name, groups in real.items()}
        compounds = {name: tuple(map(len, own)) for name, own in real.items() if len(dims[name]) > len(own)}
        return cls(lengths, dims, compounds, solved)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return _Sizes(self.lengths)

    def spanning(self, axes: Iterable[str]) -> frozenset[str]:
        """Those of the axes whose length is not 1."""
        return frozenset(axis for axis in axes if self.sizes[axis] != 1)

    def of(self, name: str) -> Shape:
        return self.merged(name, self.unmerged(name))

    def unmerged(self, name: str) -> Shape:
        """An array's shape with a dimension for each of its `dims`."""
        return tuple(self.lengths[dim[0]][dim[1]] if dim else 1 for dim in self.dims[name])

    def merged(self, name: str, unmerged: Sequence[int]) -> Shape:
        if name not in self.compounds:
            return tuple(unmerged)
        return tuple(map(math.prod, self.grouped(name, unmerged)))

    def grouped(self, name: str, items: Sequence[_T]) -> list[tuple[_T, ...]]:
        """One item for each of an array's `dims`, gathered by its real dimensions."""
        rest = iter(items)
        return [tuple(islice(rest, count)) for count in self.compounds.get(name, [1] * len(items))]

    def strides(self, name: str, steps: Sequence[int]) -> dict[Dim, int]:
        """Along each of an array's `dims`, from those along its real dimensions."""
        strides: dict[Dim, int] = {}
        for dims, step in zip(self.grouped(name, self.dims[name]), steps, strict=True):
            named = [dim for dim in dims if dim]
            for place, dim in enumerate(named, 1):
                strides[dim] = math.prod((self.lengths[axis][i] for axis, i in named[place:]), start=step)
        return strides
