"""Gives one form to spellings that have the same bits, so that they share their work and their kernels.

where(not 0 < x, 2 * x, x + -y)
where(x > 0, x - y, x * 2)
"""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from weakref import WeakKeyDictionary

from kgen.ir.nodes import Apply, Input, Node, Reduce, Reducer, apply, is_call, operands_of, walk
from kgen.ir.program import Program
from kgen.passes.costs import Costs

_COMMUTATIVE = (
    "add", "multiply", "minimum", "maximum", "equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor",
)  # fmt: skip
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}

_fingerprints: WeakKeyDictionary[Node, tuple[str, int]] = WeakKeyDictionary()


def canonical(program: Program, _: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        if isinstance(node, Reduce) and not node.gives_index:
            over = tuple(axis for axis in program.axes if axis in node.over)
            return replace(node, over=over) if over != node.over else node
        return _call(program, node) if isinstance(node, Apply) else node

    return program.rewritten(change)


def in_order(program: Program, nodes: Iterable[Node]) -> list[Node]:
    """As a person would write them: the largest and most involved first, and numbers last."""
    inputs = ["", *program.inputs]

    def rank(node: Node) -> tuple[bool, int, int, int, int]:
        first_input, checksum = _fingerprint(node)
        return node.uniform, -len(node.axes), -node.depth, inputs.index(first_input), checksum

    return sorted(nodes, key=rank)


def _fingerprint(root: Node) -> tuple[str, int]:
    """The first of a value's largest inputs, and a number that is the same for it in every process."""
    for node in walk([root], _fingerprints.__contains__):
        if node not in _fingerprints:
            below = [_fingerprints[child] for child in node.children]
            names = (_fingerprints[child][0] for child in sorted(node.children, key=lambda n: -len(n.axes)))
            first = node.name if isinstance(node, Input) else next(filter(None, names), "")
            fields = [getattr(node, name) for name in node.__match_args__]
            own = [field.name if isinstance(field, Reducer) else field for field in fields]
            _fingerprints[node] = first, zlib.crc32(repr((own, below)).encode())
    return _fingerprints[root]


def _call(program: Program, node: Apply) -> Node:
    name, dtype, args = node.function.name, node.dtype, node.args
    if name == "where" and is_call(args[0], "logical_not"):
        return apply(name, dtype, args[0].children[0], args[2], args[1])
    if name in ("logical_and", "logical_or"):
        return reduce(lambda a, b: apply(name, dtype, a, b), in_order(program, operands_of(node, name)))
    if name in ("add", "subtract") and is_call(args[1], "negative"):
        opposite = apply("add" if name == "subtract" else "subtract", dtype, args[0], args[1].children[0])
        return _call(program, opposite) if isinstance(opposite, Apply) else opposite
    if name == "add" and is_call(args[0], "negative"):
        return apply("subtract", dtype, args[1], args[0].children[0])
    if name in _MIRRORED and args[0] is args[1]:
        return apply(max(name, _MIRRORED[name]), dtype, *args)
    if (name in _COMMUTATIVE or name in _MIRRORED) and in_order(program, args)[0] is not args[0]:
        return apply(_MIRRORED.get(name, name), dtype, *args[::-1])
    return node
