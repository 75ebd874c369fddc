"""`mode`, `median`, `sort` and their `arg` forms, as picks from a sorted row."""

from kgen.dtypes import BOOL, GROUPS, INT64, DType
from kgen.ir.nodes import Cast, Node, Ordering, apply, constant
from kgen.ir.orders import median_of
from kgen.ir.ranges import Range
from kgen.lower.nest import Pick, Read, Sorted


def key_type(value: Node, span: Range) -> DType:
    """The narrowest dtype that is known to hold a value. Narrow keys sort faster, in less scratch."""
    if value.dtype.is_int:
        return next(dtype for dtype in GROUPS["ints"] if dtype.limits == span)
    if isinstance(value, Read | Cast) and value.dtype.is_float:
        return value.buffer.dtype if isinstance(value, Read) else value.to
    return value.dtype


def ordered(node: Ordering, row: Sorted, empty: Node | None) -> Node:
    dtype = node.dtype
    if node.how == "starts":
        return Pick(dtype, row, "start")
    if node.into:
        result: Node = Pick(dtype, row, "index" if node.gives_index else "value")
        return apply("where", dtype, Pick(BOOL, row, "found"), result, empty) if empty else result
    held = row.value.dtype
    result = (
        median_of(Pick(held, row, "lower"), Pick(held, row, "upper"), Pick(held, row, "last"), dtype)
        if node.how == "median"
        else Pick(dtype, row, "argmode" if node.gives_index else "mode")
    )
    if row.where is None or empty is None:
        return result
    return apply(
        "where", dtype, apply("greater", BOOL, Pick(INT64, row, "selected"), constant(0)), result, empty
    )
