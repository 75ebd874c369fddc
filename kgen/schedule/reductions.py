"""Plans for nests in which a team of threads shares a row."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from kgen.dtypes import UINT8, UINT32, UINT64
from kgen.ir.nodes import merges_by
from kgen.lower.nest import Buffer
from kgen.tile.job import Job, Launch, Step, ceil_div, power_above
from kgen.tile.kernel import CELLS, COUNTERS, PARTIALS, Needs, Tiling
from kgen.tile.packing import WORD, Packing
from kgen.tile.rows import Rows
from kgen.tile.teams import Teams, choose_teams
from kgen.tile.walks import WARP, Int, Walk

_MOST_HELD_EDGES = 8
_FULL_WAVE = 0.85
_ATOMIC_MERGES = ("add", "minimum", "maximum", "logical_and", "logical_or")


@dataclass(frozen=True)
class Split:
    """How the blocks that share a result combine their states."""

    how: Literal["last_block", "atomic", "first_pass", "second_pass", "cluster"]
    blocks: Int
    tiles: Int = 0


@dataclass(frozen=True)
class TeamReduce(Tiling):
    """A team of threads for each step of `results`, whose members share out the steps of `packs`."""

    results: Walk
    packs: Walk
    edges: Walk | None
    members: Int
    teams: Int
    # Neighbouring threads are in neighbouring teams, since the contiguous loop is not reduced.
    across: bool
    # One batch of loads covers the row, which stays in registers for every stage.
    held: bool
    # There is no room to load what only the stores need until each pack is stored.
    crowded: bool
    split: Split | None

    @property
    def in_warp(self) -> bool:
        return not self.across and (self.teams != 1 or self.members == WARP)

    def needs(self) -> Needs:
        clustered = self.split.blocks if self.split and self.split.how == "cluster" else 1
        assert isinstance(clustered, int)
        divisors = () if self.teams == 1 else (self.teams if self.across else self.members,)
        return Needs(cluster=clustered, divisors=divisors)


def plan_rows(job: Job, most_members: float = math.inf) -> Step | None:
    """None if the row is needed again, and is too long to hold."""
    rows = Rows(job)
    for packing in rows.packings():
        teams = choose_teams(rows, packing, hold=rows.revisits)
        if teams and teams.members * teams.cluster > most_members:
            return None
        if teams and (not teams.held or _held_edges(rows, packing, teams) <= _MOST_HELD_EDGES):
            return _launches(rows, packing, teams)
    return None


def _held_edges(rows: Rows, packing: Packing, teams: Teams) -> int:
    """The edge points of each member, for the worst length that this kernel may be given."""
    most = packing.edges and packing.vector + (packing.peel.period if packing.peel else 0)
    return power_above(ceil_div(most * rows.job.nest.points(rows.row[:-1]), teams.members * teams.cluster))


def _splits(rows: Rows, packing: Packing, teams: Teams, tiles: int) -> int:
    job, target = rows.job, rows.job.target
    if teams.held or (teams.count > 1 and not rows.across):
        return 1
    # Threads with many registers fill a multiprocessor sooner, and a second wave would be part empty.
    lean = packing.registers(rows.streamed(packing)) * teams.unroll * WORD <= target.reduce_bytes
    waves = target.waves if rows.is_light(packing) and lean and not rows.across else target.waves / 2
    wave = waves * target.resident_threads / teams.threads
    wanted = max(int(wave) // tiles, 1)
    filled = wanted * tiles / wave
    if rows.is_light(packing) and filled < _FULL_WAVE * math.ceil(filled):
        wanted = max(int(wave * target.short_waves) // tiles, wanted)
    batches = rows.steps(packing, rows.row) // (teams.members * teams.unroll)
    affordable = (
        int(job.nest.points(job.nest.row) * rows.element_bytes * target.scratch_share) // rows.state_bytes
    )
    return max(min(wanted, batches, affordable), 1)


def _tiling(rows: Rows, packing: Packing, teams: Teams) -> TeamReduce:
    job = rows.job
    if rows.across:
        results, edges = packing.walks(rows.parallel, 1)
        packs = replace(job.walk(rows.row, "steps"), patches=results.patches, unroll=teams.unroll)
        results = replace(results, patches=())
    else:
        results = job.walk(rows.parallel, "rows")
        packs, edges = packing.walks(rows.row, teams.unroll)
    # Where a team's size follows the row's length, the launch gives it.
    shape: tuple[Int, Int] = teams.members, teams.count
    if teams.members > 1 and (rows.across or teams.held):
        whole_block = teams.count == 1 and not rows.across
        shape = job.arg("members", teams.members), 1 if whole_block else job.arg("teams", teams.count)
    if edges and teams.held:
        edges = replace(edges, unroll=_held_edges(rows, packing, teams))
    cluster = Split("cluster", teams.cluster) if teams.cluster > 1 else None
    crowded = packing.registers(packing.loads(job.nest.row)) * teams.unroll > job.target.batched_registers
    return TeamReduce(results, packs, edges, *shape, rows.across, teams.held, teams.held and crowded, cluster)


def _resident(rows: Rows, packing: Packing, teams: Teams, sized_by_row: bool) -> int:
    target = rows.job.target
    if sized_by_row:
        # Blocks that wait at barriers need another beside them, to keep memory busy.
        return 2 if teams.threads <= target.held_threads else 0
    # Left to itself, the compiler saves registers by making unaligned loads wait for each other.
    unaligned = any(patch.run and patch.alignment < WORD for patch in rows.streamed(packing))
    return (
        target.most_threads // teams.threads if unaligned and not teams.held and rows.is_light(packing) else 0
    )


def _launches(rows: Rows, packing: Packing, teams: Teams) -> Step:
    job, tiling = rows.job, _tiling(rows, packing, teams)
    tiles = ceil_div(rows.steps(packing, rows.parallel), teams.count)
    splits = _splits(rows, packing, teams, tiles)
    reason = (
        f"{teams.members * teams.cluster * splits:,} threads share each row of "
        f"{job.nest.points(job.nest.row):,}, taking {teams.unroll} x {packing.vector} points at a time "
        f"{'across' if rows.across else 'along'} it, where memory is nearest to contiguous."
        + " They hold it in registers, so it is read once." * teams.held
        + f" Rows are too few to fill the GPU, so {splits} blocks share each." * (splits > 1)
    )

    sized_by_row = teams.held and tiling.teams == 1

    def launches(split: Split | None, blocks: int, *workspace: Buffer) -> list[Launch]:
        return job.launches(
            replace(tiling, split=split),
            blocks=blocks,
            threads=teams.threads,
            reason=reason,
            unrolled=packing.unrolled,
            workspace=workspace,
            most_threads=max(teams.threads, job.target.held_threads) if sized_by_row else teams.threads,
            resident=_resident(rows, packing, teams, sized_by_row),
        )

    if splits == 1:
        return launches(tiling.split, tiles * teams.cluster), {}
    counts, blocks = (job.arg("splits", splits), job.arg("tiles", tiles)), tiles * splits
    states = tiles * teams.count * rows.results_each(packing)
    partials, counters = Buffer(PARTIALS, UINT8), Buffer(COUNTERS, UINT32)
    partial_bytes, counter_bytes = (
        {PARTIALS: states * splits * rows.state_bytes},
        {COUNTERS: tiles * UINT32.size},
    )
    if job.schedule.combine == "two_pass":
        first = launches(Split("first_pass", *counts), blocks, partials)
        return first + launches(Split("second_pass", *counts), tiles, partials), partial_bytes
    merges = [merges_by(f.reducer, i) for f in job.nest.stages[0] for i in range(len(f.reducer.fields))]
    if job.schedule.combine == "atomic" and all(merge in _ATOMIC_MERGES for merge in merges):
        cell_bytes = {CELLS: states * len(merges) * UINT64.size}
        return launches(
            Split("atomic", *counts), blocks, Buffer(CELLS, UINT64), counters
        ), cell_bytes | counter_bytes
    return launches(Split("last_block", *counts), blocks, partials, counters), partial_bytes | counter_bytes
