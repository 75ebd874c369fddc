"""Finds the sliding windows in a factor's read, so that the copy engine can gather them.

`x.at(h=p + r - 1, w=q + s - 1, outside=0)` slides along two dimensions. Each row of the product is a
place (p, q) in some image, and each of its steps takes one tap (r, s) of neighbouring channels. Windows
may slide along one to three dimensions. In a filter's gradient, the places are the terms instead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from kgen.formulas import gcd
from kgen.ir.nodes import conjuncts
from kgen.lower.nest import Position, Read, position, where_of
from kgen.lower.repacking import MOST_STEP, limit_of
from kgen.target import LINE_BYTES
from kgen.tile.job import Job
from kgen.tile.operands import Corners, Sliding, TensorMap

# The bits that there are for a corner and for a tap, by how many dimensions windows slide along.
_BITS = {2: 8, 1: 16, 3: 5}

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
    slides: tuple[Slide, ...]
    # The map's first and last coordinates. Groups are in one or the other.
    channel: Position
    image: Position
    # With no box yet.
    tensor_map: TensorMap


def find_windows(job: Job, read: Read, free: tuple[str, ...], depth: tuple[str, ...]) -> Windows | None:
    at, extents, size = where_of(read), job.nest.extents, read.buffer.dtype.size
    *taps, channel = depth
    limits = _limits(job, read)
    if limits is None or at.stride(channel) != 1 or extents[channel] * size % job.target.window_bytes:
        return None
    low, high = limits.pop(position(0, [(channel, 1)]), (0, math.inf))
    if low > 0 or high < 1:
        return None
    groups = sorted(at.axes - {*free, *depth}, key=lambda loop: (at.stride(loop), loop))
    for rank in (rank for rank in _BITS if len(free) <= rank + 1 and len(taps) <= rank):
        *places, image = (*free[::-1], *[None] * (rank + 1))[: rank + 1]
        for paired in dict.fromkeys(permutations((*taps, *[None] * rank)[:rank])):
            pairs = list(zip(places, paired, strict=True))
            guarded = [next((index for index in limits if index.axes <= {*pair}), None) for pair in pairs]
            if limits.keys() != {index for index in guarded if index}:
                continue
            found = (_slide(job, at, *p, i, limits, _BITS[rank]) for p, i in zip(pairs, guarded, strict=True))
            if len(slides := tuple(filter(None, found))) == rank:
                channels = math.floor(min(high, extents[channel]))
                return _windows(job, read, slides, channel, channels, image, groups)
    return None


def find_summed_windows(
    job: Job, read: Read, depth: tuple[str, ...], free: tuple[str, ...]
) -> Windows | None:
    """Those whose places are a product's depth. A box is then a step's places, for a line of channels."""
    if job.nest.extents[free[-1]] * read.buffer.dtype.size % LINE_BYTES:
        return None
    found = find_windows(job, read, depth, free)
    # The last step runs past the last image, and must find zeros there, not the next group.
    return found if found and found.image.axes <= {*depth} else None


def _windows(
    job: Job,
    read: Read,
    slides: tuple[Slide, ...],
    channel: str,
    channels: int,
    image: str | None,
    groups: Sequence[str],
) -> Windows | None:
    """Each loop of `groups` must carry on from the channels, or from the images."""
    at, extents, size = where_of(read), job.nest.extents, read.buffer.dtype.size
    first, last = [(channel, 1)], [(image, 1)] if image else []
    images, apart = (extents[image], at.stride(image)) if image else (1, LINE_BYTES)
    is_padded = channels < extents[channel]
    for loop in groups:
        if at.stride(loop) == channels and not is_padded:
            first.append((loop, channels))
            channels *= extents[loop]
        elif not last or at.stride(loop) == images * apart:
            apart = apart if last else at.stride(loop)
            last.append((loop, images))
            images *= extents[loop]
        else:
            return None
    tensor_map = TensorMap(
        read.buffer.name,
        (at.offset - sum((s.sliding.start + s.sliding.first_tap) * s.stride for s in slides)) * size,
        tuple(stride * size for stride in (1, *(slide.stride for slide in slides), apart)),
        (channels, *(slide.length for slide in slides), images),
        corners=Corners(*zip(*((s.sliding.start, s.end, s.sliding.step) for s in slides), strict=True)),
    )
    return Windows(slides, position(0, first), position(0, last), tensor_map)


def _limits(job: Job, read: Read) -> dict[Position, _Limits] | None:
    """What the read's guard asks of each index, unless it asks anything else."""
    limits = dict[Position, _Limits]()
    for check in conjuncts(read.guard) if read.guard else ():
        if not (found := limit_of(check, job.ranges)):
            return None
        low, high = limits.get(found[0], (-math.inf, math.inf))
        limits[found[0]] = max(low, found[1]), min(high, found[2])
    return limits


def _slide(
    job: Job,
    at: Position,
    place: str | None,
    tap: str | None,
    index: Position | None,
    limits: Mapping[Position, _Limits],
    bits: int,
) -> Slide | None:
    """`index` is what the guard checks along this dimension. With none, any that fits the strides does."""
    loops = [loop for loop in (place, tap) if loop]
    common = gcd(*map(at.stride, loops)) or LINE_BYTES
    low, high = limits[index] if index else (-math.inf, math.inf)
    index = index or position(0, ((loop, at.stride(loop) // common) for loop in loops))
    stride = common // (gcd(*map(index.stride, loops)) or 1)
    if not all(0 != index.stride(loop) * stride == at.stride(loop) for loop in loops):
        return None
    step, dilation = (index.stride(loop) if loop else 1 for loop in (place, tap))
    travel, reach = (
        abs(index.stride(loop)) * (job.nest.extents[loop] - 1) if loop else 0 for loop in (place, tap)
    )
    # A window starts at its lowest element, which is the last tap if they are flipped.
    first_tap = reach if dilation < 0 else 0
    lowest = index.offset - first_tap
    # The dimension is cut to what is read of it, which keeps its corners small.
    origin = math.floor(max(low, lowest))
    start, length = lowest - origin, math.floor(min(high, lowest + travel + reach + 1)) - origin
    end = start + travel - (length - 1)
    fits = 0 < step <= MOST_STEP and max(-start, abs(end)) < 2 ** (bits - 1) and reach < 2**bits
    if not (fits and length > 0):
        return None
    return Slide(Sliding(place, tap, step, dilation, start, first_tap), length, end, stride)
