"""About how long a scatter takes if its entries are added to cells, in whatever order they come."""

import math

from kgen.dtypes import FLOAT64
from kgen.ir.cells import CELL_BYTES, cells_of
from kgen.ir.nodes import Scatter
from kgen.passes.costs import Costs
from kgen.target import SECTOR_BYTES

# The instructions that an entry takes in shared memory, as an integer and as an exact float, and on the CPU.
_IN_BLOCK, _EXACTLY_IN_BLOCK, _ON_CPU = 16, 56, 6
# An atomic in memory that hits the cache takes as long as this many, for each sector.
_IN_MEMORY, _EXACTLY_IN_MEMORY = 360, 600


def tally_cycles(scatter: Scatter, costs: Costs) -> float:
    """Infinite if the result would depend on that order."""
    target, kinds = costs.target, cells_of(scatter, costs.widths.range(scatter.args[0]))
    entries, cells = costs.size(scatter.kept.union(scatter.over)), costs.size(scatter.axes)
    planes = sum(kind.planes(target.is_cpu, costs.atomic) for kind in kinds)
    rounds = scatter.how == "sum" and scatter.dtype is FLOAT64
    is_too_large = cells * planes * CELL_BYTES > target.stored_product_bytes
    if not kinds or costs.size(scatter.bins) == 1 or (not target.is_cpu and (rounds or is_too_large)):
        return math.inf
    settling = target.launch_cycles + costs.moving(cells * CELL_BYTES * (planes + 2 * len(kinds)))
    if target.is_cpu:
        return settling + costs.computing(entries * planes * _ON_CPU)
    table = costs.size(scatter.columns.union(scatter.bins))
    tables = cells // table if entries * table >= cells * max(target.owned_entries, table) else 1
    is_exact = scatter.how == "sum" and scatter.dtype.is_float
    slices = cells // tables / target.tally_slots(sum(kind.shared_bytes for kind in kinds))
    if slices <= target.tally_slices:
        each = max(slices, 1) * (_EXACTLY_IN_BLOCK if is_exact else _IN_BLOCK)
        return settling + costs.computing(entries * each)
    sectors = entries * len(kinds) / min(costs.size(scatter.columns), SECTOR_BYTES // CELL_BYTES)
    missed = max(1 - target.cached_bytes / (cells * CELL_BYTES * len(kinds)), 0)
    # Memory is several times slower at random places than along rows.
    adding = costs.computing(sectors * (_EXACTLY_IN_MEMORY if is_exact and not costs.atomic else _IN_MEMORY))
    return settling + adding + costs.moving(sectors * missed * 6 * SECTOR_BYTES)
