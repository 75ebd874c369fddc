"""Minima and maxima of bytes, two at a time.

A register holds a point from each half of a patch's line. Each byte is repeated to fill its 16 bits, which
keeps their order and takes one instruction. Both halves have the same neighbours, so windows slide as before.
"""

from collections.abc import Sequence
from dataclasses import replace

from kgen.dtypes import INT32, UINT8
from kgen.ir.functions import FUNCTIONS
from kgen.ir.nodes import Apply, Cast, Const, Node, Slot, constant, is_call, rewrite, walk
from kgen.ir.ranges import within
from kgen.ir.stencils import is_tap
from kgen.lower.nest import Field, Fold
from kgen.tile.job import Job


def are_extrema_of_bytes(job: Job, roots: Sequence[Node]) -> bool:
    def suits(node: Node) -> bool:
        if isinstance(node, Fold):
            reducer = node.reducer
            return bool(reducer.name in ("min", "max") and reducer.sweeps and not node.where)
        if isinstance(node, Cast) and node.to.is_float:
            return within(UINT8.limits, node.to.exact_integers)
        is_choice = (
            is_tap(node) or is_call(node, "minimum", "maximum") or isinstance(node, Field | Const | Cast)
        )
        return is_choice and node.dtype.is_int and within(job.ranges(node), UINT8.limits)

    return all(map(suits, walk(roots, is_tap)))


def in_pairs(roots: Sequence[Node]) -> dict[Node, Node]:
    """Each such value, as it is worked out from pairs."""

    def change(_: Node, node: Node) -> Node:
        match node:
            case Const():
                return constant(int.from_bytes(bytes([int(node.value)] * 4), signed=True), INT32)
            case Cast():
                return node.value
            case Apply():
                return replace(node, function=FUNCTIONS[f"{node.function.name}_of_pairs"])
            case Fold():
                return replace(
                    node, reducer=node.reducer.with_rules(in_pairs(node.reducer.rules).__getitem__)
                )
        return node

    return rewrite(roots, change, is_tap)


def in_bytes(roots: Sequence[Node]) -> dict[Node, Node]:
    """Each such value as a byte, for the CPU, whose vectors hold four times as many of those."""

    def change(_: Node, node: Node) -> Node:
        match node:
            case Cast():
                return node.value
            case Apply() | Slot():
                return replace(node, dtype=UINT8)
            case Fold():
                reducer = node.reducer.with_rules(in_bytes(node.reducer.rules).__getitem__)
                args, fields = (
                    tuple(replace(slot, dtype=UINT8) for slot in own)
                    for own in (reducer.args, reducer.fields)
                )
                return replace(node, reducer=replace(reducer, args=args, fields=fields))
        return node

    return rewrite(roots, change, is_tap)
