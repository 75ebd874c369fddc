"""Tells the partition which products decode a factor in registers, so that it leaves their decoding alone."""

from dataclasses import dataclass

from kgen.dtypes import FLOAT32, INT32
from kgen.formulas import estimate
from kgen.ir.nodes import At, Index, Input, Node, RowOp, walk
from kgen.passes.costs import Costs
from kgen.target import PACK_BYTES


@dataclass(frozen=True)
class PackedFactor:
    value: Node
    # Those of the other factor, and the matrices that both have.
    rows: int
    matrices: int


def packed_factor(costs: Costs, node: RowOp) -> PackedFactor | None:
    """A factor that takes 1, 2, 4 or 8 weights from each byte of an input's lines, beside a 16-bit one."""
    target = costs.target
    if node.how != "dot" or node.where or node.dtype is not FLOAT32:
        return None
    if target.is_cpu or not target.tuned or not target.decoding_loss or {*target.engines} <= {"lanes"}:
        return None
    over = frozenset(node.over)
    for factor, other in sorted(
        (node.args, node.args[::-1]), key=lambda pair: -estimate(costs.size(pair[0].axes))
    ):
        below = walk([factor], lambda n: isinstance(n, RowOp))
        inputs = (n for n in below if isinstance(n, Input))
        lead = max(inputs, key=lambda n: estimate(costs.size(n.axes)), default=None)
        if lead is None or not lead.stored.may_be_packed:
            continue
        indices = walk(
            (i for n in below if isinstance(n, At) for i in n.indices), lambda n: isinstance(n, Input)
        )
        size = lead.stored.size
        if (
            costs.contiguous.get(lead.name)
            in (over | (factor.axes - other.axes) if size == INT32.size else over)
            and costs.size(over - lead.axes) in (size, 2 * size, 4 * size, 8 * size)
            and costs.size(over & lead.axes) * size % PACK_BYTES == 0
            and costs.size(factor.axes - other.axes) >= target.product_side
            and costs.widths.holders(other)[0].size <= 2
            and not any(isinstance(n, RowOp) for n in below)
            and not any(isinstance(n, Index) and n.axis in over & lead.axes for n in indices)
        ):
            shared = factor.axes & other.axes
            return PackedFactor(factor, costs.size(other.axes - shared), costs.size(shared - over))
    return None
