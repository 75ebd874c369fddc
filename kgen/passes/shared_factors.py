"""Has a product whose masked rows are discarded take the masked factor that another product needs anyway.

a = where(keep, dot(g, w, over=v), 0);                    b = dot(where(keep, g, 0), x, over=n)
a = where(keep, dot(where(keep, g, 0), w, over=v), 0);    b = dot(where(keep, g, 0), x, over=n)

Then `g` is stored once, and not both with its mask and without it.
"""

from dataclasses import replace

from kgen.ir.nodes import Apply, Cast, Input, Node, Reduce, conjuncts, is_call, is_zero
from kgen.ir.program import Program
from kgen.passes.costs import Costs


def share_masked_factors(program: Program, costs: Costs) -> Program:
    products = [node for node in program.nodes if isinstance(node, Reduce) and node.how == "dot"]
    masked = {
        factor.children[1]: factor
        for node in products
        for factor in node.args
        if is_call(factor, "where")
        and is_zero(factor.children[2])
        and not isinstance(factor.children[1], Input)
    }
    if not any(factor in masked for node in products for factor in node.args):
        return program
    needed, new = _needed_where(program), dict[Node, Node]()

    def serves(factor: Node, product: Reduce) -> bool:
        own = masked.get(factor)
        if own is None or own.axes != factor.axes or not own.children[0].axes.isdisjoint(product.over):
            return False
        return {*conjuncts(own.children[0])} <= needed[product]

    def latest(node: Node) -> Node:
        return new.get(node) or node.with_children(latest)

    def change(old: Node, node: Node) -> Node:
        if isinstance(old, Reduce) and isinstance(node, Reduce) and old in products:
            node = replace(node, args=tuple(latest(masked[x] if serves(x, old) else x) for x in old.args))
        new[old] = node
        return node

    return program.rewritten(change)


def _needed_where(program: Program) -> dict[Node, frozenset[Node]]:
    """For each value, tests that hold at each of its points that is used."""
    needed = {output.value: frozenset[Node]() for output in program.outputs.values()}
    for node in reversed(program.nodes):
        around = needed[node] if isinstance(node, Apply | Cast) else frozenset()
        for place, child in enumerate(node.children):
            tests = (
                around.union(conjuncts(node.children[0])) if is_call(node, "where") and place == 1 else around
            )
            needed[child] = needed.get(child, tests) & tests
    return needed
