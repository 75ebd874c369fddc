"""How many threads share a row, and whether it stays in their registers."""

from dataclasses import dataclass

from kgen.plan.job import ceil_div, power_above, power_below
from kgen.plan.kernel import WARP
from kgen.plan.packing import LINE_BYTES, SECTOR_BYTES, WORD, Packing
from kgen.plan.rows import Rows

_MOST_UNROLL = 16
_SMALL_UNROLL = 4


@dataclass(frozen=True)
class Teams:
    # The members of a team, and the teams of a block.
    members: int
    count: int
    threads: int
    # The packs that a member loads at once. If the row is held, that is its whole share.
    unroll: int
    held: bool = False
    cluster: int = 1


def choose_teams(rows: Rows, packing: Packing) -> Teams | None:
    """None if the row is needed again, and is too long for one kernel to come back to."""
    chooser = _Chooser(rows, packing)
    if rows.across:
        return chooser.held_across() if rows.revisits else chooser.streamed_across()
    return (chooser.held_along() or chooser.revisited_along()) if rows.revisits else chooser.streamed_along()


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

    @property
    def holding(self) -> int:
        """The packs that a thread can keep through every stage, and still leave room for many threads."""
        packing, target = self.packing, self.target
        elements = packing.vector * self.job.nest.points(packing.unrolled)
        most = min(
            target.held_elements // elements, target.held_registers // max(packing.registers(self.loads), 1)
        )
        return _SMALL_UNROLL if self.job.is_small else power_below(min(most, _MOST_UNROLL))

    def _within_warp(self, unroll: int) -> Teams:
        """Neighbouring lanes read a whole sector at least, even if each then has fewer packs."""
        sector = ceil_div(SECTOR_BYTES, self.pack_bytes * self.job.nest.points(self.packing.unrolled))
        members = max(power_above(ceil_div(self.steps, unroll)), power_below(min(sector, self.steps // 2, 8)))
        members = WARP if self.job.is_small else members
        unroll = max(power_above(ceil_div(self.steps, members)), min(unroll, _SMALL_UNROLL))
        return Teams(members, self.job.threads // members, self.job.threads, unroll, held=True)

    def streamed_along(self) -> Teams:
        threads, unroll = self.job.threads, self.batch
        if self.steps <= WARP * unroll and not self.job.is_small:
            return self._within_warp(unroll)
        # A block's barriers and its tail cost about a batch, so it needs a row of several.
        fills = 2 * self.results * WARP >= self.target.resident_threads
        if self.steps < threads * (
            1 if self.job.is_small else unroll * (self.target.block_batches if fills else 1)
        ):
            return Teams(WARP, threads // WARP, threads, unroll)
        # Fewer, larger blocks leave less to combine, unless their registers would crowd each other out.
        is_long = self.steps >= threads * unroll * self.target.block_batches
        if (
            is_long
            and self.results * threads < self.target.resident_threads
            and self.rows.is_light(self.packing)
        ):
            threads = self.job.schedule.threads or min(2 * threads, self.target.most_threads)
        return Teams(threads, 1, threads, unroll)

    def held_along(self) -> Teams | None:
        """Part of a warp, a block or a cluster: the smallest that holds the row."""
        target, unroll = self.target, self.holding
        if self.steps <= WARP * unroll:
            return self._within_warp(unroll)
        needed = power_above(ceil_div(self.steps, unroll))
        threads = self.job.schedule.threads or (
            needed if needed <= target.held_threads else target.cluster_threads
        )
        cluster = power_above(ceil_div(needed, threads))
        if cluster > min(target.max_cluster, target.held_cluster):
            return None
        return Teams(threads, 1, threads, unroll, held=True, cluster=cluster)

    def revisited_along(self) -> Teams | None:
        """Each stage loads the row again. So many threads share it that it is still in the cache."""
        target = self.target
        needed = power_above(ceil_div(self.steps * self.packing.bytes(self.loads), target.cached_bytes))
        threads = self.job.schedule.threads or max(
            min(needed, target.revisit_threads), needed // target.max_cluster, WARP
        )
        threads = min(threads, target.most_threads)
        cluster = power_above(ceil_div(needed, threads))
        if cluster > target.max_cluster * target.revisit_slack:
            return None
        return Teams(threads, 1, threads, self.batch, cluster=min(cluster, target.max_cluster))

    def _across(self, most_members: int, threads: int, unroll: int, held: bool) -> Teams:
        """A block takes whole lanes where they are short, so that what it reads is one piece."""
        lane, wanted = self.packing.steps, ceil_div(self.target.across_bytes, self.pack_bytes)
        width = (
            threads // most_members
            if held
            else max(ceil_div(threads, most_members), min(wanted, lane, threads // 2))
        )
        count = (
            lane * max(width // lane, 1) if lane <= (width if held else min(2 * width, threads)) else width
        )
        count = min(count, self.results, threads)
        members = min(threads // count, most_members)
        return (
            Teams(members, count, threads, unroll, held)
            if members > 1
            else Teams(1, threads, threads, unroll, held)
        )

    def _states_fit(self, threads: int) -> bool:
        states = threads * self.rows.results_each(self.packing) * len(self.job.nest.stages)
        return states * self.rows.state_bytes < self.target.shared_bytes

    def streamed_across(self) -> Teams:
        threads, unroll = self.job.threads, self.batch
        fills = 2 * self.results >= self.target.resident_threads
        most = 1 if fills or not self._states_fit(threads) else max(self.steps // (2 * unroll), 1)
        return self._across(most, threads, unroll, held=False)

    def held_across(self) -> Teams | None:
        unroll = self.holding
        members = ceil_div(self.steps, unroll)
        # Narrow tiles waste most of each line that they touch.
        least = min(ceil_div(LINE_BYTES, self.pack_bytes), self.results)
        if members > 1 and self.pack_bytes < WORD and not self.job.is_small:
            return None
        wide = min(ceil_div(self.target.across_bytes, self.pack_bytes), self.results)
        for width in (wide, least):
            threads = self.job.schedule.threads or max(power_above(members * width), self.job.threads)
            if members == 1:
                return self._across(
                    1, self.job.threads, min(max(power_above(self.steps), _SMALL_UNROLL), unroll), held=True
                )
            if members * width <= threads <= max(
                self.target.held_threads, self.job.threads
            ) and self._states_fit(threads):
                return self._across(members, threads, unroll, held=True)
        return None
