"""Evaluates a Program as a function of real numbers: at one point, and then near it.

Near the point, whatever moves only in steps keeps its value: integers, comparisons, `floor` and its kind,
and `stop_gradient`. Otherwise a fine staircase would look like a slope.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from kgen.dtypes import FLOAT32, Array
from kgen.ir.functions import Rule
from kgen.ir.nodes import Apply, At, Cast, Input, Node, Ordering, Put, Reducer, RowOp, is_call
from kgen.verify.reference import Arguments, Evaluator

# Some tens of roundings in float64, and a few in float32.
_SHAKE, _FLOAT32_SHAKE = 2.0**-48, 2.0**-22
# Past this or its reciprocal, a right formula for a slope may overflow.
_HUGE = 1e60
# A wave that moves further than this in one step may come back to any value.
_MOST_PHASE = 0.1
_TAKE_INFINITIES = ("add", "subtract", "negative", "minimum", "maximum", "exp", "exp2")


def _is_held(node: Node) -> bool:
    if not node.dtype.is_float or isinstance(node, Cast):
        return not (node.dtype.is_float and node.children[0].dtype.is_float)
    rounds = isinstance(node, Apply) and node.function.rule is Rule.ROUNDING
    return rounds or is_call(node, "sign", "floor_divide", "stop_gradient")


class Point(Evaluator):
    """`floats` has the float inputs in float64, and no cast between floats rounds."""

    def __init__(self, arguments: Arguments, floats: Mapping[str, Array]) -> None:
        super().__init__(arguments)
        self.floats = floats
        # Each value with its operands, in order. A reducer's rules are there many times.
        self.trace: list[tuple[Array, list[Array]]] = []

    def results(self, names: Sequence[str]) -> list[Array]:
        outputs = self.arguments.program.outputs
        values = [x.astype(np.float64) for x in self.of([outputs[name].value for name in names])]
        return [self.grid.to_output(n, x, outputs[n].axes) for n, x in zip(names, values, strict=True)]

    def _evaluate(self, node: Node) -> Array:
        if isinstance(node, Input) and node.dtype.is_float:
            return self.grid.from_input(node.name, self.floats[node.name], node.declared)
        return super()._evaluate(node)

    def scalar(self, node: Node, values: Mapping[Node, Array]) -> Array:
        is_exact = isinstance(node, Cast) and not _is_held(node)
        return values[node.children[0]] if is_exact else super().scalar(node, values)

    def settled(self, node: Node, value: Array, operands: Mapping[Node, Array]) -> Array:
        value = super().settled(node, value, operands)
        self.trace.append((value, [] if node.uniform else [operands[child] for child in node.children]))
        return value


class Nearby(Point):
    """The same results as a Point has worked out, with these inputs changed."""

    def __init__(self, point: Point, changed: Mapping[str, Array] = {}) -> None:
        super().__init__(point.arguments, {**point.floats, **changed})
        self.at_point = iter(point.trace)

    def settled(self, node: Node, value: Array, operands: Mapping[Node, Array]) -> Array:
        before, old = next(self.at_point)
        if _is_held(node):
            return before
        new = [] if node.uniform else [operands[child] for child in node.children]
        if new and is_call(node, "remainder"):
            value = before + np.where(np.isinf(old[1]), 0, (old[1] - new[1]) * (old[0] // old[1]))
            value = value + (new[0] - old[0])
        if new and is_call(node, "sin", "cos", "tan"):
            value = np.where(np.abs(new[0] - old[0]) < _MOST_PHASE, value, np.nan)
        return self.changed(node, self.typed(value, node.dtype), new)

    def changed(self, node: Node, value: Array, operands: Sequence[Array]) -> Array:
        return value


class Shaken(Nearby):
    """With every rounding made larger, to see how far they reach. With `constants`, float32 ones are too."""

    def __init__(self, point: Point, random: np.random.Generator, constants: bool) -> None:
        super().__init__(point)
        self.random, self.constants = random, constants

    def changed(self, node: Node, value: Array, operands: Sequence[Array]) -> Array:
        shake = _SHAKE
        if node.uniform:
            is_whole = value % 1 == 0 and abs(value) < 2**FLOAT32.precision
            shake = (
                0 if is_whole or not self.constants else _FLOAT32_SHAKE if node.dtype is FLOAT32 else shake
            )
        sizes = self.random.uniform(0.5, 1.5, value.shape)
        return np.asarray(
            value * (1 + shake * np.where(self.random.random(value.shape) < 0.5, sizes, -sizes))
        )


class Singular(Nearby):
    """Gives NaN wherever the chain rule may meet an infinite slope, and only `where` hides that again."""

    def changed(self, node: Node, value: Array, operands: Sequence[Array]) -> Array:
        if isinstance(node, At | Put):
            return np.where(any(np.isnan(operand).any() for operand in operands), np.nan, value)
        if node.uniform or not isinstance(node, Apply) or is_call(node, "where"):
            return value
        size, is_infinite = np.abs(value), np.any(np.isinf(np.broadcast_arrays(*operands)), 0)
        is_scaled = is_call(node, "multiply", "divide") and node.args[1].uniform
        singular = np.where(
            is_infinite,
            not (is_scaled or is_call(node, *_TAKE_INFINITIES)),
            (size > _HUGE) | ((size < 1 / _HUGE) & ((size > 0) | is_call(node, "hypot"))),
        )
        for i, (arg, x) in enumerate(zip(node.args, operands, strict=True)):
            singular = singular | np.isnan(x)
            step = np.maximum(np.abs(x) * _SHAKE, _HUGE**-3)
            for moved in (x - step, x + step) if arg.dtype.is_float and not arg.uniform else ():
                slope = (node.function.numpy(*operands[:i], moved, *operands[i + 1 :]) - value) / step
                singular = singular | ~(is_infinite | (np.abs(slope) < _HUGE))
        return np.where(singular, np.nan, value)

    def _reduce(self, node: RowOp, args: list[Array], mask: Array) -> Array:
        found = super()._reduce(node, args, mask)
        if not node.dtype.is_float:
            return found
        rows = np.any([np.isnan(arg) & mask for arg in args], (0, -1))
        singular = rows[..., None] if node.into else rows
        if not (node.how in ("min", "max") or isinstance(node, Ordering) or isinstance(node.how, Reducer)):
            singular = singular | ((np.abs(found) > _HUGE) & ((found > 0) | (node.how != "logsumexp")))
        return np.where(singular | ((found == 0) & (node.how == "std")), np.nan, found)
