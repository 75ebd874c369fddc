"""One tiling of a product, with its threads, registers and shared memory."""

import math
from dataclasses import dataclass
from functools import cached_property

from kgen.formulas import estimate, gcd, isqrt, least, surely_at_most
from kgen.ir.nodes import Node
from kgen.lower.products import Product
from kgen.lower.scales import scattered_reads, steady_run
from kgen.target import LINE_BYTES, REGISTERS, RESERVED_BYTES, SECTOR_BYTES
from kgen.tile.factors import Source
from kgen.tile.job import Job, ceil_div, power_above, power_below
from kgen.tile.methods import Method
from kgen.tile.operands import PIECE
from kgen.tile.outlet import Outlet
from kgen.tile.packing import WORD
from kgen.tile.promotion import Promotion, Scale
from kgen.tile.shared import (
    Member,
    Named,
    barriers,
    numbered,
    padded_tiles,
    scales,
    swizzled_tiles,
    total_bytes,
)
from kgen.tile.typical import Typical
from kgen.tile.walks import WARP, WARPGROUP

WARPGROUP_ROWS = 64
_MOST_SUM_REGISTERS, _MOST_PROMOTING_REGISTERS = 128, 192
_WIDEST_SLICE = 192
# Each eight columns are spread over four lanes.
_LEAST_SHARED_RUN = 8
_MOST_LOAD_REGISTERS = 40
_BAND = 8
_LEAST_BUSY_PERCENT = 95


@dataclass(frozen=True)
class Option:
    """One way to tile a product."""

    job: Job
    product: Product
    method: Method
    # The factors along the rows, and then those along the columns.
    sources: tuple[Source, ...]
    outlet: Outlet
    typical: Typical
    tile: tuple[int, int]
    # Blocks that share the depth of one tile.
    splits: int = 1
    # The tiles along a row that one block takes in turn, and folds into the same states.
    run: int = 1
    # With two, each is a warpgroup with tiles of its own, and one finishes while the other multiplies.
    crews: int = 1

    @property
    def by_warpgroups(self) -> bool:
        return self.method.engine == "warpgroups"

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The batch, the rows, the columns and the depth of a section."""
        product = self.product
        return tuple(map(self.job.nest.points, (product.batch, *product.sides, product.depth)))

    @cached_property
    def groups(self) -> dict[str, tuple[Source, ...]]:
        """The factors that lie side by side in each tile of shared memory, by the tile's name."""
        rows, columns = ([s for s in self.sources if s.side == side] for side in range(2))
        # One wide wgmma reads the factor that products share once, and not once for each.
        joins = (
            self.by_warpgroups
            and not self.method.promoted_terms
            and len(rows) == 1
            and len(columns) == len(self.product.totals)
            and self.tile[1] % WARPGROUP_ROWS == 0
            and len({source.depth_major for source in columns}) == 1
        )
        return {numbered("lhs", i): (source,) for i, source in enumerate(rows)} | (
            {"rhs": tuple(columns)} if joins else {numbered("rhs", i): (s,) for i, s in enumerate(columns)}
        )

    @property
    def width(self) -> int:
        """The columns of one multiplication."""
        return self.tile[1] * len(self.groups["rhs"])

    @cached_property
    def warps(self) -> tuple[int, int]:
        """Those that multiply, down and across the tile."""
        down, across = self.tile[0] // PIECE[0], self.tile[1] // PIECE[1]
        # A row that is folded stays in one warp.
        if self.by_warpgroups or self.product.reduced:
            return min(down, 2 * WARPGROUP // WARP // self.crews), 1
        wanted = (self.job.schedule.threads or 0) // WARP or min(max(down * across // 2, 1), 8)
        count = min(max(power_below(wanted), down * across // 4), down * across, 8)
        rows = min(down, max(power_below(isqrt(2 * count)), count // across), count)
        return rows, count // rows

    @property
    def multipliers(self) -> int:
        return math.prod(self.warps) * WARP

    @cached_property
    def loaders(self) -> int:
        if not self.by_warpgroups:
            return self.multipliers
        # The widest wgmma needs more registers than a block of four warpgroups starts with.
        return WARPGROUP * (1 if self.is_mapped or self.width > 2 * WARPGROUP_ROWS else 2)

    @property
    def is_mapped(self) -> bool:
        return all(source.loading == "tensor_map" for source in self.sources)

    @property
    def threads(self) -> int:
        return self.multipliers * self.crews + self.loaders * self.by_warpgroups

    @property
    def register_shares(self) -> tuple[int, int] | None:
        """What a thread that multiplies keeps, and one that loads, where equal shares would not do."""
        if self.multipliers * self.crews < 2 * WARPGROUP or not self.by_warpgroups:
            return None
        if self.loaders == WARPGROUP:
            return (232, 40) if self.is_mapped else None
        # A step's own sums leave their registers free for the epilogue.
        return (168, 88) if self.sum_registers > 64 and not self.method.sums_in_steps else (152, 104)

    @property
    def sum_registers(self) -> int:
        copies = len(self.product.totals) * (1 + self.method.adds_outside)
        own = math.prod(self.tile) * self.method.sums.size // WORD * copies // self.multipliers
        return own + math.prod(self.slice_pieces) * math.prod(PIECE) // WARP

    @property
    def has_registers(self) -> bool:
        """Only loaders that leave theirs make room for a slice beside the largest tile."""
        is_roomy = self.method.promoted_terms and self.is_mapped and not self.product.reduced
        return self.sum_registers <= (_MOST_PROMOTING_REGISTERS if is_roomy else _MOST_SUM_REGISTERS)

    @property
    def slice_pieces(self) -> tuple[int, int]:
        """Those of a warp's sums that tensor cores take at a time, down and across, if they are promoted."""
        if not self.method.promoted_terms:
            return 0, 0
        if self.by_warpgroups:
            return 1, self.tile[1] // PIECE[1] // ceil_div(self.tile[1], _WIDEST_SLICE)
        return self.tile[0] // self.warps[0] // PIECE[0], self.tile[1] // self.warps[1] // PIECE[1]

    @cached_property
    def scales(self) -> tuple[Scale, ...]:
        named = ((name, source) for name, (source, *_) in self.groups.items())
        return tuple(
            self._scale(name, source, value) for name, source in named if (value := source.factor.scale)
        )

    def _scale(self, tile: str, source: Source, value: Node) -> Scale:
        # Tiles of grouped rows start anywhere.
        most = 1 if self.in_groups and not source.side else gcd(self.tile[source.side], 256)
        run = steady_run(value, source.factor.free, self.job.ranges, most)
        run = int(run) if run >= _LEAST_SHARED_RUN else 1
        return Scale(value, tile, source.side, run, bool(scattered_reads(source.factor)))

    def promotion(self, depth: int) -> Promotion | None:
        if not self.method.promoted_terms:
            return None
        in_turn = self.by_warpgroups and self.multipliers > WARPGROUP
        terms = int(min(self.method.promoted_terms, depth))
        return Promotion(terms, self.slice_pieces, self.scales, in_turn and bool(self.scales))

    @cached_property
    def depth(self) -> int:
        """As deep as a line of the cache, if the loads fit in registers and the stages in shared memory."""
        size = self.method.stored[0].size
        shallowest = SECTOR_BYTES // size if self.method.swizzled else 8
        asked = self.job.asked_side(self.product.depth)
        wanted = power_below(asked or power_above(estimate(self.lengths[3])))
        depth = max(min(LINE_BYTES // size, wanted), shallowest)
        if any(source.windows and source.along_depth for source in self.sources):
            # A step stays within one tap.
            depth = gcd(depth, self.job.nest.extents[self.product.depth[-1]])
        if self.method.promoted_terms and not self.by_warpgroups:
            depth = min(depth, self.method.promoted_terms)
        registers = sum(source.registers_each * self.tile[source.side] for source in self.sources)
        room = _MOST_LOAD_REGISTERS * self.loaders // (2 if self.register_shares == (168, 88) else 1)
        # Two stages are in use at once, so the copy engine needs a third to be ahead.
        stages = 3 if self.is_mapped and not asked else 2
        while depth > shallowest and (registers * depth > room or self._stages_that_fit(depth) < stages):
            depth //= 2
        return depth

    def ring(self, depth: int, stages: int) -> list[Member]:
        """The operands' tiles, and the barriers that hand them back and forth."""
        count, terms, members = Named("STAGES", stages), Named("DEPTH", depth), []
        for name, (source, *others) in self.groups.items():
            noun, factors = ("ROWS", "COLUMNS")[source.side], 1 + len(others)
            side = Named(f"{factors} * {noun}" if others else noun, factors * self.tile[source.side])
            counts = (count, source.parts) if source.parts > 1 else (count,)
            members.append(
                swizzled_tiles(name, source.stored, side, terms, source.depth_major, *counts)
                if self.method.swizzled
                else padded_tiles(name, source.stored, side, terms, *counts)
            )
        if promotion := self.promotion(depth):
            for scale in promotion.scales:
                side = Named(("ROWS", "COLUMNS")[scale.side], self.tile[scale.side])
                layers = depth // promotion.terms
                members.append(scales(scale.member, side, scale.run, bool(scale.side), count, layers))
        return members + [barriers(name, count) for name in ("filled", "emptied") if self.by_warpgroups]

    @property
    def mask_members(self) -> list[Member]:
        """What resident blocks keep for a mask."""
        if not (self.product.mask and self.by_warpgroups):
            return []
        most = self.job.target.grouped_sections
        return [
            *[barriers("erased")] * any(map(self.product.erased, range(2))),
            *[Member("tickets", "Tickets", (), (), 24)] * self.draws,
            *[Member("groups", "RowGroups", (most, Named("ROWS", self.tile[0])), (), 16 * most + 152)]
            * self.in_groups,
        ]

    @property
    def turn_members(self) -> list[Member]:
        return [barriers("turns", self.crews)] * (self.crews > 1)

    @cached_property
    def in_groups(self) -> bool:
        """Whether tiles start where a section's rows do, which packs that run along the rows could not."""
        product, target = self.product, self.job.target
        groups = product.mask.groups if product.mask else None
        return (
            groups is not None
            and product.sides[0] == (groups.loop,)
            and self.by_warpgroups
            and all(source.along_depth for source in self.sources if source.side == 0)
            and not self.outlet.turned
            and self.job.nest.points(product.sections) <= target.grouped_sections
            and self.lengths[1] < target.index_limit
        )

    @cached_property
    def draws(self) -> bool:
        """Whether resident blocks draw their tiles from a counter, since a mask makes those uneven."""
        mask, summed = self.product.mask, {*self.product.summed}
        varies = mask is not None and any(node.axes - summed for node in (*mask.limits.nodes, *mask.wanted))
        return varies and self.by_warpgroups

    @cached_property
    def _outlet_bytes(self) -> int:
        members = self.outlet.members(self.method.sums, self.tile[0], math.prod(self.warps) * self.crews)
        return total_bytes(members + self.mask_members + self.turn_members)

    @cached_property
    def _stage_bytes(self) -> dict[int, int]:
        """By depth, as they are worked out."""
        return {}

    def _bytes_of_stage(self, depth: int) -> int:
        if depth not in self._stage_bytes:
            self._stage_bytes[depth] = sum(member.bytes for member in self.ring(depth, 1))
        return self._stage_bytes[depth]

    def _stages_that_fit(self, depth: int) -> int:
        return (self.job.target.block_shared_bytes - self._outlet_bytes) // self._bytes_of_stage(depth)

    @cached_property
    def stages(self) -> int:
        most = self._stages_that_fit(self.depth)
        if self.by_warpgroups:
            return min(most, self.job.target.ring_stages)
        copies = all(source.loading == "async" for source in self.sources)
        return 1 if surely_at_most(self.lengths[3], self.depth) else min(most, 3 if copies else 2)

    @property
    def steps(self) -> int:
        """The most that a block takes for one tile."""
        return self.part * self.units[1]

    @cached_property
    def units(self) -> tuple[int, int]:
        """What blocks that share a tile share out: how many there are, and the steps of each."""
        steps, sections = ceil_div(self.lengths[3], self.depth), self.job.nest.points(self.product.sections)
        return (sections, steps) if self.product.splits_sections else (steps, sections)

    @property
    def part(self) -> int:
        return ceil_div(self.units[0], self.splits)

    @property
    def usual_steps(self) -> float:
        """A tile takes the terms that any of its rows keeps, so a longer side takes more."""
        if not (mask := self.product.mask):
            return self.steps
        sides = {self.product.side_of(node) for node in mask.limits.nodes} - (
            {0} if self.in_groups else set()
        )
        spread = sum(self.tile[side] / estimate(self.lengths[1 + side]) for side in range(2) if side in sides)
        return self.steps * min(estimate(mask.share) + spread, 1)

    @cached_property
    def cluster(self) -> int:
        """Two blocks on neighbouring rows can share each copy of the columns' tile.

        That pays for their waiting only if copies straddle cache lines, and so load the cache twice over.
        """
        if (
            not self.is_mapped
            or self.tile[1] % (2 * WARPGROUP_ROWS)
            or self.product.mask
            or self.product.scales
        ):
            return 1
        rows, target = ceil_div(estimate(self.lengths[1]), self.tile[0]), self.job.target
        shares = any(source.straddles(self.depth) for source in self.sources)
        worth = estimate(self.steps) >= target.clustered_steps and (
            rows >= target.clustered_rows or rows % 2 == 0
        )
        return 2 if shares and worth and min(target.max_cluster, target.multiprocessors) > 1 else 1

    @property
    def band(self) -> int:
        """The rows of clusters in a band, so that the tiles that run together make about a square."""
        # Where the depth changes down the rows, thin bands keep the tiles nearer to its order.
        bounds = self.product.mask.limits.bounds if self.product.mask else ()
        is_graded = any(self.product.side_of(bound) == 0 for bound in bounds)
        return _BAND * (2 if self.width > self.tile[0] * self.cluster and not is_graded else 1)

    @property
    def blocks(self) -> int:
        """Warpgroups stay resident. A few fewer blocks that all take as many tiles keep in step."""
        if not self.by_warpgroups:
            return self.tiles
        target, work = self.job.target, self.tiles // self.cluster
        most = least(work, min(target.multiprocessors, target.max_blocks) // self.cluster)
        even = ceil_div(work, ceil_div(work, most))
        # It is 0 unless too many would be idle. A comparison would tie a replay to the last wave's size.
        shortfall = (_LEAST_BUSY_PERCENT * most - 1) // (100 * even)
        return (most if self.draws else least(even + shortfall * most, most)) * self.cluster

    @property
    def column_runs(self) -> int:
        return ceil_div(self.lengths[2], self.tile[1] * self.run)

    @cached_property
    def tiles(self) -> int:
        """A run counts as one."""
        return self._tiles(*self.lengths[:3])

    @cached_property
    def typical_tiles(self) -> int:
        return estimate(self._tiles(*map(self.typical.points, (self.product.batch, *self.product.sides))))

    def _tiles(self, batch: int, rows: int, columns: int) -> int:
        down = ceil_div(rows, self.tile[0] * self.cluster) * self.cluster
        if self.in_groups:
            down = least(down + self.job.nest.points(self.product.sections) // 2, rows)
        return batch * down * ceil_div(columns, self.tile[1] * self.run) * self.splits

    @property
    def has_no_empty_part(self) -> bool:
        return self.part * (self.splits - 1) < self.units[0]

    @property
    def leaves_states(self) -> bool:
        """Whether a block folds only part of the nest's row, so that a second kernel merges the parts."""
        has_all_loops = len(self.product.sides[1]) == len(self.job.nest.row)
        return self.product.reduced and not (has_all_loops and self.column_runs == 1)

    @property
    def resident(self) -> int:
        """The blocks that one multiprocessor runs at once."""
        if self.by_warpgroups:
            return 1
        shared_bytes = self.stages * self._bytes_of_stage(self.depth) + self._outlet_bytes + RESERVED_BYTES
        # The largest blocks are held to their share, and the compiler gives smaller ones what they ask for.
        loading = sum(source.registers_each * self.tile[source.side] for source in self.sources)
        own = math.ceil(loading * self.depth / self.loaders) + 4 * sum(source.work for source in self.sources)
        registers = self.sum_registers + 64 + own * (self.threads < 2 * WARPGROUP)
        by_registers = REGISTERS // (self.threads * min(registers, 255))
        return max(min(self.job.target.block_shared_bytes // shared_bytes, by_registers), 1)

    @property
    def is_legal(self) -> bool:
        return self._stages_that_fit(self.depth) >= 2 and self.steps * self.depth <= self.method.deepest
