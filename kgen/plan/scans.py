"""Plans for nests with running folds."""

from dataclasses import replace

from kgen.dtypes import UINT32, UINT64
from kgen.lower.nest import Buffer
from kgen.plan.job import Job, Step, ceil_div, power_below
from kgen.plan.kernel import CELLS, COUNTERS, WARP, Scan
from kgen.plan.maps import in_position_order
from kgen.plan.packing import WORD, Packing, best_packing, fastest, unrolled_inner_loops
from kgen.plan.rows import state_bytes

_SHORT_ROW = 16
_MOST_UNROLL = 16
_LONG_CHAIN = 1024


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
    tiling = Scan(job.walk(nest.parallel, "rows"), packs, members)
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
