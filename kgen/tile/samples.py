"""How a map takes its *samples*: gathers at coordinates that are floats, as in a resize or a warp."""

from kgen.ir.nodes import Node, operands_of, walk
from kgen.lower.nest import Read
from kgen.target import PACK_BYTES
from kgen.tile.job import power_below
from kgen.tile.packing import WORD, Packing


def loop_sharing_samples(packing: Packing) -> str | None:
    """A short loop, such as the planes of an image, whose points all sample at the same coordinates."""
    job, gathers = packing.job, _samples(packing).values()
    if not gathers or job.is_small or not (unrolled := job.nest.points(packing.unrolled)):
        return None
    room = min(job.target.unrolled_points // unrolled, job.target.repeated_points)
    short = (loop for loop in packing.walked[:-1] if job.nest.extents[loop] <= room)
    shared = (loop for loop in short if not any(loop in gather.axes for gather in gathers))
    return next(shared, None)


def most_sampled_points(base: Packing) -> int:
    """The longer a pack, the further apart lanes sample, and the more lines each of their loads touches."""
    if not (samples := _samples(base)):
        return PACK_BYTES
    loads = sum(_loads(base, read) for read in samples)
    can_slant = any(
        sum(base.lane in term.axes for term in operands_of(gather, "add")) > 1 for gather in samples.values()
    )
    most = base.job.target.slanted_loads if can_slant else base.job.target.sampled_loads
    return min(power_below(most // max(loads, 1)), PACK_BYTES)


def _samples(packing: Packing) -> dict[Read, Node]:
    """Those that move along the lane, with their gathers."""
    return {
        read: read.gather
        for read in packing.accesses
        if isinstance(read, Read) and read.gather
        if any(node.dtype.is_float and packing.lane in node.axes for node in walk([read.gather]))
    }


def _loads(base: Packing, read: Read) -> int:
    """The instructions that one point takes."""
    if not ((patch := base.patch_of(read)) and patch.run):
        return base.points(read.axes - {*base.walked})
    return base.points(patch.repeats) * patch.length * read.buffer.dtype.size // max(patch.alignment, WORD)
