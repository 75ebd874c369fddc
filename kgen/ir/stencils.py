"""Values that a kernel works out once for each tile, and the reads of them at fixed offsets.

    rows = sum(image.at(w=w + t - 1, outside='edge'), over=t)
    y = rows.at(h=h + 1, outside=0)

    rows = staged(sum(staged(image, w='edge')[h, w + t - 1], over=t), h=0)
    y = rows[h + 1, w]

A stage is padded before it is read, so a tap has no border logic. Only the partition makes these nodes.
Their names are those of axes, and after lowering those of loops.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from kgen.ir.nodes import Node, walk
from kgen.ir.ranges import Range, hull

# The padding that is a value, and no mode.
FILL = "fill"
_MIRRORS = ("reflect", "symmetric")


@dataclass(frozen=True)
class Side:
    """One axis of a stage."""

    axis: str
    # The axis of the results that it moves with from tile to tile, and how many times as fast.
    along: str | None = None
    scale: int = 0
    # What lies past its ends. With none, that is never used.
    outside: str | None = None


@dataclass(frozen=True)
class Shift:
    """An index: `offset`, plus each of these axes times its step."""

    steps: tuple[tuple[str, int], ...]
    offset: int = 0

    def range(self, ranges: Mapping[str, Range]) -> Range:
        ends = [sorted(step * end for end in ranges[axis]) for axis, step in self.steps]
        return self.offset + sum(low for low, _ in ends), self.offset + sum(high for _, high in ends)

    def substituted(self, shifts: Mapping[str, "Shift"]) -> "Shift":
        parts = [(shifts.get(axis) or unshifted(axis), step) for axis, step in self.steps]
        return shift(
            ((axis, own * step) for part, step in parts for axis, own in part.steps),
            self.offset + sum(part.offset * step for part, step in parts),
        )


def shift(steps: Iterable[tuple[str, int]], offset: int = 0) -> Shift:
    total: dict[str, int] = {}
    for axis, step in steps:
        total[axis] = total.get(axis, 0) + step
    return Shift(tuple(sorted(item for item in total.items() if item[1])), offset)


def unshifted(axis: str) -> Shift:
    return Shift(((axis, 1),))


@dataclass(frozen=True, eq=False, repr=False)
class Staged(Node):
    """`value` at every point of a tile and of its halo."""

    value: Node
    sides: tuple[Side, ...]
    fill: Node | None = None
    # Keeps two of a kernel's stages apart if narrowing makes their values alike.
    number: int = 0

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return frozenset()

    @cached_property
    def taps(self) -> list["Tap"]:
        return taps_of([self.value])

    @property
    def is_padded(self) -> bool:
        return any(side.outside for side in self.sides)


@dataclass(frozen=True, eq=False, repr=False)
class Tap(Node):
    """An element of a stage, with one shift for each of its sides."""

    source: Staged
    shifts: tuple[Shift, ...]

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return frozenset(axis for index in self.shifts for axis, _ in index.steps)


def is_tap(node: Node) -> bool:
    return isinstance(node, Tap)


def taps_of(roots: Iterable[Node]) -> list[Tap]:
    return [node for node in walk(roots, is_tap) if isinstance(node, Tap)]


def stages_of(roots: Iterable[Node]) -> list[Staged]:
    """Each comes after those that it reads."""
    return [node for node in walk(roots) if isinstance(node, Staged)]


def reaches(roots: Iterable[Node], sizes: Mapping[str, int]) -> dict[Staged, list[Range]]:
    """The indices of each stage that the result at 0 depends on, along each of its sides."""
    roots, found = list(roots), dict[Staged, list[Range]]()

    def spread(taps: list[Tap], known: Mapping[str, Range]) -> None:
        for tap in taps:
            ranges = {axis: known.get(axis) or (0, sizes[axis] - 1) for axis in tap.axes}
            own = [index.range(ranges) for index in tap.shifts]
            found[tap.source] = list(map(hull, found.get(tap.source, own), own))

    stages = stages_of(roots)
    spread(taps_of(roots), {side.along: (0, 0) for stage in stages for side in stage.sides if side.along})
    for stage in reversed(stages):
        if stage.taps:
            found[stage] = list(map(_with_padding_sources, stage.sides, found[stage]))
            spread(stage.taps, {side.axis: own for side, own in zip(stage.sides, found[stage], strict=True)})
    return found


def _with_padding_sources(side: Side, reach: Range) -> Range:
    """A computed stage is padded from its own tile, which must hold what the padding repeats."""
    if side.outside in _MIRRORS:
        return hull(reach, (-reach[1], -reach[0]))
    return hull(reach, (0, 0)) if side.outside == "edge" else reach
