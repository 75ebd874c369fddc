"""Takes out of a Program what only differentiation has a use for: `stop_gradient`, and who gets a tie.

sum(stop_gradient(a * b), over=k) + maximum_threshold(x, 0)
sum(a * b, over=k) + maximum(x, 0)
"""

from dataclasses import replace
from typing import TypeVar

from kgen.ir.nodes import Apply, Cast, Node, Reducer, RowOp, apply, cast, is_call, rewrite
from kgen.ir.program import Program

_P = TypeVar("_P", bound=Program)


def without_stops(program: _P) -> _P:
    """As if they had never been written. So no product that they hid is marked as rounded."""
    plain = program.rewritten(_change)
    return plain if plain is program else replace(plain, rounded=program.rounded)


def plain_forms(program: Program) -> dict[Node, Node]:
    """What each of its values becomes, but for the stops themselves."""
    new = rewrite((output.value for output in program.outputs.values()), _change)
    return {old: node for old, node in new.items() if not is_call(old, "stop_gradient")}


def _change(old: Node, node: Node) -> Node:
    if is_call(node, "stop_gradient"):
        return node.children[0]
    if isinstance(node, Apply) and node.function.plain:
        return apply(node.function.plain, node.dtype, *node.args)
    if isinstance(node, RowOp) and isinstance(node.how, Reducer):
        return replace(node, how=node.how.with_rules(rewrite(node.how.rules, _change).__getitem__))
    return cast(node.value, node.to) if isinstance(node, Cast) and node is not old else node
