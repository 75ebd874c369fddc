"""Finds the sliding windows in a factor's read, so that the copy engine can gather them.

`x.at(h=p + r - 1, w=q + s - 1, outside=0)` slides along two dimensions. Each row of the product is a
place (p, q) in some image, and each of its steps takes one tap (r, s) of neighbouring channels.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

from kgen.formulas import gcd
from kgen.ir.nodes import conjuncts, is_call
from kgen.lower.nest import Position, Read, position, where_of
from kgen.lower.ranges import Ranges
from kgen.target import LINE_BYTES
from kgen.tile.job import Job
from kgen.tile.operands import Corners, Sliding, TensorMap

# What a tensor map of four dimensions has bits for.
_MOST_STEP, _MOST_CORNER, _MOST_REACH = 8, 127, 255

# The least value of an index that is inside its array, and the first past it.
_Limits = tuple[float, float]


@dataclass(frozen=True)
class Slide:
    """A dimension that windows slide along. It reads as zeros outside its length."""

    sliding: Sliding[int]
    length: int
    # How far the last place stands past the last element.
    end: int
    # In elements.
    stride: int


@dataclass(frozen=True)
class Windows:
    # The one of the innermost free loop first.
    slides: tuple[Slide, Slide]
    image: str | None
    # With no box yet.
    tensor_map: TensorMap


def find_windows(job: Job, read: Read, free: tuple[str, ...], depth: tuple[str, ...]) -> Windows | None:
    at, extents, size = where_of(read), job.nest.extents, read.buffer.dtype.size
    *taps, channel = depth
    limits = _limits(job, read)
    if limits is None or len(free) > 3 or len(taps) > 2 or not at.axes <= {*free, *depth}:
        return None
    if at.stride(channel) != 1 or extents[channel] * size % job.target.window_bytes:
        return None
    *places, image = (*free[::-1], None, None)[:3]
    for paired in permutations((*taps, None, None)[:2]):
        pairs = list(zip(places, paired, strict=True))
        guarded = [next((index for index in limits if index.axes <= {*pair}), None) for pair in pairs]
        if limits.keys() != {index for index in guarded if index}:
            continue
        across, down = (_slide(job, at, *p, index, limits) for p, index in zip(pairs, guarded, strict=True))
        if across and down:
            starts, steps = (
                (across.sliding.start, down.sliding.start),
                (across.sliding.step, down.sliding.step),
            )
            first = at.offset - starts[0] * across.stride - starts[1] * down.stride
            apart = at.stride(image) if image else LINE_BYTES
            tensor_map = TensorMap(
                read.buffer.name,
                first * size,
                tuple(stride * size for stride in (1, across.stride, down.stride, apart)),
                (extents[channel], across.length, down.length, extents[image] if image else 1),
                corners=Corners(starts, (across.end, down.end), steps),
            )
            return Windows((across, down), image, tensor_map)
    return None


def _limits(job: Job, read: Read) -> dict[Position, _Limits] | None:
    """What the read's guard asks of each index, unless it asks anything else."""
    ranges, limits = Ranges(job.nest.extents, job.scalars), dict[Position, _Limits]()
    for check in conjuncts(read.guard) if read.guard else ():
        if not is_call(check, "greater_equal", "less"):
            return None
        index, (bound, most) = check.children[0], ranges(check.children[1])
        if not isinstance(index, Position) or bound != most:
            return None
        low, high = limits.get(index, (-math.inf, math.inf))
        limits[index] = (low, min(high, bound)) if is_call(check, "less") else (max(low, bound), high)
    return limits


def _slide(
    job: Job,
    at: Position,
    place: str | None,
    tap: str | None,
    index: Position | None,
    limits: Mapping[Position, _Limits],
) -> Slide | None:
    """`index` is what the guard checks along this dimension. With none, any that fits the strides does."""
    loops = [loop for loop in (place, tap) if loop]
    common = gcd(*map(at.stride, loops)) or LINE_BYTES
    low, high = limits[index] if index else (-math.inf, math.inf)
    index = index or position(0, ((loop, at.stride(loop) // common) for loop in loops))
    stride = common // (gcd(*map(index.stride, loops)) or 1)
    if not all(index.stride(loop) > 0 and index.stride(loop) * stride == at.stride(loop) for loop in loops):
        return None
    step, dilation = (index.stride(loop) if loop else 1 for loop in (place, tap))
    travel, reach = (
        index.stride(loop) * (job.nest.extents[loop] - 1) if loop else 0 for loop in (place, tap)
    )
    # The dimension is cut to what is read of it, which keeps its corners small.
    origin = math.floor(max(low, index.offset))
    start, length = index.offset - origin, math.floor(min(high, index.offset + travel + reach + 1)) - origin
    end = start + travel - (length - 1)
    fits = step <= _MOST_STEP and max(-start, abs(end)) <= _MOST_CORNER and reach <= _MOST_REACH
    return (
        Slide(Sliding(place, tap, step, dilation, start), length, end, stride)
        if fits and length > 0
        else None
    )
