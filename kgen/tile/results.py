"""The epilogues: how a product's sums get from registers to memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import INT32
from kgen.formulas import estimate, gcd
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Access, Field, Fold, Position, Read, Store
from kgen.lower.products import Product
from kgen.lower.splits import PART
from kgen.target import PACK_BYTES
from kgen.tile.engines import Option
from kgen.tile.factors import widest_packing, work_of
from kgen.tile.job import Job, power_below
from kgen.tile.operands import PIECE
from kgen.tile.outlet import Outlet
from kgen.tile.packing import Packing
from kgen.tile.shared import Member, Named, swizzled_tiles
from kgen.tile.walks import WARP, Walk

# An epilogue with more operations than this for each sum is written once, in a loop over the pieces.
_LIGHT_EPILOGUE = 24
_EPILOGUE_REGISTERS = 32
_HOLDING_SUM_REGISTERS = 128


@dataclass(frozen=True)
class StoreResults:
    """Each piece of the sums crosses shared memory, so that lanes finish and store whole packs."""

    stores: tuple[Node, ...]
    # A lane's packs, in as many pieces as it loads the epilogue's operands for at once.
    packs: Walk
    # Packs run down the columns, and not along the rows.
    turned: bool
    # Neighbouring lanes take this many lines, whose results alternate in memory.
    woven: int
    # Single results are worked out whether or not they are inside, since a branch for each would take longer.
    is_predicated: bool
    shared: tuple[Member, ...]

    @property
    def line(self) -> int:
        """The sums of a piece that lie along the packs."""
        return PIECE[0 if self.turned else 1]

    @property
    def is_narrow(self) -> bool:
        """Whether finding each pack's place takes longer than storing it."""
        return self.packs.vector <= 2

    @property
    def packs_in_piece(self) -> int:
        return math.prod(PIECE) // WARP // self.packs.vector

    @property
    def batch(self) -> int:
        return self.packs.unroll // self.packs_in_piece


@dataclass(frozen=True)
class HoldResults:
    """Lanes finish their sums in pairs, and store them in packs while the next tile is multiplied."""

    pairs: Walk
    packs: Walk
    # The results are too many to stay in the cache, so they should not push the operands out of it.
    streams: bool
    # Without registers to wait in, they are stored before the next tile.
    waits: bool
    shared: tuple[Member, ...]


@dataclass(frozen=True)
class FoldRows:
    """Lanes fold their own sums into a state for each row, and then those that share a row merge them."""

    # The loop over the parts of a row, if blocks share it.
    part: str | None
    # The last tile reaches past the columns.
    ragged: bool
    # Columns come in the order of the positions that an `argmax` or an `argmin` counts.
    in_order: bool
    # The stores along the row, if they need none of its states, and if they do.
    early: StoreResults | None
    late: StoreResults | None
    shared: tuple[Member, ...]


Epilogue = StoreResults | HoldResults | FoldRows


def plan_epilogue(job: Job, option: Option) -> Epilogue:
    """`job` has the nest that the kernel runs, which stores partial results if the option leaves any."""
    outlet = Outlet(job, option.product)
    if not option.product.reduced:
        return _plan_stores(option, outlet, may_hold=True)
    stores = _plan_stores(option, outlet, may_hold=False) if outlet.stores else None
    assert not isinstance(stores, HoldResults)
    columns = option.product.sides[1]
    ordered = (fold for stage in job.nest.stages for fold in stage if fold.reducer.ordered)
    return FoldRows(
        part=PART if option.column_runs > 1 else None,
        ragged=option.lengths[2] % option.tile[1] > 0,
        in_order=all(_ascends(fold, columns) for fold in ordered),
        early=None if outlet.needs_whole_rows else stores,
        late=stores if outlet.needs_whole_rows else None,
        shared=stores.shared if stores else (),
    )


def waits_for_results(option: Option) -> bool:
    """Whether the tensor cores would be idle during the epilogue, which moves several matrices."""
    nest, sides = option.job.nest, [{*side} for side in option.product.sides]
    nodes = walk(nest.stores, option.product.totals.__contains__)
    matrices = (n for n in nodes if isinstance(n, Read | Store) and all(n.axes & side for side in sides))
    return sum(1 for _ in matrices) > 1


def _ascends(fold: Fold, loops: tuple[str, ...]) -> bool:
    at = fold.args[-1]
    strides = [at.stride(loop) if isinstance(at, Position) else 0 for loop in loops]
    return strides == sorted(strides, reverse=True) and strides[-1] > 0


def _plan_stores(option: Option, outlet: Outlet, may_hold: bool) -> StoreResults | HoldResults:
    job, product, store = outlet.job, option.product, outlet.largest_store
    warps, turned = math.prod(option.warps), outlet.turned
    nodes = walk(
        outlet.stores, lambda n: n in product.totals or (isinstance(n, Field) and job.nest.is_outer(n.fold))
    )
    accesses: list[Access] = [node for node in nodes if isinstance(node, Read | Store)]
    lane = product.sides[0 if turned else 1][-1]
    packing = widest_packing(job, product, lane, accesses, store, PACK_BYTES)
    if packing.vector * store.buffer.dtype.size < PACK_BYTES:
        # From here on the lane may run past its end, into the loops around it.
        job, product = _with_long_lane(job, product, 0 if turned else 1, nodes)
        packing = widest_packing(job, product, lane, accesses, store, PACK_BYTES)
    guards = walk([store.guard] if store.guard else [])
    is_light = (
        len(nodes) - len(guards) + work_of(nodes) <= _LIGHT_EPILOGUE * len(product.totals)
        and (packing.vector > 1 or option.by_warpgroups)
        and outlet.job.index is INT32
        and not option.method.adds_outside
    )
    if may_hold and is_light and not (turned or outlet.is_guarded) and _can_hold(option, packing):
        return HoldResults(
            pairs=widest_packing(job, product, lane, accesses, store, 2).lane_walk(1),
            packs=replace(packing, accesses=(store,)).lane_walk(1),
            streams=outlet.job.nest.footprint(store) > job.target.cached_bytes,
            waits=option.sum_registers <= _HOLDING_SUM_REGISTERS,
            shared=(swizzled_tiles("strips", store.dtype, 16, 64, True, Named("WARPS", warps)),),
        )
    steps = math.prod(PIECE) // WARP // packing.vector
    # What stays the same down a column is loaded once for all of a piece's steps.
    others = set(product.sides[1 if turned else 0])
    registers = sum(
        packing.registers([p]) * (steps if p.access.axes & others else 1) for p in packing.loads()
    )
    pieces = math.prod(option.tile) // math.prod(PIECE) // warps
    batch = gcd(pieces, power_below(_EPILOGUE_REGISTERS // max(registers, 1))) if is_light else 1
    members = outlet.members(option.method.sums, option.tile[0], warps * option.crews)
    woven = gcd(outlet.woven, PIECE[0]) if packing.vector == 1 else 1
    # What is loaded ahead is read from inside its array, wherever the result is.
    is_loaded = len(packing.patches) == len(accesses) and not any(isinstance(node, Fold) for node in nodes)
    is_predicated = packing.vector == 1 and is_loaded and not product.reduced
    packs = packing.lane_walk(steps * batch)
    return StoreResults(outlet.stores, packs, turned, woven, is_predicated, tuple(members))


def _with_long_lane(job: Job, product: Product, side: int, nodes: Sequence[Node]) -> tuple[Job, Product]:
    """With a side's last loops as one, where only a factor's windows keep them apart."""
    *outer, lane = product.sides[side]
    positions, length = [node for node in nodes if isinstance(node, Position)], job.nest.extents[lane]
    while outer and all(at.stride(outer[-1]) == at.stride(lane) * length for at in positions):
        length *= job.nest.extents[outer.pop()]
    longer = replace(job, nest=replace(job.nest, extents={**job.nest.extents, lane: length}))
    return longer, product.with_side(side, (*outer, lane))


def _can_hold(option: Option, packing: Packing) -> bool:
    """Only 16-bit results fit beside the sums, and only if the loaders leave their registers.

    With small tiles, or with few for each block, holding them is slower than storing them at once.
    Strips are copied out as they are, so the results must ascend along their rows.
    Pairs are too narrow to load a whole matrix well, so each other operand is a row or a column.
    """
    target, ascending = option.job.target, ((packing.lane, 1),)
    stores = [patch for patch in packing.patches if isinstance(patch.access, Store)]
    sides = [{*option.product.batch, *side} for side in option.product.sides]
    return (
        option.is_mapped
        and option.crews == 1
        and option.tile[1] % (2 * PIECE[1]) == 0
        and math.prod(option.tile) >= target.held_results
        and estimate(option.tiles) > target.held_waves * target.multiprocessors
        and [(p.access.buffer.dtype.size, p.alignment, p.run) for p in stores] == [(2, PACK_BYTES, ascending)]
        and all(
            any(read.axes <= side for side in sides) for read in packing.accesses if isinstance(read, Read)
        )
    )
