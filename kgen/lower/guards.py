"""Guards in their shortest form, for a nest that has been narrowed.

where(i >= 0 and i < n, x[i] if i >= 0 and i < n else 0, 0)
x[i] if in_range(i, n) else 0
"""

import math
from dataclasses import replace

from kgen.dtypes import BOOL
from kgen.ir.nodes import Apply, Const, Node, apply, conjuncts, is_call, is_zero
from kgen.lower.nest import Read


def with_range_test(both: Node) -> Node:
    """`... and index >= 0 and index < end` as one comparison, for an `end` that is not negative."""
    first, high = both.children
    *others, low = first.children if is_call(first, "logical_and") else [first]
    if not (is_call(low, "greater_equal") and is_zero(low.children[1])):
        return both
    if low.children[0] is not high.children[0]:
        return both
    inside = apply("in_range", BOOL, *high.children)
    return apply("logical_and", BOOL, *others, inside) if others else inside


def guarded_once(choice: Apply) -> Node:
    """A `where` between a read and its fill takes the read's own guard, or for a fill of 0 is that read."""
    condition, read, fill = choice.args
    if not (isinstance(read, Read) and read.guard and {*conjuncts(condition)} == {*conjuncts(read.guard)}):
        return choice
    is_blank = isinstance(fill, Const) and fill.value == 0 and math.copysign(1, fill.value) > 0
    return read if is_blank else replace(choice, args=(read.guard, read, fill))
