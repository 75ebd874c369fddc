"""A power of integers is worked out in floats if that is where its value goes.

`2 ** -bits` is 0 in integers, and `2 ** 64` wraps. So such a value carries a float form beside its integer
one, through `+`, `-` and `*`, and whatever uses it takes the one that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kgen.dtypes import FLOAT32, FLOAT64, DType
from kgen.ir.functions import FUNCTIONS
from kgen.ir.nodes import Apply, Cast, Const, Node, Reducer, RowOp, is_call, walk
from kgen.ir.ranges import Range, exact_range, within

# The functions that keep both forms of their operands.
CARRY = ("add", "subtract", "multiply", "negative", "power", "abs", "where", "minimum", "maximum")
NEGATIVE_EXPONENT = "a power that is used as an integer cannot have a negative exponent"


@dataclass(frozen=True)
class FloatForm:
    single: Node
    double: Node
    # The range of the integer form, if that is known to be exact. Converting it then loses the least.
    exact: Range | None = None

    @classmethod
    def of(cls, work_out: Callable[[DType], Node], exact: Range | None = None) -> "FloatForm":
        return cls(work_out(FLOAT32), work_out(FLOAT64), exact)

    def as_type(self, dtype: DType) -> Node:
        return self.double if dtype is FLOAT64 else self.single


def exact_result(
    name: str, dtype: DType, args: Sequence[Node], spans: Sequence[Range | None]
) -> Range | None:
    """The range of an integer function's result, unless it may wrap or have a fraction."""
    known = [span for span in spans if span]
    if len(known) < len(spans):
        return None
    if name != "power":
        found = exact_range(Apply(dtype, FUNCTIONS[name], tuple(args)), known)
    elif within(known[1], (0, 64)):
        largest = max(-known[0][0], known[0][1], 1) ** known[1][1]
        found = -largest if known[0][0] < 0 else 0, largest
    else:
        return None
    return found if found and within(found, dtype.limits) else None


def host_exponents(roots: Sequence[Node]) -> list[Node]:
    """The exponents of integer powers that are known before the launch."""
    reducers = (node.how for node in walk(roots) if isinstance(node, RowOp))
    rules = [rule for reducer in reducers if isinstance(reducer, Reducer) for rule in reducer.rules]
    powers = (node for node in walk([*roots, *rules]) if is_call(node, "power") and not node.dtype.is_float)
    exponents = (power.children[1] for power in powers)
    return [e.value if isinstance(e, Cast) and e.to is e.dtype else e for e in exponents if e.uniform]


def is_negative(node: Node) -> bool:
    return isinstance(node, Const) and node.value < 0
