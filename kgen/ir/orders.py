"""What follows from the elements of a sorted row."""

from kgen.dtypes import BOOL, DType
from kgen.ir.nodes import Node, apply, cast, constant


def median_of(lower: Node, upper: Node, last: Node, dtype: DType) -> Node:
    """From the two middle elements, which may be one, and the last."""
    lower, upper = cast(lower, dtype), cast(upper, dtype)
    mean = apply("multiply", dtype, apply("add", dtype, lower, upper), constant(0.5, dtype))
    middle = apply("where", dtype, apply("equal", BOOL, lower, upper), lower, mean)
    # NaN sorts last.
    return apply("where", dtype, apply("isnan", BOOL, last), last, middle) if last.dtype.is_float else middle
