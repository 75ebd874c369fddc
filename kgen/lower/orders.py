"""`mode`, `median`, `sort` and their `arg` forms, as picks from a sorted row."""

from kgen.dtypes import BOOL, GROUPS, INT64, DType
from kgen.ir.nodes import Cast, Node, Ordering, apply, cast, constant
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
    if node.into:
        result: Node = Pick(dtype, row, "index" if node.gives_index else "value")
        return apply("where", dtype, Pick(BOOL, row, "found"), result, empty) if empty else result
    result = (
        _median(row, dtype)
        if node.how == "median"
        else Pick(dtype, row, "argmode" if node.gives_index else "mode")
    )
    if row.where is None or empty is None:
        return result
    return apply(
        "where", dtype, apply("greater", BOOL, Pick(INT64, row, "selected"), constant(0)), result, empty
    )


def _median(row: Sorted, dtype: DType) -> Node:
    held = row.value.dtype
    lower, upper = cast(Pick(held, row, "lower"), dtype), cast(Pick(held, row, "upper"), dtype)
    mean = apply("multiply", dtype, apply("add", dtype, lower, upper), constant(0.5, dtype))
    middle = apply("where", dtype, apply("equal", BOOL, lower, upper), lower, mean)
    if not held.is_float:
        return middle
    last = Pick(held, row, "last")  # NaN sorts last.
    return apply("where", dtype, apply("isnan", BOOL, last), last, middle)
