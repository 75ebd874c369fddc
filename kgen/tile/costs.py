"""About how long a tiling of a product takes, which is all that choosing one needs."""

import math
from dataclasses import dataclass

from kgen.dtypes import FLOAT32, FLOAT64, INT32
from kgen.tile.engines import PART_PRODUCTS, Option
from kgen.tile.factors import Source
from kgen.tile.job import ceil_div
from kgen.tile.packing import PACK_BYTES, WORD
from kgen.tile.walks import WARP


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


def _multiply_rate(option: Option, costs: Costs) -> float:
    method, sums = option.method, math.prod(option.tile) / option.multipliers
    if method.engine == "lanes":
        rate = costs.lane_rate / {FLOAT32: 1, FLOAT64: 2, INT32: 2}.get(method.sums, 7)
        return rate / (1 + costs.lane_sums / sums)
    if option.by_warpgroups:
        rate = costs.warpgroup_rate / (1 + costs.warpgroup_sums / (option.tile[1] / 2))
    else:
        rate = (costs.warp_rate if method.swizzled else 4 * costs.double_rate) / (1 + costs.warp_sums / sums)
    return rate * 2 / method.stored[0].size / (PART_PRODUCTS if method.parts > 1 else 1)


def _loading(option: Option, source: Source, costs: Costs) -> float:
    """For one element."""
    packing = source.packing
    if source.loading != "registers":
        return costs.copy / packing.vector * (source.loading == "async")
    narrow = sum(
        p.length * p.access.buffer.dtype.size / max(p.alignment, WORD) - 1 for p in packing.patches if p.run
    )
    turning = costs.turn * (source.depth_major != source.along_depth)
    return (
        (costs.pack + costs.narrow * narrow) / packing.vector
        + turning
        + costs.split * (option.method.parts > 1)
    )


def cycles(option: Option, costs: Costs = Costs()) -> float:
    def together(*times: float) -> float:
        return max(times) + costs.overlap * min(times)

    job, results = option.job, math.prod(option.tile)
    sides = zip(option.sources, option.tile, strict=True)
    step = option.depth * together(
        results / _multiply_rate(option, costs), sum(_loading(option, s, costs) * side for s, side in sides)
    )
    vector = math.gcd(option.lengths[1 if option.turned else 2], PACK_BYTES // 2)
    finish = results * (costs.result + costs.result_pack / vector)
    # A block by itself has too few warps to keep the multiprocessor busy, and waits for its loads.
    idle = max(8 * WARP / option.threads, 1) ** 0.5
    waits = any(source.loading == "registers" for source in option.sources) and not option.by_warpgroups
    slowest_step = step * idle + (costs.latency if waits else costs.step)
    alone = option.steps * slowest_step + finish * max(8 * WARP / option.multipliers, 1) ** 0.5 + costs.tile
    each = ceil_div(option.tiles, job.target.multiprocessors)
    busy = max(each * (option.steps * step + finish), ceil_div(each, option.resident) * alone)
    bandwidth = costs.memory_rate * job.target.multiprocessors
    time = together(busy, sum(map(job.nest.footprint, job.major)) / bandwidth)
    partials = math.prod(option.lengths[:3]) * option.splits * option.method.sums.size
    return (
        max(time + costs.second_kernel + partials / bandwidth, costs.two_launches)
        if option.splits > 1
        else time
    )
