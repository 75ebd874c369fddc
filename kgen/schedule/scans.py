"""Plans for nests with running folds."""

from dataclasses import dataclass, replace

from kgen.dtypes import UINT32, UINT64
from kgen.lower.nest import Buffer
from kgen.tile.job import Job, Step, ceil_div, in_position_order, power_below
from kgen.tile.kernel import CELLS, COUNTERS, Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest, unrolled_inner_loops
from kgen.tile.rows import state_bytes
from kgen.tile.walks import WARP, Int, Walk

_SHORT_ROW = 16
_MOST_UNROLL = 16
_LONG_CHAIN = 1024


@dataclass(frozen=True)
class TeamScan(Tiling):
    """A thread, a warp or a block for each row, or for each tile of a long one."""

    results: Walk
    packs: Walk
    members: int
    # If rows have several tiles: how many, the cells for their totals, and the tiles of all rows.
    tiles: Int | None = None
    cells: Int = 0
    blocks: Int = 0
    # How many packs ahead such a tile prefetches.
    ahead: Int = 0


def plan_scan(job: Job) -> Step:
    job = in_position_order(job)
    nest, target = job.nest, job.target
    assert nest.scans[0].running is not None
    row, state = job.in_order(nest.scans[0].running), state_bytes(job, nest.scans)
    rows, length = nest.points(nest.parallel), nest.points(row)
    across = fastest(job, job.major[0], nest.parallel + nest.row) in nest.parallel
    alone = length <= _SHORT_ROW or (across and rows >= target.serial_scans) or not target.tuned
    lane = None if alone else row[-1]
    elements = max(target.scan_bytes // state, 1)
    base = Packing(
        job, (*nest.parallel, *row), lane, tuple(unrolled_inner_loops(job, 1)), tuple(nest.accesses)
    )
    packing = best_packing(base, ragged=None, most=power_below(min(elements, 16)))
    room = target.pack_registers // max(packing.registers(packing.loads()), 1)
    unroll = power_below(min(elements // packing.vector, room, _MOST_UNROLL))
    steps = length // packing.vector
    members = 1 if alone else WARP if steps <= WARP * unroll else job.threads
    if steps <= members * unroll // 4:
        unroll = ceil_div(unroll, 4)
    threads = job.threads
    if members > WARP and steps >= _LONG_CHAIN * members * unroll and not job.schedule.threads:
        members = threads = min(2 * threads, max(target.most_threads, threads))  # Half as many tiles wait.
    packs = packing.walks(row, unroll)[0]
    tiling = TeamScan(job.walk(nest.parallel, "rows"), packs, members)
    tiles = 1 if alone else ceil_div(steps, members * unroll)
    blocks = ceil_div(rows * members, threads) * tiles
    reason = f"{members} threads take each tile of a row, and a row has {tiles}."
    workspace: tuple[Buffer, ...] = ()
    scratch = {}
    if tiles > 1:
        cells = _tree_nodes(tiles) * state // WORD
        tiling = replace(
            tiling,
            tiles=job.arg("tiles", tiles),
            cells=job.arg("row_cells", cells),
            blocks=job.arg("blocks", blocks),
        )
        ahead = min(target.prefetch_bytes // max(packing.bytes(packing.loads()), 1), steps)
        tiling = replace(tiling, ahead=job.arg("ahead", ahead))
        workspace = Buffer(CELLS, UINT64), Buffer(COUNTERS, UINT32)
        scratch = {CELLS: rows * cells * UINT64.size, COUNTERS: (1 + rows) * UINT32.size}
    return job.launches(
        tiling,
        blocks=blocks,
        threads=threads,
        reason=reason,
        unrolled=packing.unrolled,
        workspace=workspace,
    ), scratch


def _tree_nodes(tiles: int) -> int:
    """The totals of a row: one for each tile, one for each 32 of those, and so on."""
    return tiles + _tree_nodes(ceil_div(tiles, WARP)) if tiles > 1 else 0
