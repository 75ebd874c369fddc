"""About how long a product takes whose windows slide over a tile, and the tiling that takes least."""

import math
from dataclasses import dataclass

from kgen.formulas import estimate, gcd
from kgen.lower.products import Product
from kgen.target import LINE_BYTES, SECTOR_BYTES
from kgen.tile.job import Job, ceil_div
from kgen.tile.packing import WORD
from kgen.tile.walks import WARP
from kgen.tile.window_forms import CHUNK, RUN, WindowForm, window_forms
from kgen.tile.window_tiles import WARP_RUNS, WindowTiles, window_tilings


@dataclass(frozen=True)
class Costs:
    """In cycles of one multiprocessor. They are a least-squares fit to 500 timings on Hopper."""

    # For one mma.sync, for another instruction of a warp, and for 128 bytes through the L1 cache.
    mma: float = 1.1
    issue: float = 0.41
    wavefront: float = 0.77
    # The instructions that split a chunk into parts, and that add a product of parts to its sum.
    split: float = 46
    add: float = 1.9
    # Bytes in a cycle from the L2 cache, and what each run that is read or written costs beside its own.
    cache_rate: float = 29
    read_run: float = 31
    written_run: float = 32
    # For writing part of a sector, whose other part comes from the same tile, or much later from another.
    near_part: float = 1.1
    far_part: float = 4.9
    # For each wait for loads, each pass over a tile, each chunk of weights, and the launch.
    latency: float = 560
    tile: float = 540
    weight: float = 3.4
    launch: float = 2200
    # Set by hand: the share lost to each further task of a warp, as a block waits for its last.
    turn: float = 0.02
    # Of what is not the longest, the share that does not hide behind it: among units, and among blocks.
    overlap: float = 0.17
    waiting: float = 0.4


@dataclass(frozen=True)
class _Work:
    """One phase of a tile: warps' instructions, wavefronts, and bytes to or from the L2 cache."""

    instructions: float
    wavefronts: float
    moved: float = 0


def _together(overlap: float, *times: float) -> float:
    return max(times) + overlap * (sum(times) - max(times))


def _staging(tiles: WindowTiles, costs: Costs) -> _Work:
    form, groups = tiles.form, tiles.columns.groups
    loader, parts, channels = form.loaders[0], form.method.parts[0], form.channel_count
    size = loader.factor.lead.buffer.dtype.size if loader.factor.lead else 0
    points = math.prod(tiles.covered) * groups
    chunks, loads = points * form.layers / WARP, points * channels / loader.packing.vector / WARP
    if loader.along_channels:
        run = channels / tiles.passes * (groups if tiles.passes == 1 else 1)
        lines = min(channels, CHUNK) * size * WARP / LINE_BYTES
    else:
        run, lines = tiles.covered[-1], max(loader.points * size / WORD, 1)
    locating = 35 / (tiles.shares[0].together * loader.points)
    each = locating + CHUNK * (1 + loader.work) + costs.split * (parts > 1)
    moved = points * channels * (size + costs.read_run / run)
    return _Work(chunks * each + 3 * loads, loads * (lines + 0.5) + 6 * chunks * parts, moved)


def _mmas(form: WindowForm) -> float:
    """For one fragment of a task."""
    return form.lines / 2 * form.slides[-1].taps * RUN * form.method.products


def _task(tiles: WindowTiles, costs: Costs) -> _Work:
    """Multiplying and storing."""
    form, columns, method = tiles.form, tiles.columns, tiles.form.method
    rows = 2 * form.fragment_loads * method.parts[0] * columns.task_groups
    fragments = form.lines * (rows + form.slides[-1].taps * columns.across * method.parts[1])
    multiplying = _mmas(form) * columns.across * (1.2 + costs.add * method.adds_outside)
    multiplying += fragments / 3 + 8 * form.lines + 40 * tiles.passes

    sums, vector, turned = 4 * RUN * columns.across, form.results.vector, form.turned
    storing = sums * (form.epilogue_work / 3 + (10 + 6 * form.crosses) / vector + 5 * form.redoes)
    width = min(columns.fragments * CHUNK, form.columns) * columns.task_groups
    size = form.outlet.largest_store.buffer.dtype.size
    moved = WARP_RUNS * RUN * width * (size + costs.written_run / (tiles.lengths[-1] if turned else width))
    return _Work(
        multiplying + storing, fragments + sums * (2 * form.crosses + (2 if turned else 4) / vector), moved
    )


def _partial_sectors(tiles: WindowTiles) -> tuple[float, float]:
    """How many a tile writes, and how many of them it shares with other tiles."""
    form, columns = tiles.form, tiles.columns
    strides = {loop: estimate(stride) for loop, stride in form.stored_strides.items()}
    size, width = form.outlet.largest_store.buffer.dtype.size, min(columns.count, form.columns)
    results = math.prod(tiles.lengths) * columns.groups * width
    places = [(slide.place, n) for slide, n in zip(form.slides, tiles.lengths, strict=True)][::-1]
    others = [
        (loops[-1], n)
        for loops, n in ((form.product.sides[1], width), (form.product.batch, columns.groups))
        if loops
    ]
    # A run of memory goes on through each loop that the tile takes whole.
    run, extents = size, {loop: estimate(extent) for loop, extent in form.job.nest.extents.items()}
    for _ in range(len(strides)):
        loop, length = next(((loop, n) for loop, n in places + others if strides.get(loop) == run), ("", 0))
        if not loop:
            break
        run *= min(length, extents[loop])
        if length < extents[loop]:
            break
        del strides[loop]
    aligned = int(gcd(SECTOR_BYTES, run, *(stride for stride in strides.values() if stride > run)))
    piece = (
        2 * SECTOR_BYTES
        if form.turned
        else min(columns.fragments * CHUNK, width) * columns.task_groups * size
    )

    def cuts(length: int) -> float:
        return 2 * (1 - gcd(aligned, length) / SECTOR_BYTES) * results * size / max(length, SECTOR_BYTES // 2)

    return cuts(min(piece, run)), cuts(run)


def _waits(tiles: WindowTiles, side: int) -> int:
    share = tiles.shares[side]
    return 1 if tiles.form.loaders[side].is_async else ceil_div(share.items, tiles.threads * share.batch)


def cycles(tiles: WindowTiles, costs: Costs = Costs()) -> float:
    target, staging, task = tiles.form.job.target, _staging(tiles, costs), _task(tiles, costs)
    typical, count, teams = tiles.form.typical, tiles.typical_count, estimate(tiles.teams)
    members = tiles.typical_members(tiles.most_members)
    tasks, warps = tiles.row_parts * tiles.columns.tasks, tiles.threads // WARP
    multiplying = costs.mma * _mmas(tiles.form) * tiles.columns.across
    memory = typical.traffic / (count * teams) / target.memory_rate
    near, far = _partial_sectors(tiles)
    memory += near * costs.near_part + far * costs.far_part * (typical.traffic > 2 * target.cached_bytes)
    busy = _together(
        costs.overlap,
        tasks * multiplying,
        costs.issue * (staging.instructions + tasks * task.instructions),
        costs.wavefront * (staging.wavefronts + tasks * task.wavefronts),
        max(memory, (staging.moved + tasks * task.moved) / costs.cache_rate),
    )
    # A block by itself stages, and then its warps take their tasks.
    one_task = _together(
        costs.overlap, multiplying, costs.issue * task.instructions, costs.wavefront * task.wavefronts
    )
    alone = (
        tiles.passes * (costs.tile + _waits(tiles, 0) * costs.latency)
        + max(
            costs.issue * staging.instructions,
            costs.wavefront * staging.wavefronts,
            staging.moved / costs.cache_rate,
        )
        + ceil_div(tasks, warps) * warps * one_task
    )
    blocks = ceil_div(teams * members, target.multiprocessors)
    waves, weights = ceil_div(blocks, tiles.resident), tiles.shares[1]
    starting = (
        waves * _waits(tiles, 1) * costs.latency + blocks * weights.items * weights.together * costs.weight
    )
    each = _together(costs.waiting, blocks * busy, waves * alone)
    each *= 1 + costs.turn * (ceil_div(tasks, warps) - 1)
    return costs.launch + starting + typical.turns(count, members) * each


def _least_cycles(form: WindowForm, costs: Costs = Costs()) -> float:
    """No tiling of this form is estimated to take fewer."""
    places = form.typical.points(slide.place for slide in form.slides)
    fragments = places / (WARP_RUNS * RUN) * form.groups * ceil_div(form.columns, CHUNK)
    return costs.mma * _mmas(form) * estimate(fragments) / form.job.target.multiprocessors


def best_window_tiles(job: Job, product: Product, most: float) -> WindowTiles | None:
    """None unless one is estimated to take fewer cycles than this."""
    best, least = None, (math.inf, most)
    for form in window_forms(job, product):
        places = [(slide.place,) for slide in form.slides]
        for tiles in window_tilings(form) if _least_cycles(form) < (most if least[0] else least[1]) else ():
            rank = job.misfit([*zip(places, tiles.lengths, strict=True)]), cycles(tiles)
            if rank[1] < most and rank < least:
                best, least = tiles, rank
    return best
