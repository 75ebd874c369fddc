"""Takes `stop_gradient` out of a Program. Only differentiation has a use for it.

sum(stop_gradient(a * b), over=k)
sum(a * b, over=k)
"""

from dataclasses import replace
from typing import TypeVar

from kgen.ir.nodes import Cast, Node, Reducer, RowOp, cast, is_call, rewrite
from kgen.ir.program import Program

_P = TypeVar("_P", bound=Program)


def without_stops(program: _P) -> _P:
    """As if they had never been written. So no product that they hid is marked as rounded."""
    plain = program.rewritten(_change)
    return plain if plain is program else replace(plain, rounded=program.rounded)


def _change(old: Node, node: Node) -> Node:
    if is_call(node, "stop_gradient"):
        return node.children[0]
    if isinstance(node, RowOp) and isinstance(node.how, Reducer):
        return replace(node, how=node.how.with_rules(rewrite(node.how.rules, _change).__getitem__))
    return cast(node.value, node.to) if isinstance(node, Cast) and node is not old else node
