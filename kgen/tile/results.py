"""How a product's sums go through the epilogue and out to memory."""

import math
from dataclasses import replace

from kgen.dtypes import INT32
from kgen.ir.nodes import walk
from kgen.lower.nest import Access, Read, Store
from kgen.tile.engines import Option, largest_store
from kgen.tile.factors import widest_packing
from kgen.tile.job import Job, power_below
from kgen.tile.operands import PIECE
from kgen.tile.packing import PACK_BYTES, Packing
from kgen.tile.walks import WARP, Walk

# An epilogue with more operations than this is written once, in a loop over the pieces.
_LIGHT_EPILOGUE = 24
_EPILOGUE_REGISTERS = 32


def plan_results(job: Job, option: Option, turned: bool) -> tuple[Walk, Walk | None]:
    """A lane's packs in as many pieces as it loads the epilogue's operands for at once.

    Results that can wait in registers are made in pairs instead, and the second walk stores them.
    """
    total = option.product.total
    nodes = walk(job.nest.stores, lambda node: node is total)
    accesses: list[Access] = [node for node in nodes if isinstance(node, Read | Store)]
    lane = option.product.factors[0 if turned else 1].free[-1]
    packing = widest_packing(job, lane, accesses, largest_store(job), PACK_BYTES)
    steps = math.prod(PIECE) // WARP // packing.vector
    # What stays the same down a column is loaded once for all of a piece's steps.
    others = set(option.product.factors[1 if turned else 0].free)
    registers = sum(
        packing.registers([p]) * (steps if p.access.axes & others else 1) for p in packing.loads()
    )
    pieces = math.prod(option.tile) // math.prod(PIECE) // math.prod(option.warps)
    work = sum(1 + 4 * getattr(getattr(node, "function", None), "ulps", 0) for node in nodes)
    is_light = (
        work <= _LIGHT_EPILOGUE and packing.vector > 1 and job.index is INT32 and option.method.parts == 1
    )
    if is_light and not turned and _can_hold(option, packing):
        store = largest_store(job)
        pairs = widest_packing(job, lane, accesses, store, 2)
        return pairs.lane_walk(1), replace(packing, accesses=(store,)).lane_walk(1)
    batch = min(pieces, power_below(_EPILOGUE_REGISTERS // max(registers, 1))) if is_light else 1
    return packing.lane_walk(steps * batch), None


def _can_hold(option: Option, packing: Packing) -> bool:
    """Only 16-bit results fit beside the sums, and only if the loaders leave their registers.

    With small tiles, or with few for each block, holding them is slower than storing them at once.
    Strips are copied out as they are, so the results must ascend along their rows.
    Pairs are too narrow to load a whole matrix well, so each other operand is a row or a column.
    """
    target, ascending = option.job.target, ((packing.lane, 1),)
    stores = [patch for patch in packing.patches if isinstance(patch.access, Store)]
    sides = [{*option.product.batch, *factor.free} for factor in option.product.factors]
    return (
        option.is_mapped
        and math.prod(option.tile) >= target.held_results
        and option.tiles > target.held_waves * target.multiprocessors
        and [(p.access.buffer.dtype.size, p.alignment, p.run) for p in stores] == [(2, PACK_BYTES, ascending)]
        and all(
            any(read.axes <= side for side in sides) for read in packing.accesses if isinstance(read, Read)
        )
    )
