"""The tilings of a product that each way of multiplying allows."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kgen.formulas import estimate
from kgen.lower.products import Product
from kgen.tile.engines import WARPGROUP_ROWS, Option
from kgen.tile.factors import Source
from kgen.tile.job import Job, ceil_div
from kgen.tile.methods import Method
from kgen.tile.outlet import Outlet
from kgen.tile.typical import Typical

_WARPGROUP_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64))
# Splitting floats makes a tile take long, so one more size is worth having, to fill the last wave.
_PART_TILES = (*_WARPGROUP_TILES, (128, 96), (64, 96))
# Windows are long and their filters few, so more sizes fit the filters' side.
_WINDOW_TILES = ((256, 96), (256, 64), (256, 32), (128, 192), (128, 160), (64, 256))
_WARP_TILES = ((128, 128), (128, 64), (64, 64), (32, 128), (64, 32), (32, 32), (16, 128), (16, 64), (16, 32))


def in_turns(option: Option) -> Option | None:
    """With half of a shallow tile for each warpgroup, so that one finishes while the other multiplies.

    Half a tile loads more for each sum, which costs a deep one more than it gains.
    """
    product, target, (rows, columns) = option.product, option.job.target, option.tile
    is_plain = option.is_mapped and not (
        product.reduced or product.mask or option.method.sums_in_steps or option.job.schedule.tile
    )
    is_whole = rows == 2 * WARPGROUP_ROWS and option.splits == option.cluster == 1
    if not (is_plain and is_whole) or any(source.windows for source in option.sources):
        return None
    is_large = math.prod(option.tile) * len(product.totals) >= target.alternating_results
    steps, tiles = estimate(option.steps), estimate(option.tiles)
    if not is_large or steps > target.alternating_steps or tiles <= 2 * target.multiprocessors:
        return None
    # A narrower wgmma than 128 columns would wait for shared memory.
    tile = (rows, columns // 2) if option.width >= 4 * WARPGROUP_ROWS else (rows // 2, columns)
    halved = replace(option, tile=tile, crews=2)
    return halved if halved.is_legal else None


def options(job: Job, product: Product, method: Method) -> Iterator[Option]:
    """Every legal tiling, with the columns along either side unless they are folded."""
    # Tensor cores can turn 16-bit elements as they read them, but not bytes.
    only = None if method.stored[0].size == 2 else method.swizzled
    maps = method.engine == "warpgroups"
    tiles = _WARP_TILES if not maps else _PART_TILES if method.adds_outside else _WARPGROUP_TILES
    typical = Typical.of_product(job, product)
    for _ in range(1 if product.reduced else 2):
        outlet = Outlet(job, product)
        sources = tuple(
            Source(job, product, factor, side, method.stored[side], method.parts[side], only, maps)
            for side in range(2)
            for factor in product.factors(side)
        )
        has_windows = any(source.windows for source in sources)
        for tile in tiles + (_WINDOW_TILES if has_windows else _filling_tiles(job, product, method)):
            whole = Option(job, product, method, sources, outlet, typical, tile)
            if whole.has_registers:
                found = _runs(whole) if product.reduced else _splits(whole)
                yield from (option for option in found if option.is_legal)
        product, method = product.transposed(), method.transposed()


def _filling_tiles(job: Job, product: Product, method: Method) -> tuple[tuple[int, int], ...]:
    """One more size, where the largest would leave a quarter to a half of the GPU without a tile."""
    if method.engine != "warpgroups" or product.reduced:
        return ()
    rows, columns = map(job.nest.points, product.sides)
    tiles = estimate(job.nest.points(product.batch) * ceil_div(rows, 128) * ceil_div(columns, 256))
    return ((128, 192),) * (job.target.multiprocessors < 2 * tiles < 1.5 * job.target.multiprocessors)


def _splits(whole: Option) -> list[Option]:
    """As few as the sums' range allows, and enough to fill the GPU."""
    (units, each), room = map(estimate, whole.units), whole.job.target.multiprocessors
    fewest = math.ceil(units / max(min(whole.method.deepest / (whole.depth * each), units) // 1, 1))
    filling = (min(blocks // whole.typical_tiles, units) for blocks in (room, room * whole.resident))
    counts = {ceil_div(units, ceil_div(units, max(count, fewest))) for count in (1, *filling)}
    return [replace(whole, splits=count) if count > 1 else whole for count in counts]


def _runs(whole: Option) -> list[Option]:
    """The whole row, as many parts of it as fill the GPU once, and as many as there is scratch for."""
    target, across = whole.job.target, whole.column_runs
    if whole.outlet.needs_whole_rows:
        return [whole] * (across == 1)
    state_bytes = estimate(math.prod(whole.lengths[:2])) * sum(whole.outlet.state_bytes)
    most = target.partial_state_bytes // state_bytes
    filling = target.multiprocessors * whole.resident * estimate(across) // estimate(whole.tiles)
    runs = (ceil_div(across, max(parts, 1)) for parts in (most, min(filling, most), 1))
    return [replace(whole, run=run) for run in {estimate(run): run for run in runs}.values()]
