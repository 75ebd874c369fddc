"""Makes each mean a sum and a division, so that later passes need know only sums.

mean(x, over=k, where=keep)
sum(x, over=k, where=keep) / float32(sum(1, over=k, where=keep))
"""

from kgen.dtypes import INT64
from kgen.ir.nodes import Node, Reduce, apply, cast, constant
from kgen.ir.products import count_of
from kgen.ir.program import Program
from kgen.passes.costs import Costs

_EXACT_TOTAL = 2**61


def means_to_sums(program: Program, costs: Costs) -> Program:
    labels: dict[Node, str] = {}

    def change(_: Node, node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.how == "mean"):
            return node
        x, dtype = node.args[0], node.dtype
        # Integers are added exactly, if their total fits.
        exact = (
            x.dtype is INT64
            and (max(map(abs, costs.widths.range(x))) + 1) * costs.size(node.over) < _EXACT_TOTAL
        )
        x = x if exact else cast(x, dtype)
        total = Reduce(x.dtype, "sum", (x,), node.over, node.where)
        count = (
            Reduce(INT64, "sum", (constant(1),), node.over, node.where) if node.where else count_of(node.over)
        )
        mean = apply("divide", dtype, cast(total, dtype), cast(count, dtype))
        labels.update({mean: "mean"} if node.where else {mean: "mean", cast(count, dtype): "length"})
        return mean

    return program.rewritten(change).labelled(labels)
