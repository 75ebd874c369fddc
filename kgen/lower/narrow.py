"""Picks the cheapest instructions that provably give the language's 64-bit results.

`abs(a - b)` on uint8 stays within [0, 255], so it is worked out in int32. A sum that may pass
int64 is made to wrap, which C++ does not promise.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kgen.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from kgen.ir.functions import FUNCTIONS
from kgen.ir.nodes import Apply, Cast, Const, Node, Reducer, Slot, Sweep, constant, merges_by, rewrite
from kgen.ir.ranges import Range, exact_range, within
from kgen.ir.scalars import Scalars
from kgen.lower.nest import MAX_BATCH, Field, Fold, Nest, Pick, Position, Read, Scalar, Store
from kgen.lower.ranges import Ranges, updates


def narrow(nest: Nest, scalars: Scalars, place: Callable[[Position], Node]) -> dict[Node, Node]:
    """Maps each node to its narrow form. `place` gives that of a position, in int32 or int64."""
    return rewrite(nest.stores, _Narrower(Ranges(nest.extents, scalars), place).change)


def _fitting(*spans: Range) -> DType:
    return INT32 if all(within(span, INT32.limits) for span in spans) else INT64


def _as(node: Node, dtype: DType) -> Node:
    if isinstance(node, Const):
        return constant(node.value, dtype)
    if isinstance(node, Cast) and node.value.dtype is dtype and node.to is INT64 and dtype is INT32:
        return node.value
    return node if node.dtype is dtype else Cast(dtype, node, dtype)


def _call(name: str, dtype: DType, args: Iterable[Node]) -> Node:
    return Apply(dtype, FUNCTIONS[name], tuple(args))


class _Narrower:
    def __init__(self, ranges: Ranges, place: Callable[[Position], Node]) -> None:
        self.ranges, self.place = ranges, place
        # Sums that are known to stay in range, though their operands' ranges would not show it.
        self.bounded: set[Node] = set()

    def change(self, old: Node, node: Node) -> Node:
        match node:
            case Position():
                return self.place(node)
            case Const() | Scalar() | Read() | Field() | Pick() | Slot() if node.dtype is INT64:
                return replace(node, dtype=_fitting(self.ranges(old)))
            case Cast():
                return self._cast(old, node)
            case Apply():
                assert isinstance(old, Apply)
                return self._apply(old, node)
            case Fold():
                assert isinstance(old, Fold)
                count = math.prod(self.ranges.extents[loop] for loop in old.loops)
                reducer, batch = (
                    _narrow_reducer(old.reducer, self.ranges.inside(old, n))
                    for n in (count, min(count, MAX_BATCH))
                )
                args = tuple(_as(arg, slot.dtype) for arg, slot in zip(node.args, reducer.args, strict=True))
                return replace(node, reducer=reducer, batch=batch, args=args)
            case Store(value=Cast(to=to) as value) if (
                to is node.buffer.dtype and to.size == 2 and to.is_float
            ):
                return replace(node, value=value.value)  # Storing a 16-bit float rounds it.
        return node

    def _cast(self, old: Node, node: Cast) -> Node:
        value, to, span = node.value, node.to, self.ranges(old.children[0])
        if to.is_float and to.size == 2 and value.dtype is not FLOAT32:
            exact = not value.dtype.is_float and within(span, (-(2**24), 2**24))
            source = _as(value, INT64) if value.dtype is INT32 else value
            return replace(
                node, value=_as(value, FLOAT32) if exact else _call("round_to_odd", FLOAT32, [source])
            )
        if node.dtype is not INT64:
            return node
        if not value.dtype.is_float and within(span, to.limits):
            return _as(value, _fitting(span))
        return replace(node, dtype=_fitting(to.limits))

    def _apply(self, old: Apply, node: Apply) -> Node:
        name = node.function.name
        if name == "divide":
            return self._divide_small(old, node) or _divide(node)
        operands = [arg for arg in old.args if arg.dtype is INT64]
        if not operands:
            return node
        spans = [self.ranges(arg) for arg in old.args]
        exact = self.ranges(old) if old.dtype is BOOL or old in self.bounded else exact_range(old, spans)
        dtype = _fitting(exact or INT64.limits, *map(self.ranges, operands))
        overflows = exact is None or not within(exact, INT64.limits)
        args = list(node.args)
        if name in ("add", "subtract", "multiply") and overflows:
            name = f"wrapping_{name}"
        elif name == "negative" and overflows:
            name, args = "wrapping_subtract", [constant(0), *args]
        elif name in ("floor_divide", "remainder") and spans[0][0] >= 0 and spans[1][0] > 0:
            name = "quotient" if name == "floor_divide" else "residue"
        elif name.endswith("shift"):
            dtype = dtype if within(spans[1], (0, 31)) else INT64
            defined = name == "right_shift" or (spans[0][0] >= 0 and not overflows)
            name = f"small_{name}" if defined and within(spans[1], (0, 63)) else name
        typed = (arg if arg.dtype is BOOL else _as(arg, dtype) for arg in args)
        return _call(name, BOOL if old.dtype is BOOL else dtype, typed)

    def _divide_small(self, old: Apply, node: Apply) -> Node | None:
        """A small integer over a constant takes three multiplications, if every case comes out exact."""
        dividend, divisor = old.args
        if not (isinstance(dividend, Cast) and isinstance(divisor, Const) and dividend.to is FLOAT32):
            return None
        low, high = self.ranges(dividend.value)
        if dividend.value.dtype.is_float or high - low > 2**16 or not within((low, high), (-(2**24), 2**24)):
            return None

        def rounded(values: np.ndarray) -> np.ndarray:
            return values.astype(np.float32).astype(np.float64)

        with np.errstate(all="ignore"):
            x, d = np.arange(low, high + 1, dtype=np.float64), np.array(divisor.value)
            reciprocal = rounded(1 / d)
            guess = rounded(x * reciprocal)
            corrected = guess + rounded(x - guess * d) * reciprocal
            # float64 has rounded that sum once already, so both of its neighbours must agree.
            nearby = (np.nextafter(corrected, side) for side in (-np.inf, np.inf))
            exact = d > 0 and all(np.array_equal(rounded(q), rounded(x / d)) for q in nearby)
        return (
            _call("divide_small", FLOAT32, [*node.args, constant(float(reciprocal), FLOAT32)])
            if exact
            else None
        )


def _divide(node: Apply) -> Node:
    """Only a division of each element is worth guarding against zeros, and not one of a total."""
    dividend = node.args[0].value if isinstance(node.args[0], Cast) else node.args[0]
    each = node.dtype is FLOAT32 and dividend.axes and not isinstance(dividend, Field)
    return _call("divide_data", FLOAT32, node.args) if each else node


@lru_cache(maxsize=4096)
def _narrow_reducer(reducer: Reducer, ranges: Ranges) -> Reducer:
    inside = _Narrower(ranges, lambda position: position)
    for i, slot in enumerate(reducer.fields):
        summed = merges_by(reducer, i) == "add" and inside.ranges(slot) != slot.dtype.limits
        inside.bounded.update(rule[i] for rule in updates(reducer) if summed)
    new = rewrite([*reducer.args, *reducer.fields, *reducer.rules], inside.change)

    def slots(old: tuple[Slot, ...]) -> tuple[Slot, ...]:
        return tuple(replace(slot, dtype=new[slot].dtype) for slot in old)

    def rule(old: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(_as(new[node], new[slot].dtype) for node, slot in zip(old, reducer.fields, strict=False))

    return replace(
        reducer,
        args=slots(reducer.args),
        fields=slots(reducer.fields),
        empty=rule(reducer.empty),
        lift=rule(reducer.lift),
        combine=rule(reducer.combine),
        finish=new[reducer.finish],
        sweeps=tuple(Sweep(rule(sweep.step), rule(sweep.then)) for sweep in reducer.sweeps),
        labels=tuple((new[node], label) for node, label in reducer.labels if node in new),
    )
