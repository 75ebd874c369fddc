"""Plans for nests with running folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import UINT32, UINT64
from kgen.lower.narrow import with_wrapping_sums
from kgen.lower.nest import Buffer
from kgen.target import LINE_BYTES, PACK_BYTES
from kgen.tile.job import Job, Step, ceil_div, in_position_order, power_below
from kgen.tile.kernel import CELLS, COUNTERS, Needs, Tiling
from kgen.tile.packing import WORD, Packing, best_packing, fastest, short_loops, unrolled_inner_loops
from kgen.tile.rows import state_bytes
from kgen.tile.walks import WARP, Int, Walk

_SHORT_ROW = 16
_MOST_UNROLL = 16
_LONG_CHAIN = 1024
_LONG_COLUMN_CHAIN = 256
_FEWEST_BRANCHES = 4
_LIGHT_STATE_BYTES = 32
_INTERLEAVED_STATE_BYTES = 24
_CHAIN_WORKSPACE = Buffer(CELLS, UINT64), Buffer(COUNTERS, UINT32)


@dataclass(frozen=True)
class Chain:
    """A row of several tiles, each of which waits for the totals of those before it."""

    tiles: Int
    # The cells for one row's totals, and the tiles of all rows.
    cells: Int
    blocks: Int
    # How far ahead a tile prefetches: in packs along a row, or in tiles across the rows.
    ahead: Int


@dataclass(frozen=True)
class TeamScan(Tiling):
    """A warp or a block for each row, or for each tile of a long one. Packs run along the row."""

    results: Walk
    packs: Walk
    members: int
    chain: Chain | None = None

    @property
    def has_prefix(self) -> bool:
        """Whether other warps hold earlier parts of the row."""
        return self.members > WARP or bool(self.chain)


@dataclass(frozen=True)
class ColumnScan(Tiling):
    """Packs and neighbouring threads run across the rows. A thread alone takes its rows from end to end.

    Otherwise a block takes a strip of `teams` packs, and each member a stretch of the row or of its tile.
    """

    results: Walk
    packs: Walk
    members: Int = 1
    teams: Int = 1
    # The threads that scan the members' totals for one row. Its tree of tiles has as many branches.
    lanes: int = 1
    strips: Int = 0
    chain: Chain | None = None

    def needs(self) -> Needs:
        return Needs(divisors=(self.teams, self.strips))


def plan_scan(job: Job) -> Step:
    job = in_position_order(job.with_nest(with_wrapping_sums(job.nest, job.ranges)))
    nest = job.nest
    assert nest.scans[0].running is not None
    row, state = job.in_order(nest.scans[0].running), state_bytes(job, nest.scans)
    lead, loops = job.major[0], (*nest.parallel, *row)
    is_long = job.target.tuned and nest.points(row) > _SHORT_ROW

    def packing(lane: str | None, short: Sequence[str] = ()) -> Packing:
        unrolled = (*short, *unrolled_inner_loops(job, nest.points(short)))
        walked = tuple(loop for loop in loops if loop not in short)
        return Packing(job, walked, lane, unrolled, tuple(nest.accesses))

    lane = fastest(job, lead, loops)
    if lane not in nest.parallel:
        return _along(packing(row[-1]), row, state) if is_long else _across(packing(None), row, state)
    # A few interleaved rows, such as an image's channels, are scanned together along the memory.
    short = short_loops(job, nest.parallel)
    states = nest.points(short) * state
    if is_long and states <= _INTERLEAVED_STATE_BYTES and fastest(job, lead, {*loops} - {*short}) == row[-1]:
        return _along(packing(row[-1], short), row, states)
    return _across(packing(lane if job.target.tuned else None), row, state)


def _along(base: Packing, row: list[str], state: int) -> Step:
    job, nest, target = base.job, base.job.nest, base.job.target
    parallel = [loop for loop in nest.parallel if loop in base.walked]
    rows, elements = nest.points(parallel), max(target.scan_bytes // state, 1)
    packing = best_packing(base, ragged=None, most=power_below(min(elements, 16)))
    room = target.pack_registers // max(packing.registers(packing.loads()), 1)
    unroll = power_below(min(elements // packing.vector, room, _MOST_UNROLL))
    steps = nest.points(row) // packing.vector
    members = WARP if steps <= WARP * unroll else job.threads
    if steps <= members * unroll // 4:
        unroll = ceil_div(unroll, 4)
    threads = job.threads
    if members > WARP and steps >= _LONG_CHAIN * members * unroll and not job.schedule.threads:
        members = threads = min(2 * threads, max(target.most_threads, threads))  # Half as many tiles wait.
    packs = packing.walks(row, unroll)[0]
    results, tiles = job.walk(parallel, "rows"), ceil_div(steps, members * unroll)
    blocks = ceil_div(rows * members, threads) * tiles
    ahead = min(target.prefetch_bytes // max(packing.bytes(packing.loads()), 1), steps)
    chain = _chain(job, tiles, WARP, state, blocks, ahead)
    return job.launches(
        TeamScan(results, packs, members, chain),
        blocks=blocks,
        threads=threads,
        reason=f"{members} threads take each tile of a row, and a row has {tiles}.",
        unrolled=packing.unrolled,
        workspace=_CHAIN_WORKSPACE if chain else (),
    ), _chain_scratch(job, chain, rows, rows)


def _across(base: Packing, row: list[str], state: int) -> Step:
    job, nest, target = base.job, base.job.nest, base.job.target
    # Where columns are so long that tiles wait for many others, half as many tiles wait less.
    is_tall = nest.points(row) > target.tall_scans
    threads = job.schedule.threads or (target.most_threads if is_tall else target.held_threads)
    # A block's totals pass through shared memory, with half as much again for padding.
    room = (target.shared_bytes - LINE_BYTES) * 2 // 3 // (threads * state)
    packing = best_packing(base, ragged=None, most=power_below(min(room, PACK_BYTES)))
    # The compiler keeps the elements as wide as their states between a team's two sweeps.
    kept = max(packing.registers(packing.loads()) * WORD, packing.vector * state)
    unroll = power_below(min(target.scan_bytes // kept, _MOST_UNROLL * (1 + (_pack_bytes(packing) < WORD))))
    results = packing.walks(sorted(nest.parallel, key=lambda loop: loop == base.lane), 1)[0]
    packs = replace(job.walk(row, "steps"), patches=results.patches, unroll=unroll)
    tiling, steps = ColumnScan(replace(results, patches=()), packs), job.value(results.count)
    # Given enough rows, a thread alone keeps up with a team, except with packs of one word.
    # It makes one sweep, so with half as many rows it has the registers to ask for twice as much.
    can_deepen = _pack_bytes(packing) == PACK_BYTES and 2 * unroll <= min(_MOST_UNROLL, nest.points(row))
    deepens = can_deepen and target.serial_scans // 2 <= steps < target.serial_scans
    fills = deepens or (steps >= target.serial_scans and _pack_bytes(packing) != WORD)
    if base.lane and room and not fills and nest.points(row) > max(_SHORT_ROW, unroll):
        return _across_in_teams(packing, tiling, threads, state)
    if deepens:
        tiling = replace(tiling, packs=replace(packs, unroll=2 * unroll))
    threads = job.schedule.threads or max(target.threads // (4 if deepens else 2), WARP)
    return job.launches(
        tiling,
        blocks=ceil_div(steps, threads),
        threads=threads,
        reason=f"One thread takes {packing.vector} of the rows from end to end.",
        unrolled=packing.unrolled,
    ), {}


def _pack_bytes(packing: Packing) -> int:
    return packing.vector * packing.job.major[0].buffer.dtype.size


def _across_in_teams(packing: Packing, tiling: ColumnScan, threads: int, state: int) -> Step:
    job, target, unroll = packing.job, packing.job.target, tiling.packs.unroll
    length, steps, pack_bytes = (
        job.value(tiling.packs.count),
        job.value(tiling.results.count),
        _pack_bytes(packing),
    )
    # A strip is a line wide, or two if its lines may be misaligned. A narrower one shortens a long chain.
    for strip_bytes in (LINE_BYTES * (1 + (pack_bytes == WORD)), LINE_BYTES // 2):
        least = min(ceil_div(strip_bytes, pack_bytes), packing.steps, threads // 2)
        tiles = ceil_div(length, threads // least * unroll)
        if tiles <= _LONG_COLUMN_CHAIN:
            break
    members = max(ceil_div(length, tiles * unroll), 2)
    teams = min(threads // members // least * least, steps)
    strips, width = ceil_div(steps, teams), teams * packing.vector
    lanes = min(max(power_below(threads // width), _FEWEST_BRANCHES), WARP)
    tile_bytes = members * teams * unroll * max(packing.bytes(packing.loads()), 1)
    ahead = min(target.tile_prefetch_bytes // tile_bytes, strips * tiles)
    tiling = replace(
        tiling,
        members=job.arg("members", members),
        teams=job.arg("teams", teams),
        lanes=lanes,
        strips=job.arg("strips", strips) if tiles > 1 else 0,
        chain=_chain(job, tiles, lanes, state, strips * tiles, ahead),
    )
    return job.launches(
        tiling,
        blocks=strips * tiles,
        threads=threads,
        reason=f"A block takes a tile of each of {width} neighbouring rows, and a row has {tiles}.",
        unrolled=packing.unrolled,
        workspace=_CHAIN_WORKSPACE if tiling.chain else (),
        resident=target.most_threads // threads if packing.vector * state <= _LIGHT_STATE_BYTES else 0,
    ), _chain_scratch(job, tiling.chain, strips * width, strips)


def _chain(job: Job, tiles: int, branches: int, state: int, blocks: int, ahead: int) -> Chain | None:
    if tiles == 1:
        return None
    cells = _tree_nodes(tiles, branches) * state // WORD
    return Chain(
        job.arg("tiles", tiles),
        job.arg("row_cells", cells),
        job.arg("blocks", blocks),
        job.arg("ahead", ahead),
    )


def _chain_scratch(job: Job, chain: Chain | None, rows: int, groups: int) -> dict[str, int]:
    """Each row has its cells. One counter gives out tickets, and one counts each group's finished tiles."""
    if not chain:
        return {}
    return {CELLS: rows * job.value(chain.cells) * UINT64.size, COUNTERS: (1 + groups) * UINT32.size}


def _tree_nodes(tiles: int, branches: int) -> int:
    """The totals of a row: one for each tile, one for each `branches` of those, and so on."""
    return tiles + _tree_nodes(ceil_div(tiles, branches), branches) if tiles > 1 else 0
