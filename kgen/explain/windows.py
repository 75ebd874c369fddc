"""What tiles with halos read and load, and why a window did not get them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kgen.call import Call
from kgen.dtypes import DType
from kgen.ir.nodes import At, Input, Node, Put, Reduce, RowOp, walk
from kgen.ir.ranges import Range, hull
from kgen.ir.stencils import FILL, reaches
from kgen.lower.nest import Access, Nest, Read
from kgen.passes.forms import Result
from kgen.passes.placement import is_plain_product, is_tiled
from kgen.passes.sequence import after_each_pass
from kgen.passes.shifts import Shifts
from kgen.passes.stencils import is_too_wide
from kgen.planning import Request
from kgen.schedule.stencils import Stencil
from kgen.target import Target
from kgen.tile.halos import Extent
from kgen.tile.job import Job, ceil_div


def within_reach(job: Job, access: Access) -> Nest:
    """The nest, with a staged array's loops cut to what the windows cover."""
    nest, spans = job.nest, dict[str, Range]()
    for stage, reach in reaches(nest.stores, nest.extents).items() if job.stages else ():
        for side, (low, high) in zip(stage.sides, reach, strict=True) if stage.value is access else ():
            span = low, high + (nest.extents[side.along] - 1) * side.scale if side.along else high
            spans[side.axis] = hull(spans.get(side.axis, span), span)
    cut = {loop: min(high - low + 1, nest.extents[loop]) for loop, (low, high) in spans.items()}
    return replace(nest, extents={**nest.extents, **cut})


def halo_loads(job: Job, tiling: Stencil) -> Counter[str]:
    """The bytes of each array that blocks load between them."""
    tile, loads = dict(tiling.tile), Counter[str]()
    counts = {loop: ceil_div(job.nest.extents[loop], length) for loop, length in tile.items()}

    def points(extent: Extent) -> int:
        side, size = extent.side, job.value(extent.size)
        step = tile[side.along] * side.scale if side.along else 0
        starts = [extent.start + step * i for i in range(counts.get(side.along or "", 1))]
        low, high = (0, size) if is_clipped else (starts[0], starts[-1] + extent.length)
        if extent.reach and own.copy and not is_clipped:  # Only what results depend on is padded.
            first, last, count = extent.reach
            low, high = min(first, 0), max(last + 1 + (job.value(count) - 1) * side.scale, size)
        return sum(max(min(start + extent.length, high) - max(start, low), 0) for start in starts)

    for own in tiling.loaded:
        sides = own.stage.sides
        is_clipped = bool(own.copy and own.copy.zeroes) or {FILL} == {s.outside for s in sides} - {None}
        again = math.prod(count for loop, count in counts.items() if all(s.along != loop for s in sides))
        for read in (node for node in walk([own.stage.value]) if isinstance(node, Read)):
            loads[read.buffer.name] += again * math.prod(map(points, own.box)) * read.buffer.dtype.size
    return loads


def why_not_staged(call: Call, target: Target) -> Iterator[str]:
    if not any(isinstance(node, At) for node in call.program.nodes) or 0 in call.shapes.sizes.values():
        return
    frame = Request.of(call, target).frame
    *_, (_, program) = after_each_pass(frame.program, frame.costs)
    costs, values = frame.costs, [output.value for output in program.outputs.values()]
    # A put is in memory before anything reads it, and its operands are results of their own.
    puts: dict[Node, DType] = {node: node.held for node in program.nodes if isinstance(node, Put)}
    values += [operand for put in puts for operand in put.children]
    shifts = Shifts(costs, values, lambda node: node.uniform or isinstance(node, Input | Put), frozenset())
    for node in program.nodes:
        if isinstance(node, RowOp) and node not in shifts.windows and (cause := _obstacle(shifts, node)):
            yield f"The window over `{', '.join(node.over)}` is read without halos, because {cause}."
    for name, output in program.outputs.items():
        if output.value in shifts.sliding and is_too_wide(
            shifts, puts, Result(name, output.dtype, output.axes, output.value)
        ):
            yield f"The windows of `{name}` reach so far that no tile's halo fits in shared memory."


def _obstacle(shifts: Shifts, node: RowOp) -> str | None:
    costs, target, over = shifts.costs, shifts.costs.target, frozenset(node.over)
    slid = over.intersection(axis for child in node.children for axis in shifts.slid.get(child, ()))
    if not slid:
        gathers = (n for n in walk(node.children, _is_row) if isinstance(n, At) and n not in shifts.moves)
        is_window = any(
            index.axes & over and index.axes - over and _of_axes(index)
            for n in gathers
            for index in n.indices
        )
        cause = "its index is not one axis of the results plus small multiples of its own, or its fill varies"
        return cause if is_window and not is_plain_product(node) else None
    if node.how == "median":
        return f"only a plain `.at` of up to {target.exchanged_points} points gets its median by exchanges"
    if not isinstance(node, Reduce):
        return "it is sorted or scanned"
    if is_plain_product(node) and is_tiled(costs, node):
        return None  # A convolution has tiles of its own.
    if (points := costs.size(over)) > target.window_points:
        return (
            f"it has {points:,} points, and the most is {target.window_points:,}. Two passes would have fewer"
        )
    if (whole := costs.size(over - slid)) > target.window_channels:
        return (
            f"it also takes in {whole:,} points that do not slide, and the most is {target.window_channels}"
        )
    return None


def _is_row(node: Node) -> bool:
    return isinstance(node, RowOp)


def _of_axes(index: Node) -> bool:
    return not any(isinstance(node, Input) for node in walk([index]))
