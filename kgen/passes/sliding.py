"""Makes a stage of the work that neighbouring windows have in common.

sum(x[h + r, w + s], over=(r, s))                            r x s additions for each result
sum(staged(sum(x[h, w + s], over=s))[h + r, w], over=r)      r + s
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from kgen.ir.nodes import Node, Reduce, RowOp, rewrite, walk
from kgen.ir.stencils import Shift, Side, Staged, Tap, is_tap, shift, unshifted
from kgen.passes.costs import Costs

# What combines the results of each part of a reduction.
OF_PARTS = {"sum": "sum", "dot": "sum", "min": "min", "max": "max", "any": "any", "all": "all"}


def tap_of(value: Node, sides: tuple[Side, ...], shifts: Mapping[str, Shift]) -> Tap:
    """Reads a value as a stage that needs no padding. Other axes than those of `shifts` stay in place."""
    if isinstance(value, Tap):
        return replace(value, shifts=tuple(index.substituted(shifts) for index in value.shifts))
    return read_at(Staged(value.dtype, value, tuple(replace(side, outside=None) for side in sides)), shifts)


def read_at(stage: Staged, shifts: Mapping[str, Shift]) -> Tap:
    return Tap(
        stage.dtype, stage, tuple(shifts.get(side.axis) or unshifted(side.axis) for side in stage.sides)
    )


def with_shared_parts(node: Reduce, sides: Mapping[str, Side], lane: str, costs: Costs) -> Node:
    """A reduction over a window. `sides` has each axis around it, and `lane` is the results' last."""
    over = sorted(costs.shapes.spanning(node.over))
    if len(over) > 1 and node.how in OF_PARTS and node.empty is None:
        slides = {axis: found for axis in over if (found := slide_of(node, axis, sides))}
        # The part that runs along memory comes first, as it takes the most loads.
        for axis in sorted(slides, key=lambda axis: sides[slides[axis][0]].along == lane)[:1]:
            inner = replace(node, over=tuple(own for own in node.over if own != axis))
            part = with_shared_parts(inner, {**sides, axis: Side(axis)}, lane, costs)
            return _slid(Reduce(node.dtype, OF_PARTS[node.name], (part,), (axis,)), sides, lane, costs)
    return _slid(node, sides, lane, costs)


def _slid(node: Reduce, sides: Mapping[str, Side], lane: str, costs: Costs) -> Node:
    """As a stage, if it is part of a larger window."""
    for axis in sorted(costs.shapes.spanning(node.axes)):
        if not sides[axis].along and (found := slide_of(node, axis, sides)):
            base, step = found
            first = rewrite([node], partial(_at_zero, axis), is_tap)[node]
            assert isinstance(first, Reduce)
            value = with_shared_parts(first, sides, lane, costs)
            own = tuple(sides[own] for own in sorted(costs.shapes.spanning(value.axes)))
            return tap_of(value, own, {base: shift([(base, 1), (axis, step)])})
    return node


def _at_zero(axis: str, _: Node, node: Node) -> Node:
    if not isinstance(node, Tap):
        return node
    return replace(node, shifts=tuple(index.substituted({axis: Shift(())}) for index in node.shifts))


def slide_of(node: RowOp, axis: str, sides: Mapping[str, Side]) -> tuple[str, int] | None:
    """The base and step, if the operands see the axis and that base only as `base + step * axis`."""
    below = walk(node.children, is_tap)
    indices = [dict(index.steps) for tap in below if isinstance(tap, Tap) for index in tap.shifts]
    first = next((steps for steps in indices if axis in steps), {})
    base = next((own for own in first if own in sides and sides[own].along), None)
    # A reduction inside this one may have an axis of the same name, which does not slide.
    is_reused = any(isinstance(n, Reduce) and {axis, base} & {*n.over} for n in below)
    if base is None or is_reused or first[axis] % first[base]:
        return None
    step = first[axis] // first[base]
    others = (n for n in below if not is_tap(n) and n.axes - frozenset().union(*(c.axes for c in n.children)))
    in_step = all(steps.get(axis, 0) == step * steps.get(base, 0) for steps in indices)
    return (base, step) if in_step and not any(n.axes & {axis, base} for n in others) else None
