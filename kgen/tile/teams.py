"""How many threads share a row, and whether it stays in their registers."""

import math
from dataclasses import dataclass, replace

from kgen.formulas import estimate, isqrt, surely_at_most
from kgen.lower.nest import where_of
from kgen.target import LINE_BYTES, PACK_BYTES, SECTOR_BYTES
from kgen.tile.factors import row_work
from kgen.tile.job import ceil_div, power_above, power_below
from kgen.tile.packing import WORD, Packing
from kgen.tile.rows import Rows
from kgen.tile.walks import WARP, Patch

_MOST_UNROLL = 16
_SMALL_UNROLL = 4
_GATHER_STEPS = 32
# From this size, as for a variance, combining a state costs as much as taking in several packs.
_COSTLY_STATE_BYTES = 16
# How much wider a tile is where it shares a sector with each of its neighbours.
_MISALIGNED_WIDTHS = 4
# The instructions that a cluster takes for each of its inexact functions', with its waits.
_HELD_WORK = 4
FEWEST_GROUPED_MEMBERS = 4


@dataclass(frozen=True)
class Teams:
    # The members of a team, and the teams of a block.
    members: int
    count: int
    threads: int
    # The packs that a member loads at once. If the row is held, that is its whole share.
    unroll: int
    held: bool = False
    # The blocks that hold one row together.
    blocks: int = 1
    # The rows fill their blocks' registers, so few blocks fit on a multiprocessor and each waits long.
    full: bool = False


def choose_teams(rows: Rows, packing: Packing, hold: bool) -> Teams | None:
    """None if the row is to be held, and does not fit."""
    chooser = _Chooser(rows, packing)
    if rows.across:
        return chooser.held_across() if hold else chooser.streamed_across()
    return chooser.held_along() if hold else chooser.streamed_along()


def choose_pieces(rows: Rows, packing: Packing) -> Teams:
    """Blocks that each hold a piece of a row, and never wait for each other."""
    chooser, threads = _Chooser(rows, packing), rows.job.threads
    unroll = chooser.holdings[0]
    return Teams(threads, 1, threads, unroll, True, ceil_div(chooser.steps, threads * unroll))


class _Chooser:
    def __init__(self, rows: Rows, packing: Packing) -> None:
        self.rows, self.packing, self.job, self.target = rows, packing, rows.job, rows.job.target
        self.results, self.steps = rows.steps(packing, rows.parallel), rows.steps(packing, rows.row)
        self.loads = rows.streamed(packing)
        self.pack_bytes = packing.vector * rows.element_bytes

    @property
    def batch(self) -> int:
        """The packs that keep enough loads in flight."""
        packing, target = self.packing, self.target
        if not self.loads or self.job.is_small:
            return _SMALL_UNROLL if self.loads else 1
        along = packing.registers(packing.loads(self.job.nest.row))
        room = target.pack_registers - packing.registers(packing.loads()) + along
        return power_below(
            min(ceil_div(target.reduce_bytes, packing.bytes(self.loads)), room // along, _MOST_UNROLL)
        )

    def holding(self, elements: int, loads: list[Patch], registers: int) -> int:
        """The packs that a thread can keep through every stage, within these limits."""
        packing = self.packing
        points = packing.vector * self.job.nest.points(packing.unrolled)
        most = min(elements // points, registers // max(packing.registers(loads), 1), _MOST_UNROLL)
        return _SMALL_UNROLL if self.job.is_small else power_below(most)

    @property
    def holdings(self) -> tuple[int, int]:
        """What suits a thread best, with room for what rows share, and the most that it can keep."""
        target, everything = self.target, self.packing.loads(self.job.nest.row)
        if self.rows.cross_bytes:
            each = self.rows.crossing_registers(self.packing)
            rooms = (room - self.rows.result_registers(self.packing) for room in target.crossing_registers)
            usual, most = (power_below(min(room // each, _MOST_UNROLL)) for room in rooms)
            return usual, most
        narrow = any(patch.run and patch.alignment < WORD for patch in self.loads)
        usual = self.holding(target.held_elements // (1 + narrow), everything, target.batched_registers)
        kept = self.rows.kept(self.packing)
        return usual, max(
            usual, self.holding(target.held_elements * (2 - narrow), kept, target.held_registers)
        )

    @property
    def _step_bytes(self) -> int:
        return self.pack_bytes * self.job.nest.points(self.packing.unrolled)

    def _within_warp(self, unroll: int) -> Teams:
        members = max(power_above(ceil_div(self.steps, unroll)), 2 * self.job.is_small)
        # Lanes that are far apart scatter their stores, and at a round distance share memory banks.
        row_bytes = estimate(self.job.nest.points(self.job.nest.row)) * self.rows.element_bytes
        if self.rows.stores_rows or (row_bytes % SECTOR_BYTES == 0 and self.pack_bytes < PACK_BYTES):
            sector = ceil_div(SECTOR_BYTES, self.pack_bytes * self.job.nest.points(self.packing.unrolled))
            members = max(members, power_below(min(sector, 8, self.steps // 2)))
        if members * _SMALL_UNROLL >= self.steps:
            unroll = min(unroll, _SMALL_UNROLL)
        return Teams(members, self.job.threads // members, self.job.threads, unroll, held=True)

    def _larger_blocks(self) -> int:
        """Fewer, larger blocks leave less to combine, unless their registers would crowd each other out."""
        grows = not self.job.schedule.threads and not self.job.is_small and self.rows.is_light(self.packing)
        return min(self.job.threads * (1 + grows), max(self.target.most_threads, self.job.threads))

    def streamed_along(self) -> Teams:
        threads, unroll, target = self.job.threads, self.batch, self.target
        if surely_at_most(self.steps, WARP * unroll):
            return self._within_warp(unroll)
        steps, results = estimate(self.steps), estimate(self.results)
        # A block's barriers and its tail cost about a batch, so it needs a row of several.
        long_row = threads * unroll * target.block_batches
        fills = results * WARP >= target.resident_threads
        if steps < (long_row if fills else threads * unroll):
            return Teams(WARP, threads // WARP, threads, unroll)
        if steps >= 2 * long_row and results * threads < target.resident_threads:
            threads = self._larger_blocks()
        return Teams(threads, 1, threads, unroll)

    def held_along(self) -> Teams | None:
        """Part of a warp, a block or a cluster: the smallest that holds the row."""
        rows, target, (usual, most) = self.rows, self.target, self.holdings
        if estimate(self.steps) > most * target.most_threads * target.max_cluster:
            return None
        if rows.state_bytes >= _COSTLY_STATE_BYTES and not rows.cross_bytes and 2 * self.steps > WARP * usual:
            usual = most  # Fewer members have fewer states to combine.
        if self.steps <= WARP * usual:
            return self._within_warp(usual)
        unroll = usual if self.steps <= usual * self.job.threads else most
        most_threads = target.held_threads
        if (
            rows.cross_bytes
            and unroll * rows.crossing_registers(self.packing) <= target.crossing_registers[0]
        ):
            # A resident cluster waits twice for each row, so a larger block is better while registers last.
            larger = most_threads * 3 // 2 // WARP * WARP
            most_threads = larger if self.steps <= unroll * larger else most_threads
        elif self.job.is_small and not rows.cross_bytes and self.steps <= unroll * target.most_threads:
            most_threads = max(most_threads, target.most_threads)  # A cluster takes longer to launch.
        cluster = power_above(ceil_div(self.steps, unroll * (self.job.schedule.threads or most_threads)))
        threads = self.job.schedule.threads or ceil_div(self.steps, unroll * cluster * WARP) * WARP
        # A cluster's threads wait for each other, so narrow loads pay only in place of several passes.
        least = WORD if len(self.job.nest.stages) > 1 else 2 * WORD
        thin = cluster > 1 and self._step_bytes < least and not self.job.is_small
        return (
            None
            if thin or cluster > target.max_cluster or (cluster > 1 and self._is_bound_by_work)
            else Teams(threads, 1, threads, unroll, True, cluster, full=cluster > 1)
        )

    @property
    def _is_bound_by_work(self) -> bool:
        """Then reading the row again for each stage costs less than a cluster's waits between them."""
        nest, target = self.job.nest, self.target
        if self.rows.ends_along_row or self.job.is_small:
            return False
        size = len(nest.stages) * sum(patch.access.buffer.dtype.size for patch in self.loads)
        return _HELD_WORK * row_work(nest, nest.nodes) / target.lane_rate > size / target.memory_rate

    def _across(self, width: int, most_members: int, threads: int, unroll: int, held: bool) -> Teams:
        """A block takes whole lanes where they are short, and equal pieces of a long one."""
        lane = self.packing.steps
        count = min(lane * (width // lane) or ceil_div(lane, ceil_div(lane, width)), self.results)
        members = min(threads // count, most_members)
        return (
            Teams(members, count, threads, unroll, held)
            if members > 1
            else Teams(1, threads, threads, unroll, held)
        )

    def _states_fit(self, threads: int) -> bool:
        states = threads * self.rows.results_each(self.packing) * len(self.job.nest.stages)
        return states * self.rows.state_bytes < self.target.shared_bytes

    def _shares_sectors(self) -> bool:
        """Whether neighbouring tiles share sectors, which memory then delivers twice."""
        steps = (
            where_of(p.access).stride(loop) * p.access.buffer.dtype.size
            for p in self.loads
            for loop in self.rows.row
        )
        return any(estimate(step) % SECTOR_BYTES for step in steps)

    def streamed_across(self) -> Teams:
        threads, unroll, target = self.job.threads, self.batch, self.target
        if 2 * self.results >= target.resident_threads or not self._states_fit(threads):
            # Threads with many registers fill a multiprocessor more evenly in small blocks.
            heavy = self.packing.registers(self.packing.loads()) > target.batched_registers
            threads = max(threads // 2, WARP) if heavy and not self.job.schedule.threads else threads
            return Teams(1, threads, threads, unroll)
        most = max(self.steps // (2 * unroll), 1)
        # Narrow loads of a long lane get wide tiles, so that few of their sectors are shared.
        narrow = self.rows.element_bytes < WORD and not self.rows.straddles(self.packing)
        misaligned = narrow and self.packing.steps > threads and self._shares_sectors()
        grows = self.results < threads <= most or misaligned
        if grows and self._states_fit(self._larger_blocks()):
            threads = self._larger_blocks()
        # The last block's members gather the other blocks' states, so few tiles need many members.
        blocks = target.waves * target.resident_threads / threads
        gathering = isqrt(math.floor(self.results * threads * _GATHER_STEPS / blocks))
        widest = min(ceil_div(target.across_bytes, self.pack_bytes), threads // 2)
        if misaligned:
            widest = min(ceil_div(target.across_bytes * _MISALIGNED_WIDTHS, self.pack_bytes), threads)
        width = min(widest, self.packing.steps, gathering)
        return self._across(max(width, ceil_div(threads, most)), most, threads, unroll, held=False)

    def held_across(self) -> Teams | None:
        unroll, job = self.holdings[0], self.job
        members = ceil_div(self.steps, unroll)
        if members == 1:
            unroll = min(max(power_above(self.steps), _SMALL_UNROLL), unroll)
            return Teams(1, job.threads, job.threads, unroll, held=True)
        if self.pack_bytes < WORD and not job.is_small:
            return None
        # A larger block does better with full registers, and members that combine in groups.
        can_fill = self._step_bytes >= 2 * WORD and not (job.is_small or self.rows.cross_bytes)
        most = job.threads if can_fill else max(self.target.held_threads, job.threads)
        # A tile narrower than a line would waste most of each line that it touches.
        for piece in (self.target.across_bytes, LINE_BYTES):
            width = min(ceil_div(piece, self.pack_bytes), self.packing.steps)
            threads = job.schedule.threads or max(power_above(members * width), job.threads)
            if members * width <= threads <= most and self._states_fit(threads):
                return self._across(threads // members, members, threads, unroll, held=True)
        return None if job.is_small else self._full_across()

    def _full_across(self) -> Teams | None:
        """The fewest blocks that hold the row, in tiles at least half a line wide."""
        target, unroll = self.target, self.holdings[1]
        threads = self.job.schedule.threads or target.held_threads
        fits = self._states_fit(threads + threads // FEWEST_GROUPED_MEMBERS)
        if self._step_bytes < 2 * WORD or not fits or not self.rows.is_light(self.packing):
            return None
        least = min(ceil_div(LINE_BYTES // 2, self.pack_bytes), self.packing.steps)
        blocks = power_above(ceil_div(self.steps, unroll * max(threads // least, 1)))
        members = max(ceil_div(self.steps, unroll * blocks), FEWEST_GROUPED_MEMBERS)
        if blocks > target.max_cluster or members * least > threads:
            return None
        teams = self._across(threads // members // least * least, members, threads, unroll, held=True)
        return replace(teams, blocks=blocks, full=True)
