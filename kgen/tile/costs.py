"""About how long a tiling of a product takes, which is all that choosing one needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kgen.dtypes import FLOAT32, FLOAT64, INT32
from kgen.formulas import estimate, gcd
from kgen.lower.products import Product
from kgen.target import PACK_BYTES, SECTOR_BYTES
from kgen.tile.engines import WARPGROUP_ROWS, Option
from kgen.tile.factors import Source
from kgen.tile.job import Job
from kgen.tile.methods import Method
from kgen.tile.operands import PIECE
from kgen.tile.packing import WORD
from kgen.tile.typical import Typical
from kgen.tile.walks import WARP, WARPGROUP


@dataclass(frozen=True)
class Costs:
    """In cycles of one multiprocessor. They are a least-squares fit to 750 timings on Hopper."""

    # Multiply-adds in a cycle: of float32 in the lanes, and on tensor cores of 16-bit floats and of doubles.
    lane_rate: float = 110
    warp_rate: float = 1000
    warpgroup_rate: float = 2400
    double_rate: float = 220
    # A thread with few sums reads more of shared memory for each. With this many, that doubles its time.
    lane_sums: float = 6.4
    warp_sums: float = 20
    warpgroup_sums: float = 12
    # Bytes in a cycle.
    memory_rate: float = 12.5
    # For a pack that is copied, for one that goes through registers and each further load of it,
    # and for each element that is turned or split.
    copy: float = 0.11
    pack: float = 0.38
    narrow: float = 0.18
    turn: float = 0.026
    split: float = 0.016
    # These two are set by hand: for each instruction of an inexact function where eight warps run it, and
    # for each sum that a stage folds.
    instruction: float = 0.02
    fold: float = 0.012
    # Timed on softmaxes: a short pack of results works out again what its row's states give.
    short_pack: float = 0.7
    # Timed on windows: for each pack that loading warps copy, and for each run of neighbouring terms. Then
    # for each line that the copy engine takes, with the rate of its bytes, and if it starts inside a sector.
    window_copy: float = 0.35
    run: float = 1
    line: float = 1.15
    line_rate: float = 60
    straddling: float = 1.6
    # Timed on promoted sums: the wait for a slice, and each scale that is loaded from a sector of its own.
    # Then the share of all that work which shows, and how it grows with a tile's elements for each sum.
    slice_latency: float = 120
    scattered_scale: float = 0.7
    promoting: float = 0.55
    filling: float = 25
    # A step takes at least this long, or this if its loads are waited for.
    step: float = 140
    latency: float = 570
    # For each pack of results, each result, and each tile.
    result_pack: float = 0.2
    result: float = 0.063
    tile: float = 610
    second_kernel: float = 2500
    # The host cannot launch two kernels in less.
    two_launches: float = 22000
    # The share of the shorter of two things that does not hide behind the longer.
    overlap: float = 0.72


def _peak_rate(method: Method, costs: Costs) -> float:
    if method.engine == "lanes":
        return costs.lane_rate / {FLOAT32: 1, FLOAT64: 2, INT32: 2}.get(method.sums, 7)
    in_warps = costs.warp_rate if method.swizzled else 4 * costs.double_rate
    rate = costs.warpgroup_rate if method.engine == "warpgroups" else in_warps
    # Hopper's mma.sync widens float8 first, which takes as long again.
    size = 4 if method.stored[0].is_float8 and method.engine == "warps" else method.stored[0].size
    return rate * 2 / size / method.products


def _multiply_rate(option: Option, costs: Costs) -> float:
    method, sums = option.method, math.prod(option.tile) / option.multipliers
    if option.by_warpgroups:
        reading = costs.warpgroup_sums / ((option.slice_pieces[1] * PIECE[1] or option.width) / 2)
    else:
        reading = (costs.lane_sums if method.engine == "lanes" else costs.warp_sums) / sums
    return _peak_rate(method, costs) / (1 + reading) / len(option.product.totals)


def _multiplying(option: Option, costs: Costs) -> float:
    """For one term of each of a tile's sums."""
    results = math.prod(option.tile)
    in_cores = results / _multiply_rate(option, costs)
    if not (promotion := option.promotion(option.depth)):
        return in_cores
    scales = {scale.side: scale for scale in promotion.scales}
    # Columns with scales of their own load them, and multiply them by the rows'.
    of_columns = (0.25 + (0 in scales)) / scales[1].run if 1 in scales else 0
    instructions = 1 + of_columns + 2 * option.method.stored[0].is_int
    sums = results * len(option.product.totals)
    in_lanes = sums * instructions / promotion.terms / option.job.target.lane_rate
    loads = sum(option.tile[scale.side] // scale.run for scale in promotion.scales if scale.is_scattered)
    time = in_cores + in_lanes + loads * costs.scattered_scale / option.depth
    if not option.by_warpgroups:
        return time
    # A warpgroup by itself leaves the tensor cores idle from one slice to the next.
    slices = sums / (WARPGROUP_ROWS * promotion.pieces[1] * PIECE[1]) * (option.multipliers == WARPGROUP)
    share = (
        costs.promoting + costs.filling * sum(option.tile[source.side] for source in option.sources) / sums
    )
    return (time + slices * costs.slice_latency / promotion.terms) * share


def least_cycles(job: Job, product: Product, method: Method, costs: Costs = Costs()) -> float:
    """No tiling of this method is estimated to take fewer."""
    share = estimate(product.mask.share) if product.mask else 1
    work = Typical.of_product(job, product).points(product.loops) * len(product.totals) * share
    return work / _peak_rate(method, costs) / job.target.multiprocessors


def _loading(option: Option, source: Source, costs: Costs) -> float:
    """For one element."""
    packing = source.packing
    if source.loading != "registers":
        is_broken = source.along_depth and len(option.product.depth) > 1
        copy = costs.window_copy if is_broken and option.by_warpgroups else costs.copy
        each = max(copy / packing.vector, costs.run / estimate(packing.length) if is_broken else 0)
        return each * (source.loading == "async") * source.parts
    narrow = sum(
        p.length * p.access.buffer.dtype.size / max(p.alignment, WORD) - 1 for p in packing.patches if p.run
    )
    turning = costs.turn * (source.depth_major != source.along_depth)
    return (
        (costs.pack + costs.narrow * narrow) / packing.vector
        + turning
        + costs.split * source.is_split
        + costs.instruction * source.work * (2 * WARPGROUP / option.loaders if option.by_warpgroups else 1)
    )


def _gathering(option: Option, costs: Costs) -> float:
    """The copy engine's time for a step with windows, which the cache serves again for each tap."""
    if not any(source.windows for source in option.sources):
        return 0
    return sum(
        option.tile[source.side]
        * source.parts
        * (costs.line + option.depth * source.stored.size / costs.line_rate)
        * (costs.straddling if source.straddles(SECTOR_BYTES // source.stored.size) else 1)
        for source in option.sources
    )


def cycles(option: Option, costs: Costs = Costs()) -> float:
    def together(*times: float) -> float:
        return max(times) + costs.overlap * min(times)

    job, outlet, results = option.job, option.outlet, math.prod(option.tile)
    loading = sum(_loading(option, source, costs) * option.tile[source.side] for source in option.sources)
    step = option.depth * together(_multiplying(option, costs), loading)
    vector = gcd(estimate(option.lengths[1 if outlet.turned else 2]), PACK_BYTES // 2)
    steps, run = estimate(option.usual_steps), estimate(option.run)
    storing = costs.result * len(option.product.totals) + costs.result_pack / vector
    storing += costs.short_pack * (1 / vector - 2 / PACK_BYTES) * outlet.needs_whole_rows
    # Each of a lane's rows is one chain of operations, and few chains leave it waiting.
    folding = costs.fold * len(outlet.state_bytes) * (1 + option.multipliers / option.tile[0])
    finish = results * (storing * bool(outlet.stores) + folding + costs.instruction * outlet.folding_work)
    # A block by itself has too few warps to keep the multiprocessor busy, and waits for its loads.
    idle = max(8 * WARP / option.threads, 1) ** 0.5
    waits = any(source.loading == "registers" for source in option.sources) and not option.by_warpgroups
    slowest_step = step * idle + (costs.latency if waits else costs.step)
    alone = steps * slowest_step + finish * max(8 * WARP / option.multipliers, 1) ** 0.5 + costs.tile
    typical = option.typical
    each = typical.turns(option.typical_tiles, job.target.multiprocessors)
    busy = run * max(each * (steps * step + finish), typical.turns(each, option.resident) * alone)
    time = together(busy, _moving(job, typical.traffic, costs))
    time = max(time, run * each * steps * _gathering(option, costs))
    if option.splits > 1:
        partials = option.lengths[2] * option.splits * option.method.sums.size * len(option.product.totals)
    elif option.leaves_states:
        partials = option.column_runs * sum(outlet.state_bytes)
    else:
        return time
    return with_passes(job, time, [math.prod(option.lengths[:2]) * partials], costs)


def _moving(job: Job, size: float, costs: Costs) -> float:
    return estimate(size) / (costs.memory_rate * job.target.multiprocessors)


def with_passes(job: Job, time: float, sizes: Sequence[int], costs: Costs = Costs()) -> float:
    """A kernel's time, and that of further ones that each move this many bytes."""
    total = time + sum(costs.second_kernel + _moving(job, size, costs) for size in sizes)
    return max(total, costs.two_launches * (1 + len(sizes)) / 2)
