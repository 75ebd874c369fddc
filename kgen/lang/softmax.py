"""`softmax` and `log_softmax`, as the formulas that a user would spell out."""

import math
from collections.abc import Callable

from kgen.ir.nodes import Node
from kgen.lang.values import Arithmetic, Value, derived, literal

SOFTMAXES = ("softmax", "log_softmax")


def softmax(
    name: str,
    x: Value,
    keep: Value | None,
    reduced: Callable[[str, Value], Value],
    arithmetic: Arithmetic,
    labels: dict[Node, str],
) -> Value:
    """`reduced` takes a `max` or a `sum` along the row. `labels` gains names for the steps."""
    call, nothing = arithmetic.call, literal(-math.inf)
    if not x.dtype.is_float:
        x = derived(x.to(arithmetic.float_type([x])), [x])
    scores = call("where", keep, x, nothing) if keep else x
    shifted = call("subtract", scores, reduced("max", scores))
    weight = call("exp", shifted)
    total = reduced("sum", weight)
    if name == "softmax":
        labels[weight.node] = "weight"
        result, left_out = call("divide", weight, total), literal(0)
    else:
        labels[shifted.node] = "shifted"
        result, left_out = call("subtract", shifted, call("log", total)), nothing
    # Selecting again covers a row with nothing in it, and one with a NaN.
    return call("where", keep, result, left_out) if keep else result
