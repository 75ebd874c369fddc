"""How long a sorted row can be, and what follows from its elements."""

from kgen.dtypes import BOOL, DType
from kgen.ir.nodes import Node, apply, cast, constant

# The elements of one row. A key has 31 bits for its index.
MAX_ORDERED = 2**31 - 2**16


def median_of(lower: Node, upper: Node, last: Node, dtype: DType) -> Node:
    """From the two middle elements, which may be one, and the last."""
    if lower is upper is last:
        return cast(lower, dtype)
    lower, upper = cast(lower, dtype), cast(upper, dtype)
    mean = apply("multiply", dtype, apply("add", dtype, lower, upper), constant(0.5, dtype))
    middle = apply("where", dtype, apply("equal", BOOL, lower, upper), lower, mean)
    # NaN sorts last.
    return apply("where", dtype, apply("isnan", BOOL, last), last, middle) if last.dtype.is_float else middle
