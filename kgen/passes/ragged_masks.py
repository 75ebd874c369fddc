"""Gives a reduction the ragged mask that hides in its terms as its `where=`, so that its loop can follow it.

sum(exp(where(start <= e < end, s, -inf) - m), over=e)
sum(exp(where(start <= e < end, s, -inf) - m), over=e, where=start <= e < end)
"""

from dataclasses import replace

from kgen.ir.bounds import all_of
from kgen.ir.exponentials import masks_through_exponentials
from kgen.ir.nodes import TRUE, Node, Reduce, conjuncts
from kgen.ir.program import Program
from kgen.passes.bounds import sparsity
from kgen.passes.costs import Costs
from kgen.passes.owners import is_fed_by_a_product, owners_of


def expose_ragged_masks(program: Program, costs: Costs) -> Program:
    # A sweep finds these masks for itself, also for the sums beside its product.
    swept = {node.over for node in program.nodes if isinstance(node, Reduce) and is_fed_by_a_product(node)}

    def is_ragged(node: Reduce) -> bool:
        return sparsity(costs, node).is_data or bool(owners_of(program, costs, node))

    def change(_: Node, node: Node) -> Node:
        if not isinstance(node, Reduce) or node.over in swept or not (masked := _masked(costs, node)):
            return node
        return masked if is_ragged(masked) and not is_ragged(node) else node

    return program.rewritten(change)


def _masked(costs: Costs, node: Reduce) -> Reduce | None:
    tests = conjuncts(node.where) if node.where else []
    if node.how == "any":
        return replace(node, args=(TRUE,), where=all_of([*tests, *conjuncts(node.args[0])]))
    hidden = [
        test
        for factor in (node.args if node.how in ("sum", "dot") else ())
        for test in masks_through_exponentials(factor, costs.is_positive)
    ]
    return replace(node, where=all_of([*tests, *hidden])) if hidden else None
