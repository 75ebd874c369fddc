"""Plans for nests with cross folds: one pass that reduces along the rows and across them.

Resident teams each take many rows in turn. A thread has the same points of every row, so it keeps their
cross states in registers. It stores those once, and a second kernel combines the teams' in a fixed order.
"""

import math
from dataclasses import dataclass, replace

from kgen.formulas import gcd
from kgen.lower.crossing import is_separable, store_states, transposed
from kgen.lower.nest import Nest, Store
from kgen.schedule.reductions import (
    Crossing,
    Split,
    copies_to_fill,
    edges_fit,
    explain_teams,
    team_tiling,
    tile_bytes,
)
from kgen.target import LINE_BYTES
from kgen.tile.job import Job, Launch, ceil_div
from kgen.tile.packing import Packing
from kgen.tile.rows import Rows
from kgen.tile.teams import Teams, choose_pieces, choose_teams

# What a thread needs beside its packs and their states.
_OTHER_REGISTERS = 32
# The threads that a multiprocessor runs at once, by the most registers that each may have.
_RESIDENT_THREADS = {64: 1024, 80: 768, 96: 640, 128: 512}
# Clusters cannot span the GPU's groups of multiprocessors, and so leave some of each group idle.
_CLUSTERED_SHARE = 7 / 8
# A block prefetches its next tile whole, so the distance may be a little over the usual one.
_PREFETCH_SLACK = 4 / 3
# The share of shared memory that may go to combining a block's cross states.
_SHARED_SHARE = 3 / 4


@dataclass(frozen=True)
class Crossed:
    launches: list[Launch]
    # What those run, and the nests that finish.
    first: Nest
    rest: list[Nest]

    @property
    def finishing(self) -> Job:
        """The stored states are few and in the cache, so narrow tiles that wait less suit them."""
        job = self.launches[0].job
        return replace(job, target=replace(job.target, across_bytes=min(job.target.across_bytes, LINE_BYTES)))


def plan_crossing(job: Job, tag: str) -> Crossed | None:
    """None if one pass cannot do it, or would be no faster than two."""
    nest, target = job.nest, job.target
    if job.is_small or target.is_cpu or not target.tuned or nest.scans or nest.sorted:
        return None
    # A product inside would lose its tiles.
    if any(nest.is_inner(fold) and nest.points(fold.loops) >= target.product_depth for fold in job.folds):
        return None
    if nest.cross_folds and nest.stages and is_separable(nest) and Rows(job).across:
        job = job.with_nest(nest := transposed(nest))
    if not nest.cross_folds or any(fold.axes != set(nest.row) for fold in nest.cross_folds):
        return None
    rows = Rows(job.with_nest(store_states(nest, nest.cross_folds, 1, tag).first))
    may_cut = is_separable(nest) and not rows.across and bool(nest.stages or not nest.result_stores)
    for packing in rows.packings():
        # A row's aligned points repeat every few rows, but only along one loop.
        if packing.peel and len(rows.parallel) > 1:
            continue
        teams = choose_teams(rows, packing, hold=True)
        if may_cut and (not teams or teams.blocks > 1):
            teams = choose_pieces(rows, packing)
        if teams and edges_fit(rows, packing, teams):
            return _Pass(rows, packing, teams, in_pieces=may_cut and teams.blocks > 1).plan(job, tag)
    return None


@dataclass(frozen=True)
class _Pass:
    rows: Rows
    packing: Packing
    teams: Teams
    # The blocks of a row store their states, and are no cluster.
    in_pieces: bool

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows.steps(self.packing, self.rows.parallel), self.teams.count)

    @property
    def resident_threads(self) -> int:
        """For each multiprocessor. None fit if the states take too many registers."""
        rows, packing = self.rows, self.packing
        held = rows.crossing_registers(packing) * self.teams.unroll + rows.result_registers(packing)
        fit = max((n for most, n in _RESIDENT_THREADS.items() if held + _OTHER_REGISTERS <= most), default=0)
        return fit and max(min(fit, rows.job.target.threads_per_multiprocessor), self.teams.threads)

    @property
    def by_block(self) -> bool:
        """Whether a block's teams have the same points in the same members, and room to combine them."""
        rows, packing, teams = self.rows, self.packing, self.teams
        states = teams.threads * packing.points(rows.own_row_loops(packing)) * rows.cross_bytes
        fits = states <= rows.job.target.shared_bytes * _SHARED_SHARE
        return teams.count > 1 and fits and not rows.across and not packing.peel

    @property
    def copies_in_tile(self) -> int:
        return 1 if self.by_block else self.teams.count

    def stride(self) -> int:
        """The tiles that are worked on at once."""
        rows, packing, teams = self.rows, self.packing, self.teams
        nest, target = rows.job.nest, rows.job.target
        wave = target.waves * target.multiprocessors * (self.resident_threads // teams.threads)
        if teams.blocks > 2 and not self.in_pieces:
            wave *= _CLUSTERED_SHARE
        wanted = copies_to_fill(wave, teams.blocks, target.short_waves if self.in_pieces else 1)
        # Each copy of the states is written and read back, which must cost far less than a second pass.
        read = sum(nest.footprint(patch.access) for patch in rows.streamed(packing))
        copies = math.floor(read * target.crossing_share) // (nest.points(nest.row) * rows.cross_bytes)
        stride = min(wanted, copies // self.copies_in_tile, self.tiles)
        if packing.peel and stride < self.tiles:
            # A team's rows must all have the same head.
            stride -= stride % (packing.peel.period // gcd(packing.peel.period, teams.count))
        return stride

    def plan(self, job: Job, tag: str) -> Crossed | None:
        nest, teams, stride = job.nest, self.teams, self.stride() if self.resident_threads else 0
        if stride * self.copies_in_tile < 2:
            return None
        stored = [store_states(nest, nest.cross_folds, stride * self.copies_in_tile, tag)]
        if self.in_pieces and nest.stages:
            stored.append(store_states(stored[0].first, nest.stages[0], teams.blocks, f"{tag}+"))
        rows = Rows(job.with_nest(stored[-1].first))
        # Copies as large as an input can turn the lanes, for which the teams were chosen.
        if (rows.base.lane, rows.base.unrolled) != (self.packing.lane, self.packing.unrolled):
            return None
        packing = replace(rows.base, vector=self.packing.vector, peel=self.packing.peel)
        launches = replace(self, rows=rows, packing=packing).launches(stride, *(each.loop for each in stored))
        return Crossed(launches, stored[-1].first, [each.rest for each in stored])

    def launches(self, stride: int, part: str, piece: str | None = None) -> list[Launch]:
        rows, packing, teams, job = self.rows, self.packing, self.teams, self.rows.job
        split = Split("cluster", teams.blocks) if teams.blocks > 1 else None
        if self.in_pieces:
            split = Split("pieces", job.arg("pieces", teams.blocks))
        tiling = team_tiling(rows, packing, teams, split)
        stores = tuple(store for store in job.nest.cross_stores if isinstance(store, Store))
        storing = replace(packing, walked=(part, *packing.walked), accesses=stores)
        walks = [replace(tiling.packs, patches=storing.patches)]
        walks += [replace(tiling.edges, patches=storing.scalar.patches)] if tiling.edges else []
        apart = job.arg("tile_stride", stride)
        crossing = Crossing(job.arg("tiles", self.tiles), apart, tuple(walks), part, self.by_block, piece)
        # More loads than this keep memory busy by themselves, and a prefetch for each element is too many.
        few_loads = (
            stride * tile_bytes(rows, packing, teams) <= job.target.tile_prefetch_bytes * _PREFETCH_SLACK
        )
        # The launch gives the size of a block that is one team, so its bound stands for several blocks.
        bound = self.resident_threads if tiling.teams == 1 else teams.threads
        turns = f" They take {ceil_div(self.tiles, stride):,} rows in turn, and reduce across those too."
        return job.launches(
            replace(tiling, crossing=crossing, ahead=apart if few_loads and packing.vector > 1 else None),
            blocks=stride * teams.blocks,
            threads=teams.threads,
            reason=explain_teams(rows, packing, teams) + turns,
            unrolled=packing.unrolled,
            most_threads=bound,
            resident=self.resident_threads // bound,
        )
