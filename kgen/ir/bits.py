"""Values as their bits.

Arithmetic and conversions may change a NaN's payload. So the bits of an input are read from memory as
integers, and a float that is made of bits is stored as those.
"""

from dataclasses import replace

from kgen.dtypes import DType, unsigned_like
from kgen.ir.nodes import At, Input, Node, apply, cast, is_call, rewrite


def bitcast(root: Node, held: DType, to: DType) -> Node:
    """`held` is the dtype that holds the value, and is as wide as `to`."""
    if held is to:
        return root
    bits = _bits_of(root, held, unsigned_like(to) if not to.is_int else to) if held.is_float else root
    if not to.is_float:
        return cast(bits, to)
    return apply(f"{to}_from_bits", to.computed, cast(bits, unsigned_like(to)))


def made_of_bits(node: Node, dtype: DType) -> Node | None:
    """The unsigned integer, if this is one that was bitcast to the dtype."""
    return node.children[0] if is_call(node, f"{dtype}_from_bits") else None


def _bits_of(root: Node, held: DType, to: DType) -> Node:
    def only_moves(node: Node) -> bool:
        return node.dtype.is_float and (isinstance(node, At) or is_call(node, "where", "stop_gradient"))

    def change(old: Node, node: Node) -> Node:
        if not old.dtype.is_float:
            return old
        if only_moves(old):
            return node.children[0] if is_call(old, "stop_gradient") else replace(node, dtype=to.computed)
        if isinstance(old, Input) and old.stored is held:
            return replace(old, dtype=to.computed, stored=to)
        bits = made_of_bits(old, held) or apply(f"bits_of_{held}", unsigned_like(held).computed, old)
        return cast(bits, to)

    return rewrite([root], change, lambda node: not only_moves(node))[root]
