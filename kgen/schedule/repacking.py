"""The ways to store a product's factors first, so that they can be copied into tiles as they are.

Both get the longest loop of the depth last, which for a convolution is its channels. One that is read through
windows is stored as the array under them. The other is stored whole, in the depth's order. Where the windows'
places are the depth, as in a filter's gradient, the channels may come last all the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.ir.nodes import Node
from kgen.lower.nest import Nest, where_of
from kgen.lower.products import Product, found_again
from kgen.lower.repacking import Underlying, with_padded_depth, with_stored_factors
from kgen.lower.residues import with_shared_windows, with_tests_off_windows
from kgen.schedule.stored_factors import unless_stored
from kgen.target import LINE_BYTES, PACK_BYTES
from kgen.tile.factors import Source
from kgen.tile.job import Job
from kgen.tile.methods import Method
from kgen.tile.outlet import Outlet


@dataclass(frozen=True)
class Repacking:
    before: tuple[Nest, ...]
    job: Job
    product: Product


def repackings(job: Job, product: Product, method: Method, tag: str) -> Iterator[Repacking]:
    """One for each length that the channels might be padded to. `method` is for the product's own sides."""
    if not all(factor.lead for pair in product.pairs for factor in pair):
        return
    side = max(range(2), key=lambda side: _overlap(job, product, side))
    nest = with_tests_off_windows(job.nest, product, side)
    found = found_again(nest, product)
    if found and found.batch and not found.reduced:
        nest = with_shared_windows(nest, found, side, job.ranges, job.target.shifted_residues)
        found = found_again(nest, product)
    if not found:
        return
    job, product = job.with_nest(nest), found
    array = _under_windows(job, product, product.factors(side)[0].value)
    if (turned := _with_channels_last(job, product, method, side, array)) and (
        new := _stored(job, turned, method, side, tag, along_depth=False)
    ):
        yield new
    unslid = [loop for loop in product.depth if loop in array.extents]
    if not unslid:
        return
    channel, other = max(unslid, key=nest.extents.__getitem__), product.factors(1 - side)[0].lead
    assert other
    taps = sorted({*product.depth} - {channel}, key=lambda tap: (-abs(where_of(other).stride(tap)), tap))
    runs = [job.target.window_bytes, LINE_BYTES] * (method.engine == "warpgroups") + [PACK_BYTES]
    slides = None if array == Underlying.whole(nest, product.factors(side)[0].value) else side
    lengths: list[int] = []
    for run in runs if slides == side else (method.stored[0].size,):
        length = nest.extents[channel] + -nest.extents[channel] % (run // method.stored[0].size)
        if length not in lengths:
            lengths.append(length)
            padded = with_padded_depth(nest, product, channel, length)
            found = found_again(padded, product, (*taps, channel))
            if found and (new := _stored(job.with_nest(padded), found, method, slides, tag)):
                yield new


def _with_channels_last(
    job: Job, product: Product, method: Method, side: int, array: Underlying
) -> Product | None:
    """If the windows' places are summed: with the side's taps first, and then channels that fill lines."""
    extents, free, size = job.nest.extents, product.sides[side], method.stored[side].size
    taps = tuple(loop for loop in free if loop not in array.extents)
    channels = tuple(loop for loop in free if loop not in taps)
    if not (taps and len(channels) == 1 and method.engine == "warpgroups" and size == 2):
        return None
    is_summed = job.nest.points(taps) < job.nest.points({*product.depth} - {*array.extents})
    if not is_summed or extents[channels[0]] * size % LINE_BYTES:
        return None
    return product.with_side(side, taps + channels)


def _under_windows(job: Job, product: Product, value: Node, apart: tuple[str, ...] = ()) -> Underlying:
    array = Underlying.whole(job.nest, value).without_overlaps(job.ranges, apart, ())
    # Of the depth's loops that are left, the longest is no tap.
    longest = sorted(
        (loop for loop in product.summed if loop in array.extents), key=array.extents.__getitem__
    )
    array = array.without_overlaps(job.ranges, (*apart, *longest[-1:]), product.summed)
    return array.without_borders(job.ranges, apart)


def _overlap(job: Job, product: Product, side: int) -> tuple[float, int]:
    """How often a side's windows take each element, and how many they take."""
    value = product.factors(side)[0].value
    points = job.nest.points(value.axes)
    return points / _under_windows(job, product, value).size, points


def _stored(
    job: Job, product: Product, method: Method, slides: int | None, tag: str, along_depth: bool = True
) -> Repacking | None:
    """`slides` is the side that has windows. Lines run along the depth, or else along the sides."""
    nest, target, maps = job.nest, job.target, method.engine == "warpgroups"
    before, parts = list[Nest](), dict[Node, tuple[Node, ...]]()
    outlet = Outlet(job, product)
    results = where_of(outlet.largest_store) if outlet.stores else None
    for side, factor in ((s, own) for s in range(2) for own in product.factors(s)):
        stored, count = method.stored[side], method.parts[side]
        source = Source(job, product, factor, side, stored, count, None if stored.size == 2 else True, maps)
        if _is_copied_whole(source):
            continue
        free = factor.free
        inner = product.depth if along_depth else free
        if side == slides:
            # Its added channels are stored too, since writing parts of sectors takes longer.
            line = inner[-1:]
            array = _under_windows(job, product, factor.value, line)
        else:
            array, line = Underlying.whole(nest, factor.value), inner
        if results and along_depth:
            free = tuple(sorted(free, key=lambda loop: -abs(results.stride(loop))))
        is_reused = nest.points(product.loops) >= target.repacked_reuse * array.size
        fits = array.size * count * stored.size <= target.stored_product_bytes
        if not (fits and {*line} <= array.extents.keys() and (is_reused or slides == 1 - side)):
            return None
        name = f"{factor.lead.buffer.name.split()[0] if factor.lead else 'factor'}_packed"
        name += "{}" * (count > 1) + f" {tag}" + "+" * len(parts)
        order = product.batch + (free + product.depth if along_depth else product.depth + free)
        needed, parts[factor.value] = unless_stored(
            job, *array.stored(nest, order, line, stored, count, name)
        )
        before += needed
    new = with_stored_factors(nest, product, parts, method.products > 1)
    found = found_again(new, product, product.depth)
    return Repacking(tuple(before), job.with_nest(new), found) if found else None


def _is_copied_whole(source: Source) -> bool:
    if source.maps:
        return source.loading == "tensor_map"
    return source.loading == "async" and source.packing.vector * source.stored.size == PACK_BYTES


def in_batches(product: Product) -> Product | None:
    """With all but the contiguous loop of a side as more of the batch, so that its factors are matrices."""
    for side, loops in enumerate(() if product.reduced or product.mask else product.sides):
        if len(loops) > 1 and all(factor.contiguous == loops[-1] for factor in product.factors(side)):
            return replace(product.with_side(side, loops[-1:]), batch=product.batch + loops[:-1])
    return None
