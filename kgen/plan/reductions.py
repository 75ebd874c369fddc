"""Plans for nests in which a team of threads shares a row."""

import math
from dataclasses import dataclass, replace

from kgen.dtypes import UINT8, UINT32, UINT64, DType
from kgen.lang.graph import Node, merges_by
from kgen.lower.narrow import narrow
from kgen.lower.nest import Buffer, Fold, Position, Read, Store
from kgen.plan.job import Job, ceil_div, power_above, power_below
from kgen.plan.kernel import CELLS, COUNTERS, PARTIALS, WARP, Launch, Reduce, Split
from kgen.plan.maps import in_position_order
from kgen.plan.packing import (
    PACK_BYTES,
    WORD,
    Packing,
    best_packing,
    fastest,
    short_loops,
    unrolled_inner_loops,
)

_MOST_UNROLL = 16
_MOST_HELD_EDGES = 4
# The registers that a thread's states may fill.
_STATE_REGISTERS = 64
ATOMIC_MERGES = ("add", "minimum", "maximum", "logical_and", "logical_or")


@dataclass(frozen=True)
class _Teams:
    team: int
    threads: int
    unroll: int
    held: bool
    cluster: int = 1


def row_is_short(job: Job) -> bool:
    """Whether one thread should unroll the whole row, while packs run across several rows."""
    nest, short = job.nest, job.target.short_loop
    points, lead = nest.points(nest.row), job.major[0]
    if job.is_small:
        return False
    across = fastest(job, lead, nest.parallel + nest.row) in nest.parallel
    return (
        points <= short or (points <= 2 * short and across) or points * lead.buffer.dtype.size <= WORD * short
    )


class RowPlanner:
    def __init__(self, job: Job) -> None:
        job = in_position_order(job)
        nest = job.nest
        lead = next((access for access in job.major if nest.along_row(access)), job.major[0])
        short = short_loops(job, nest.parallel + nest.row)
        if set(nest.row) <= set(short):
            short = []
        parallel = [loop for loop in nest.parallel if loop not in short]
        row = [loop for loop in nest.row if loop not in short]
        lane = fastest(job, lead, parallel + row) or row[-1]
        self.across = lane in parallel
        for loops in (parallel, row):
            loops.sort(key=lambda loop: loop == lane)
        self.parallel, self.row = parallel, row
        self.job = job = _trusting_order(job, [*row, *(loop for loop in nest.row if loop in short)])
        nest = job.nest

        self.stores_rows = any(nest.along_row(store) for store in nest.stores)
        self.short_results = nest.points(set(short) & set(nest.parallel))
        self.state_bytes = max(self._state_bytes(stage) for stage in nest.stages)
        unrolled = (*short, *unrolled_inner_loops(job, nest.points(short)))
        accesses = tuple(a for a in nest.accesses if isinstance(a, Read) or nest.along_row(a))
        self.base = Packing(job, (*parallel, *row), lane, unrolled, accesses)

    @property
    def must_hold(self) -> bool:
        return self.stores_rows or len(self.job.nest.stages) > 1

    def plan(self) -> tuple[list[Launch], dict[str, int]] | None:
        """The launches and their scratch, or None if the row must be held and does not fit."""
        for ragged in self._ragged_options():
            packing = best_packing(self.base, ragged=ragged, most=self._widest())
            teams = self._holding(packing) if self.must_hold else self._streaming(packing)
            if teams and (not teams.held or self._edge_unroll(packing, teams) <= _MOST_HELD_EDGES):
                return self._launches(packing, teams)
        return None

    def _ragged_options(self) -> tuple[str | None, ...]:
        if self.across:
            return (None,) if self.stores_rows else ("overlap",)
        return "edges", None

    def _widest(self) -> int:
        if not self.across:
            return PACK_BYTES
        nest = self.job.nest
        most = _STATE_REGISTERS * WORD // (self.state_bytes * self.short_results)
        # Results are stored one at a time, which suits only narrow packs if they are many.
        if any(isinstance(a, Store) and not nest.along_row(a) for a in self.job.major):
            most = min(most, WORD)
        return max(min(most, PACK_BYTES), 1)

    def _state_bytes(self, stage: tuple[Fold, ...]) -> int:
        sizes = [dtype.size for dtype in self._field_types(stage)]
        widest = max(*sizes, WORD)
        return ceil_div(sum(sizes), widest) * widest

    def _field_types(self, stage: tuple[Fold, ...]) -> list[DType]:
        job = self.job
        new = narrow(job.nest, job.scalars, lambda at: replace(at, dtype=job.index))
        return [
            slot.dtype
            for fold in map(new.get, stage)
            if isinstance(fold, Fold)
            for slot in fold.reducer.fields
        ]

    def _steps(self, packing: Packing, loops: list[str]) -> int:
        return math.prod(
            packing.steps if loop == packing.lane else self.job.nest.extents[loop] for loop in loops
        )

    def _batch(self, packing: Packing) -> int:
        """The packs that a thread loads at once."""
        loads, target = packing.loads(self.job.nest.row), self.job.target
        if not loads or self.job.is_small:
            return WORD if loads else 1
        room = target.pack_registers - packing.registers(packing.loads()) + packing.registers(loads)
        most = min(room // packing.registers(loads), _MOST_UNROLL)
        return power_below(min(ceil_div(target.reduce_bytes, packing.bytes(loads)), most))

    def _teams_across(self, results: int) -> int:
        return WARP if results > WARP // 4 or self.job.is_small else power_above(results)

    def _streaming(self, packing: Packing) -> _Teams:
        job, target = self.job, self.job.target
        threads, unroll = job.threads, self._batch(packing)
        results, steps = self._steps(packing, self.parallel), self._steps(packing, self.row)
        if self.across:
            fills = 2 * results >= target.resident_threads
            alone = fills or steps <= unroll * threads // WARP
            return _Teams(1 if alone else threads // self._teams_across(results), threads, unroll, held=False)
        if steps <= WARP * unroll and not job.is_small:
            return _Teams(power_above(ceil_div(steps, unroll)), threads, unroll, held=True)
        fills = 2 * results * WARP >= target.resident_threads
        by_warp = steps < threads * unroll * (4 if fills else 1) // (4 if job.is_small else 1)
        return _Teams(WARP if by_warp else threads, threads, unroll, held=False)

    def _holding(self, packing: Packing) -> _Teams | None:
        """The smallest team that holds a row: part of a warp, a block, then a cluster."""
        job, target = self.job, self.job.target
        steps, results = self._steps(packing, self.row), self._steps(packing, self.parallel)
        per_pack = packing.vector * job.nest.points(packing.unrolled)
        registers = max(packing.registers(packing.loads(job.nest.row)), 1)
        usual = min(target.held_elements // per_pack, target.pack_registers // registers)
        usual = power_below(
            min(usual, self._batch(packing) * (1 if steps <= WARP * self._batch(packing) else 2))
        )
        widths = [1]
        if self.across and steps > usual:
            # Narrower tiles hold longer rows, down to one sector of memory.
            sector = ceil_div(2 * PACK_BYTES, packing.vector * job.major[0].buffer.dtype.size)
            widths = [
                w for w in (WARP, 16, 8, 4, 2, 1) if min(sector, results) <= w <= self._teams_across(results)
            ]
        if ceil_div(steps, usual) <= (1 if self.across else WARP):
            team = WARP if job.is_small and not self.across else power_above(ceil_div(steps, usual))
            return _Teams(team, job.threads, usual, held=True)
        limits = [(usual, target.held_threads), (usual, target.most_threads)]
        if 2 * usual * registers <= target.pack_registers:
            limits.insert(1, (2 * usual, target.held_threads))
        for unroll, most_threads in limits:
            for teams in widths:
                needed = power_above(ceil_div(steps, unroll)) * teams
                threads = job.schedule.threads or max(
                    min(needed, most_threads), job.threads if self.across else 0, WARP
                )
                cluster = power_above(ceil_div(steps, unroll * (threads // teams)))
                if cluster <= target.max_cluster and self._shared_fits(packing, threads, teams):
                    return _Teams(threads // teams, threads, unroll, held=True, cluster=cluster)
        return None

    def _shared_fits(self, packing: Packing, threads: int, teams: int) -> bool:
        states = (threads // WARP + self._results_each(packing)) * teams * len(self.job.nest.stages)
        return states * self.state_bytes <= self.job.target.shared_bytes

    def _results_each(self, packing: Packing) -> int:
        return self.short_results * (packing.vector if self.across else 1)

    def _edge_unroll(self, packing: Packing, teams: _Teams) -> int:
        most = packing.edges and 2 * packing.vector - 2
        return power_above(ceil_div(most * self.job.nest.points(self.row[:-1]), teams.team * teams.cluster))

    def _splits(self, packing: Packing, teams: _Teams, tiles: int) -> int:
        job, target = self.job, self.job.target
        if teams.held or job.is_small or (teams.team < teams.threads and not self.across):
            return 1
        wanted = int(target.waves * target.resident_threads / teams.threads) // tiles
        batches = self._steps(packing, self.row) // (teams.team * teams.unroll * target.batches_per_split)
        read = job.nest.points(job.nest.row) * job.major[0].buffer.dtype.size
        affordable = int(read * target.scratch_share) // self.state_bytes
        return max(min(wanted, batches, affordable), 1)

    def _launches(self, packing: Packing, teams: _Teams) -> tuple[list[Launch], dict[str, int]]:
        job = self.job
        per_block = teams.threads // teams.team
        tiles = ceil_div(self._steps(packing, self.parallel), per_block)
        if teams.team > 1 and not self._shared_fits(packing, teams.threads, per_block if self.across else 1):
            teams, per_block = replace(teams, team=1, held=False), teams.threads
            tiles = ceil_div(self._steps(packing, self.parallel), per_block)
        if self.across:
            results, edges = packing.walks(self.parallel, 1)
            packs = replace(job.walk(self.row, "steps"), patches=results.patches, unroll=teams.unroll)
            results = replace(results, patches=())
        else:
            results = job.walk(self.parallel, "rows")
            packs, edges = packing.walks(self.row, teams.unroll)
        if edges and teams.held:
            edges = replace(edges, unroll=self._edge_unroll(packing, teams))
        splits = self._splits(packing, teams, tiles)
        who = f"{teams.team * teams.cluster * splits} thread{'s' * (teams.team * splits > 1)} for each result"
        reason = f"{who}, {'across' if self.across else 'along'} the contiguous loop" + (
            ", with the row held in registers." if teams.held else "."
        )

        def launches(split: Split | None, blocks: int, *workspace: Buffer) -> list[Launch]:
            tiling = Reduce(results, packs, edges, teams.team, self.across, teams.held, split)
            return job.launches(
                tiling,
                blocks=blocks,
                threads=teams.threads,
                reason=reason,
                unrolled=packing.unrolled,
                workspace=workspace,
            )

        if splits == 1:
            return launches(
                Split("cluster", teams.cluster) if teams.cluster > 1 else None, tiles * teams.cluster
            ), {}
        counts = (job.arg("splits", splits), job.arg("tiles", tiles))
        states = tiles * per_block * self._results_each(packing)
        partials, counters = Buffer(PARTIALS, UINT8), Buffer(COUNTERS, UINT32)
        scratch = {PARTIALS: states * splits * self.state_bytes}
        if job.schedule.combine == "two_pass":
            first = launches(Split("first_pass", *counts), tiles * splits, partials)
            return first + launches(Split("second_pass", *counts), tiles, partials), scratch
        merges = [merges_by(f.reducer, i) for f in job.nest.stages[0] for i in range(len(f.reducer.fields))]
        if job.schedule.combine == "atomic" and all(merge in ATOMIC_MERGES for merge in merges):
            scratch = {CELLS: states * len(merges) * UINT64.size, COUNTERS: tiles * UINT32.size}
            return launches(
                Split("atomic", *counts), tiles * splits, Buffer(CELLS, UINT64), counters
            ), scratch
        scratch[COUNTERS] = tiles * UINT32.size
        return launches(Split("last_block", *counts), tiles * splits, partials, counters), scratch


def _trusting_order(job: Job, visited: list[str]) -> Job:
    """Drops the shortcut of each outer fold that needs an order which memory does not give."""

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(node, Fold) and node.reducer.ordered and job.nest.is_outer(old)):
            return node
        at = node.args[-1]
        assert isinstance(at, Position)
        strides = [at.stride(loop) for loop in visited]
        return (
            node
            if strides == sorted(strides, reverse=True)
            else replace(node, reducer=replace(node.reducer, sweeps=()))
        )

    return job.with_nest(job.nest.rewritten(change))
