"""What one thread holds while it works out a patch of a stage, and about what that costs it.

A thread loads the neighbourhood of its patch once, so that its points share their loads. A stage that needs
no padding can be worked out for that neighbourhood in registers too, and so never reach shared memory.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kgen.ir.nodes import Node, walk
from kgen.ir.ranges import Range, hull
from kgen.ir.stencils import Shift, Staged, Tap, is_tap, shift
from kgen.lower.nest import Fold, Position, Read, Store
from kgen.passes.costs import instructions
from kgen.tile.halos import Extent
from kgen.tile.job import Job


@dataclass(frozen=True)
class Span:
    """Some indices in a row. The first is `start`, in which a loop stands for where the thread's patch is."""

    start: Shift
    length: int

    @property
    def range(self) -> Range:
        return self.start.offset, self.start.offset + self.length - 1


# A span for each loop that a value is worked out along.
Frame = tuple[tuple[str, Span], ...]


@dataclass(frozen=True)
class Held:
    """Part of a stage in a thread's registers, with a span for each of its sides."""

    stage: Staged
    spans: tuple[Span, ...]
    # Whether it comes from the stage's tile, or is worked out.
    is_loaded: bool

    @property
    def points(self) -> int:
        return _points(self.spans)

    @property
    def frame(self) -> Frame:
        return tuple(zip((side.axis for side in self.stage.sides), self.spans, strict=True))

    def has(self, spans: Sequence[Span]) -> bool:
        return _covering(self.spans, spans) == self.spans


@dataclass(frozen=True)
class Step:
    """Fills registers, and then runs some folds or finishes the patch."""

    # Each comes after those that it reads.
    held: tuple[Held, ...]
    # Folds whose loops go around the patch's points. `held` is filled anew inside those that are `rolled`.
    folds: tuple[Node, ...] = ()
    rolled: tuple[str, ...] = ()


def frame_of(box: Sequence[Extent], patch: Sequence[int]) -> Frame:
    """A thread's patch. Along a side that it covers wholly, it is in a known place."""
    return tuple(
        (extent.side.axis, Span(Shift(((extent.side.axis, 1),) * (extent.length > n), extent.start), n))
        for extent, n in zip(box, patch, strict=True)
    )


def steps_for(
    job: Job, roots: Sequence[Node], frame: Frame, in_registers: Collection[Staged]
) -> tuple[Step, ...]:
    """How a thread works out these values at every point of a frame."""
    groups, steps = _wide_folds(job, roots, {loop for loop, _ in frame}), []
    folds = {fold for group in groups for fold in group}

    def taps(nodes: Iterable[Node]) -> list[Tap]:
        return [node for node in walk(nodes, lambda n: is_tap(n) or n in folds) if isinstance(node, Tap)]

    for group in groups:
        rolled = _rolled(job, group)
        around = (*frame, *((loop, Span(shift([(loop, 1)]), 1)) for loop in rolled))
        operands = [child for fold in group for child in fold.children]
        steps.append(Step(_held(job, taps(operands), around, in_registers), tuple(group), rolled))
    return (*steps, Step(_held(job, taps(roots), frame, in_registers)))


def _wide_folds(job: Job, roots: Sequence[Node], loops: set[str]) -> list[list[Fold]]:
    """If any window is wide, the outermost folds, in groups that can share their loops."""
    levels: dict[Node, int] = {}
    groups: dict[tuple[int, tuple[str, ...]], list[Fold]] = {}
    for node in walk(roots, is_tap):
        levels[node] = 0 if is_tap(node) else max(map(levels.__getitem__, node.children), default=0)
        if isinstance(node, Fold) and node.axes <= loops:
            levels[node] += 1
            groups.setdefault((levels[node], node.loops), []).append(node)
    is_wide = any(job.nest.points(over) > job.target.narrow_window for _, over in groups)
    return [groups[key] for key in sorted(groups)] if is_wide else []


def _rolled(job: Job, folds: Sequence[Fold]) -> tuple[str, ...]:
    """The outer loops that stay loops. The last is always unrolled, so that loads are shared along it."""
    below = walk([child for fold in folds for child in fold.children], is_tap)
    nested = {loop for node in below if isinstance(node, Fold) for loop in node.loops}
    loops, inside = folds[0].loops, job.nest.points(nested - {*folds[0].loops})
    count = next(
        (i for i in range(len(loops)) if job.nest.points(loops[i:]) * inside <= job.target.unrolled_window),
        max(len(loops) - 1, 0),
    )
    return loops[:count] if nested.isdisjoint(loops) else ()


def span_of(index: Shift, frame: Mapping[str, Span], extents: Mapping[str, int]) -> Span:
    """What an index takes over a frame, and over all of any other loop."""
    spans = {loop: frame.get(loop) or Span(Shift(()), extents[loop]) for loop, _ in index.steps}
    low, high = index.range({loop: span.range for loop, span in spans.items()})
    moving = index.substituted({loop: span.start for loop, span in spans.items()})
    return Span(Shift(moving.steps, low), high - low + 1)


def _held(job: Job, taps: Sequence[Tap], frame: Frame, in_registers: Collection[Staged]) -> tuple[Held, ...]:
    """Taps share one array if they move alike with the thread, and that is no larger than their own."""
    needed: dict[Staged, list[tuple[Span, ...]]] = {}

    def add(taps: Iterable[Tap], frame: Mapping[str, Span]) -> None:
        for tap in taps:
            spans = tuple(span_of(index, frame, job.nest.extents) for index in tap.shifts)
            arrays = needed.setdefault(tap.source, [])
            for other in arrays.copy():
                if (both := _covering(other, spans)) and _points(both) <= _points(other) + _points(spans):
                    arrays.remove(other)
                    spans = both
            arrays.append(spans)

    add(taps, dict(frame))
    found = []
    for stage in reversed(job.stages):
        for spans in needed.get(stage, ()):
            found.append(Held(stage, spans, stage not in in_registers))
            if stage in in_registers:
                add(stage.taps, dict(found[-1].frame))
    return tuple(reversed(found))


def _covering(first: Sequence[Span], second: Sequence[Span]) -> tuple[Span, ...] | None:
    found = []
    for a, b in zip(first, second, strict=True):
        if a.start.steps != b.start.steps:
            return None
        low, high = hull(a.range, b.range)
        found.append(Span(Shift(a.start.steps, low), high - low + 1))
    return tuple(found)


def _points(spans: Iterable[Span]) -> int:
    return math.prod(span.length for span in spans)


def work(job: Job, roots: Sequence[Node], frame: Frame) -> float:
    """The instructions that these values take over a frame, given their taps."""
    lengths = {**job.nest.extents, **{loop: span.length for loop, span in frame}}
    total = 0.0
    for node in walk(roots, is_tap):
        points = math.prod(lengths[loop] for loop in node.axes)
        if isinstance(node, Fold):
            total += points * job.nest.points(node.loops) * len(node.reducer.fields)
        elif isinstance(node, Read) or (node.children and not isinstance(node, Tap | Store | Position)):
            total += points * (
                instructions(node) if isinstance(node, Read) or len(node.children) > 1 else _single(node)
            )
    return total


def _single(node: Node) -> int:
    """A field of a state is in its register already."""
    return 0 if isinstance(node.children[0], Fold) else instructions(node)


def every_held(steps: Iterable[Step], extents: Mapping[str, int]) -> Iterator[tuple[Held, int]]:
    """With how many times each is filled."""
    for step in steps:
        yield from ((held, math.prod(extents[loop] for loop in step.rolled)) for held in step.held)
