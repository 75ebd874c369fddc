"""Splits each axis whose index is divided, and joins the axes that then turn out to be one.

    sum(x * (packed.at(byte=k // 2) >> k % 2 * 4) * scale.at(group=k // 128), over=k)
    sum(x * (packed >> k.inner * 4) * scale, over=(group, k.middle, k.inner))

That is the Program which compound dimensions would have given. An axis is left whole if the divisor does
not divide its length, or if something needs its order: a scan, an ordering, a comparison or a shift.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kgen.axes.frame import Frame
from kgen.dtypes import INT64
from kgen.ir.algebra import ONE, ZERO, Linear, division_of, over, plus, times
from kgen.ir.functions import Rule
from kgen.ir.nodes import Apply, At, Cast, Index, Input, Node, Ordering, Reduce, RowOp, Scan, apply, walk
from kgen.ir.products import has_matrix_product
from kgen.ir.ranges import within
from kgen.ir.shapes import PART, Dim

_TILE_SIDE = 32


class _Inseparable(Exception):
    """An `.at` moves along an axis in a way that its parts cannot follow one by one."""


def split_divided_axes(frame: Frame) -> Frame:
    while split := next(filter(None, (_split(frame, *cut) for cut in _cuts(frame))), None):
        frame = split
    return frame


def _cuts(frame: Frame) -> Iterator[tuple[str, Node]]:
    """Each axis that a division would split, with the length of its inner part."""
    algebra = frame.algebra
    for division in filter(None, map(division_of, frame.program.nodes)):
        if not algebra.is_tractable(division):
            continue
        _, rest = algebra.divided(algebra.linear(division.dividend), division.divisor)
        indices = [term for term in rest.terms if isinstance(term, Index)]
        for index in indices if len(indices) == len(rest.terms) else ():
            by, step = algebra.value(division.divisor), abs(algebra.value(factor := rest.terms[index]))
            size = frame.shapes.sizes[index.axis]
            if (
                by % step == 0
                and 1 < by // step < size
                and size % (by // step) == 0
                and not _breaks_packs(frame, index.axis, by // step)
            ):
                yield index.axis, over(division.divisor, ONE if step == 1 else apply("abs", INT64, factor))


def _breaks_packs(frame: Frame, axis: str, inner: int) -> bool:
    """Whether arrays that are contiguous along an axis would move much worse along its parts."""
    program, target = frame.program, frame.target
    steps = {name: abs(strides[axis, 0]) for name, strides in frame.strides.items() if (axis, 0) in strides}
    # Packs run across a short axis inside it, such as a pixel's channels.
    along = [
        frame.costs.contiguous.get(name) == axis or 0 < step <= target.short_loop
        for name, step in steps.items()
    ]
    is_awkward = inner != 2 and inner % 4 != 0
    if rows := [node for node in program.nodes if isinstance(node, RowOp)]:
        is_streamed = any(axis in row.over for row in rows) and not has_matrix_product(rows)
        return any(along) and is_streamed and is_awkward and inner > target.short_loop
    # A map that turns the axis does so in tiles, of which a short part would be one side.
    return any(along) and (is_awkward or (not all(along) and inner < _TILE_SIDE))


def _split(frame: Frame, axis: str, inner: Node) -> Frame | None:
    role = axis.partition(PART)[2]
    if not role.startswith(("outer", "middle", "inner")):
        parts = frame.fresh(axis, "outer"), frame.fresh(axis, "inner")
    else:
        middle = frame.fresh(axis, "middle")
        parts = (middle, axis) if role.startswith("inner") else (axis, middle)
    lengths = dict(zip(parts, (over(frame.length(axis), inner), inner), strict=True))
    return _replaced(frame.with_axes(lengths), axis, parts)


def join_same_axes(frame: Frame, changed: Collection[str]) -> Frame:
    """Takes away each `.at` that only says that one axis is some others, of which one is new or `changed`."""
    changed = set(changed)
    while True:
        for axis, parts in _reshapes(frame):
            if not any(PART in name or name in changed for name in (axis, *parts)):
                continue
            # The spec's own name is the one to keep.
            old, new = (parts[0], [axis]) if len(parts) == 1 and PART in parts[0] else (axis, parts)
            if not _meet(frame, axis, parts) and (joined := _replaced(frame, old, new)):
                frame = joined
                changed.update(new)
                break
        else:
            return frame


def _reshapes(frame: Frame) -> Iterator[tuple[str, list[str]]]:
    """Each axis that is read at an index which counts its points in C order of some other axes."""
    for node in frame.program.nodes:
        for axis, index in zip(node.along, node.indices, strict=True) if isinstance(node, At) else ():
            if parts := _counted_by(frame, axis, index):
                yield axis, parts


def _counted_by(frame: Frame, axis: str, index: Node) -> list[str]:
    algebra, sizes = frame.algebra, frame.shapes.sizes
    linear = algebra.linear(index)
    steps = {t.axis: algebra.value(f) for t, f in linear.terms.items() if isinstance(t, Index)}
    parts = sorted(steps, key=steps.__getitem__, reverse=True)
    inside = [math.prod(sizes[part] for part in parts[i:]) for i in range(len(parts) + 1)]
    counts = inside == [sizes[axis], *map(steps.get, parts)] and linear.offset is ZERO
    is_whole = counts and len(parts) == len(linear.terms) and all(map(frame.is_plain, [axis, *parts]))
    return parts if is_whole else []


def _slides_in_a_depth(frame: Frame, axis: str) -> bool:
    """Whether a product sums over the places of windows along it, or has it as their taps.

    That is a filter's gradient. The copy engine gathers such windows only if their axes are whole.
    """
    algebra, sizes = frame.algebra, frame.shapes.sizes
    for row in (node for node in frame.program.nodes if isinstance(node, Reduce)):
        for at in (node for node in walk(row.args, lambda n: isinstance(n, RowOp)) if isinstance(node, At)):
            for along, index in zip(at.along, at.indices, strict=True):
                if axis not in (along, *index.axes) or len(index.axes) != 2:
                    continue
                tap, place = sorted(sorted(index.axes), key=sizes.__getitem__)
                is_window = all(isinstance(term, Index) for term in algebra.linear(index).terms)
                is_summed = is_window and place in row.over and tap in row.kept and axis != place
                if is_summed and not _counted_by(frame, along, index) and has_matrix_product([row]):
                    return True
    return False


def _meet(frame: Frame, axis: str, others: Sequence[str]) -> bool:
    """Whether something tells an axis from one of the others, as a matrix of distances does."""
    scopes = [frozenset(output.axes) for output in frame.program.outputs.values()]
    for node in frame.program.nodes:
        if isinstance(node, At):
            scopes += [node.axes, node.value.axes.union(node.along)]
        else:
            scopes.append(node.axes.union(_named(node), *(child.axes for child in node.children)))
    return any(axis in scope and not scope.isdisjoint(others) for scope in scopes)


def _named(node: Node) -> set[str]:
    """The axes that a node lists."""
    lists = (field for name in node.__match_args__ if isinstance(field := getattr(node, name), tuple))
    return {item for items in lists for item in items if isinstance(item, str)}


def _must_stay(frame: Frame, axis: str, parts: Sequence[str]) -> bool:
    """Bounds and scatters are found in comparisons of an index, and would be lost among its parts."""
    free = (Input, At, Reduce) if len(parts) > 1 else (Input, At, Reduce, Scan, Ordering)
    nodes = frame.program.nodes
    if not frame.is_plain(axis) or any(not isinstance(n, free) and axis in _named(n) for n in nodes):
        return True
    tests = (n for n in nodes if isinstance(n, Apply) and n.function.rule is Rule.COMPARISON)
    compared = walk(tests, lambda n: not isinstance(n, Apply | Cast) or division_of(n) is not None)
    return len(parts) > 1 and (Index(INT64, axis) in compared or _slides_in_a_depth(frame, axis))


def _replaced(frame: Frame, axis: str, parts: Sequence[str]) -> Frame | None:
    """With the parts, in C order, wherever the axis was. The frame has their lengths."""
    if _must_stay(frame, axis, parts):
        return None

    def listed(axes: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(new for old in axes for new in (parts if old == axis else [old])))

    flat: Node = ZERO
    for part in parts:
        flat = plus(times(flat, frame.length(part)), Index(INT64, part))

    def change(old: Node, node: Node) -> Node:
        match node:
            case Index() if node.axis == axis:
                return flat
            case Input():
                return replace(node, declared=listed(node.declared))
            case Ordering():
                return replace(node, over=listed(node.over), ranks=listed(node.ranks))
            case RowOp():
                return replace(node, over=listed(node.over))
            case At() if axis in node.along:
                place = node.along.index(axis)
                own = _unravelled(frame, node, node.indices[place], parts)
                indices = (*node.indices[:place], *own, *node.indices[place + 1 :])
                node = replace(node, along=listed(node.along), indices=indices)
        return frame.algebra.simplified(old, node)

    try:
        program = frame.program.rewritten(change)
    except _Inseparable:
        return None
    outputs = {name: replace(output, axes=listed(output.axes)) for name, output in program.outputs.items()}

    def spread(old: Mapping[Dim, int]) -> dict[Dim, int]:
        steps = dict(old)
        if (axis, 0) in steps:
            step = steps.pop((axis, 0))
            for part in reversed(parts):
                steps[part, 0], step = step, step * frame.shapes.sizes[part]
        return steps

    return replace(
        frame,
        program=replace(program, axes=listed(program.axes), outputs=outputs),
        strides={name: spread(steps) for name, steps in frame.strides.items()},
        pieces={
            name: replace(piece, limits=tuple((spread(s), first, end) for s, first, end in piece.limits))
            for name, piece in frame.pieces.items()
        },
    )


def _unravelled(frame: Frame, at: At, index: Node, parts: Sequence[str]) -> list[Node]:
    """An index along each part. Only the outermost can be outside."""
    if len(parts) == 1:
        return [index]
    algebra, inner = frame.algebra, list[Linear]()
    outer = algebra.linear(index)
    for part in parts[:0:-1]:
        if not (both := algebra.exactly_divided(outer, frame.length(part))):
            raise _Inseparable
        outer, inner = both[0], [both[1], *inner]
    if isinstance(at.outside, str) and not within(
        algebra.range(outer), (0, frame.shapes.sizes[parts[0]] - 1)
    ):
        raise _Inseparable
    return [*map(algebra.spelt, [outer, *inner])]
