"""Plans for scatters that need no order: entries are added to cells, and a second kernel takes the totals."""

from dataclasses import dataclass, replace
from itertools import accumulate

from kgen.ir.cells import CELL_BYTES, Cell
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Cells, Deposit, Read, Total, where_of
from kgen.lower.tallies import CELL_BUFFER
from kgen.tile.job import Job, Step, ceil_div, in_position_order, power_above, power_below, with_bounded_loops
from kgen.tile.kernel import Moves, Needs, Tiling
from kgen.tile.packing import Packing, best_packing, fastest, unrolled_inner_loops
from kgen.tile.walks import WARP, Int, Walk

# A block's words cannot overflow with this many entries, nor a thread's run with this many.
_MOST_BLOCK_ENTRIES, _MOST_RUN = 2**23, 128
_MOST_UNROLL = 8
# Clearing and flushing a private cell costs about as much as this many entries do.
_ENTRIES_PER_CELL = 4
# A hot cell also has a word for the cell that holds it, and one for the last that wanted it.
_TAG_BYTES = 8
_CPU_PARTS, _AHEAD = 16, 192


@dataclass(frozen=True)
class Planes:
    """Where the cells lie. Each of their words is a plane of `pitch` elements."""

    buffer: Buffer
    kinds: tuple[Cell, ...]
    names: tuple[str, ...]
    # The first plane of each kind, and then the number of them all.
    starts: tuple[int, ...]
    pitch: Int
    atomic: bool
    # On the CPU, each part of the entries has planes of its own.
    parts: Int = 1


@dataclass(frozen=True)
class Tally(Tiling):
    """Each block takes a `span` of the packs of one of the `owners`, through cells in shared memory."""

    planes: Planes
    owners: Walk
    packs: Walk
    edges: Walk | None
    parts: Int
    span: Int
    slots: int
    # If a table has several times as many cells, so many blocks take the same entries, each for its slice.
    slices: int
    # Lanes that name the same bin take different copies of it.
    copies: int
    # There are too many cells, so only those that recur get a slot.
    hot: bool
    # A thread adds up neighbouring entries that name the same cell.
    runs: bool

    def needs(self) -> Needs:
        each = sum(kind.shared_bytes * self.copies + _TAG_BYTES * self.hot for kind in self.planes.kinds)
        return Needs(shared_bytes=each * self.slots)

    def moves(self) -> Moves:
        return Moves(True, True, {self.planes.buffer.name: (1, 1)})


@dataclass(frozen=True)
class Settle(Tiling):
    """One thread for each result, which leaves its cells as zeros."""

    planes: Planes
    results: Walk

    def moves(self) -> Moves:
        return Moves(True, True, {self.planes.buffer.name: (1, 1)})


@dataclass(frozen=True)
class TallyLoops(Tiling):
    """Either half, for the CPU. Each step takes a `span` of the batches of one of the `owners`."""

    planes: Planes
    owners: Walk
    batches: Walk
    batch: int
    # The length of the last loop.
    run: Int
    parts: Int
    span: Int
    # The cells that a step clears first, if it deposits.
    table: Int | None
    # If the cells miss the cache, each is asked for this many entries early.
    ahead: int


def plan_cells(job: Job) -> Step:
    """For either nest of a scatter."""
    job = with_bounded_loops(in_position_order(job))
    cells = _cells(job)
    job = replace(job, counts=(job.nest.points(job.nest.parallel), cells.count))
    planes = _planes(job)
    size = planes.starts[-1] * cells.count * job.value(planes.parts) * CELL_BYTES
    settles = any(isinstance(node, Total) for node in job.nest.nodes)
    plan = _plan_loops if job.target.is_cpu else _plan_settle if settles else _plan_tally
    return plan(job, planes)[0], {planes.buffer.name: size}


def _cells(job: Job) -> Cells:
    assert job.nest.cells
    return job.nest.cells


def _planes(job: Job) -> Planes:
    cells, target, atomic = _cells(job), job.target, job.schedule.combine == "atomic"
    starts = accumulate((kind.planes(target.is_cpu, atomic) for kind in cells.kinds), initial=0)
    pitch = job.arg("cell_count", cells.count)
    planes = Planes(CELL_BUFFER, cells.kinds, cells.names, tuple(starts), pitch, atomic)
    if not target.is_cpu:
        return planes
    # The parts depend on the lengths alone, so the bits are the same however many threads there are.
    owners = cells.count // cells.table
    worth = cells.entries // max(2 * _ENTRIES_PER_CELL * cells.table, target.threaded_points // _CPU_PARTS)
    return replace(planes, parts=job.arg("parts", max(min(worth, _CPU_PARTS // owners), 1)))


def _cell_stride(job: Job, loop: str) -> int:
    deposit = job.nest.stores[0]
    assert isinstance(deposit, Deposit)
    return where_of(deposit).stride(loop)


def _outer_loops(job: Job) -> list[str]:
    """Those along which each point has a table of cells to itself."""
    return [loop for loop in job.nest.parallel if _cell_stride(job, loop) >= _cells(job).table]


def _lane_last(job: Job, loops: list[str]) -> tuple[list[str], list[str]]:
    """The loops to walk, ending with the one that memory runs along, and the short ones to unroll."""
    nest, short = job.nest, list[str]()
    for loop in [] if job.is_small else sorted(loops, key=nest.extents.__getitem__)[:-1]:
        short += [loop] * (nest.points([*short, loop]) <= job.target.short_loop)
    walked = [loop for loop in loops if loop not in short]
    accesses = [a for a in (*job.major, *nest.accesses) if not isinstance(a, Deposit)]
    lane = next(filter(None, (fastest(job, access, walked) for access in accesses)), None)
    return sorted(walked, key=lambda loop: loop == lane), short


def _plan_tally(job: Job, planes: Planes) -> Step:
    nest, cells, target = job.nest, _cells(job), job.target
    cell_bytes = sum(kind.shared_bytes for kind in cells.kinds)
    owned = _outer_loops(job)
    is_busy = cells.entries >= max(target.owned_entries, cells.table)
    most_slots = target.tally_slots(cell_bytes)
    if not (is_busy and cells.table <= most_slots * target.tally_slices):
        owned = []
    owners = nest.points(owned)
    entries, table = nest.points(nest.parallel) // owners, cells.count // owners
    hot = table > most_slots * target.tally_slices or (
        table > most_slots and entries < _ENTRIES_PER_CELL * table
    )
    slots = max(min(power_above(table), most_slots), 4)
    slices = 1 if hot else next(n for n in range(1, target.tally_slices + 1) if table <= n * slots)
    if hot:
        each = cell_bytes + _TAG_BYTES * len(cells.kinds)
        slots = max(min(target.hot_cells, power_below(target.tally_bytes // 4 // each)), 4)
    loops = [loop for loop in nest.parallel if loop not in owned]
    # Atomics in memory cost by the sector, so neighbouring lanes take neighbouring cells, one each.
    columns = [loop for loop in loops if hot and _cell_stride(job, loop) == 1]
    walked, short = (sorted(loops, key=columns.count), []) if columns else _lane_last(job, loops)
    inner = unrolled_inner_loops(job, nest.points(short))
    reads = tuple(access for access in nest.accesses if isinstance(access, Read))
    lane = walked[-1] if walked else None
    single = Packing(job, (*owned, *walked), lane, (*short, *inner), reads)
    packing = single if columns else best_packing(single, ragged="edges")
    points = packing.vector * nest.points(short)
    loads = packing.loads(walked)
    room = min(target.tally_registers // max(packing.registers(loads), 1), _MOST_RUN // points, _MOST_UNROLL)
    wanted = min(ceil_div(target.reduce_bytes, max(packing.bytes(loads), 1)), target.tally_points // points)
    packs, edges = packing.walks(walked, 1 if job.is_small else power_below(min(wanted, room)))

    parts = _parts(job, owners * slices, entries, slots, hot)
    is_heavy = not hot and (
        entries // parts >= target.heavy_entries or slots * cell_bytes > target.shared_bytes
    )
    is_tiny = entries < 8 * target.owned_entries
    light = 2 * target.threads if hot else max(target.threads // 4, WARP) if is_tiny else target.threads
    threads = job.schedule.threads or (target.most_threads if is_heavy else light)
    fitting = power_below(min(target.tally_bytes // (slots * cell_bytes), WARP))
    copies = fitting if is_heavy and entries // parts >= _ENTRIES_PER_CELL * slots * fitting else 1
    stride = threads * packs.unroll
    span = ceil_div(job.value(packs.count), parts * stride) * stride
    parts = ceil_div(job.value(packs.count), span)
    # Along a kept loop, neighbouring entries never name the same cell.
    runs = copies < WARP and points * packs.unroll > 1 and lane not in nest.stores[0].children[0].axes
    tiling = Tally(
        planes=planes,
        owners=job.walk(owned, "owners"),
        packs=packs,
        edges=edges,
        parts=job.arg("parts", parts),
        span=job.arg("span", span),
        slots=slots,
        slices=slices,
        copies=copies,
        hot=hot,
        runs=runs,
    )
    reason = (
        "A block keeps the bins that recur in shared memory, and adds to the rest in memory."
        if hot
        else f"Each block has {copies} of each bin in shared memory"
        + "".join(f", for one `{label_of(loop)}`" for loop in owned)
        + (f". {slices} blocks share the bins, and each reads all of their entries." if slices > 1 else ".")
    )
    launches = job.launches(
        tiling, blocks=owners * parts * slices, threads=threads, reason=reason, unrolled=[*short, *inner]
    )
    return launches, {}


def _parts(job: Job, owners: int, entries: int, slots: int, hot: bool) -> int:
    """The blocks that share an owner's entries."""
    target = job.target
    if hot:
        # Cells that were hot give way to others, since each block starts afresh.
        filling = min(4 * target.multiprocessors, entries // (_ENTRIES_PER_CELL * slots))
        return max(ceil_div(entries, target.hot_entries), filling, 1)
    parts = target.multiprocessors // owners
    if 8 * parts * owners < 7 * target.multiprocessors:
        parts = ceil_div(round(target.short_waves) * target.multiprocessors, owners)
    worth = entries // max(_ENTRIES_PER_CELL * slots, 8 * target.owned_entries)
    return max(min(parts, worth), ceil_div(entries, _MOST_BLOCK_ENTRIES))


def _plan_settle(job: Job, planes: Planes) -> Step:
    at = next(node.at for node in job.nest.nodes if isinstance(node, Total))
    results = job.walk(job.in_order(at), "results")
    return job.launches(
        Settle(planes, results),
        blocks=ceil_div(job.value(results.count), job.threads),
        threads=job.threads,
        reason="One thread takes each bin's total.",
        workspace=(planes.buffer,),
    ), {}


def _plan_loops(job: Job, planes: Planes) -> Step:
    nest, target = job.nest, job.target
    deposits = isinstance(nest.stores[0], Deposit)
    job.fixed_stride = target.short_loop
    owned = _outer_loops(job) if deposits else []
    walked, short = _lane_last(job, [loop for loop in nest.parallel if loop not in owned])
    batch, run = target.batch_steps * target.lanes_along, nest.points(walked[-1:])
    batches = job.walk(walked, "batches", ("batches", ceil_div(run, batch)))
    parts = planes.parts if deposits else job.arg("shares", min(job.value(batches.count), _CPU_PARTS))
    is_large = _cells(job).table * planes.starts[-1] * CELL_BYTES > target.prefetched_cell_bytes
    tiling = TallyLoops(
        planes=planes,
        owners=job.walk(owned, "owners"),
        batches=batches,
        batch=batch,
        run=job.extent(walked[-1]) if walked else 1,
        parts=parts,
        span=job.arg("span", ceil_div(job.value(batches.count), job.value(parts))),
        table=job.arg("table_size", _cells(job).table) if deposits else None,
        ahead=_AHEAD * (deposits and is_large and bool({*walked[-1:]} - nest.stores[0].children[0].axes)),
    )
    return job.launches(
        tiling,
        blocks=1,
        threads=2 if job.points >= target.threaded_points else 1,
        reason="Each part of the entries has cells of its own." if deposits else "The parts add up in order.",
        unrolled=[*short, *unrolled_inner_loops(job, nest.points(short))],
        workspace=() if deposits else (planes.buffer,),
    ), {}
