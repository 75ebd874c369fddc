"""Float32 factors as sums of bfloat16 parts, which tensor cores can multiply.

A factor is scaled up first, so that the last bit of the smallest float32 is a normal bfloat16 and every part
is exact. What that overflows shows as a sum that is not finite, and kernels work those out again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, GROUPS, DType
from kgen.ir.bits import made_of_bits
from kgen.ir.nodes import Apply, Cast, Const, Node, apply, cast, constant, is_call, walk
from kgen.ir.ranges import within
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Buffer, Nest, Read, Store, dense_strides, pitch, position
from kgen.lower.ranges import Ranges

# A factor in parts is scaled by this power of two.
SCALE_EXPONENT = 23
MOST_PARTS = 3
_FLOAT8S = frozenset(GROUPS["float8s"])


@dataclass(frozen=True, eq=False, repr=False)
class Parted(Node):
    """`value`, whose parts an earlier nest has stored, largest first. They lack a scale that sums get."""

    value: Node
    # Each is a read, which may be zero outside a guard.
    parts: tuple[Node, ...]


def exact_halves(value: Node, ranges: Ranges) -> set[DType]:
    """The 16-bit float types that are known to hold a float32 value exactly."""
    halves = {FLOAT16, BFLOAT16}
    match value:
        case Read():
            return halves if value.buffer.dtype.is_float8 else halves & {value.buffer.dtype}
        case Const():
            return {half for half in halves if half.represents(value.value)}
        case Cast() if value.to in halves:
            return {value.to}
        case Cast() if not value.value.dtype.is_float:
            return {h for h in halves if within(ranges(value.value), h.exact_integers)}
        case Apply() if is_call(value, "where", "minimum", "maximum", "abs", "negative"):
            return halves.intersection(
                *(exact_halves(arg, ranges) for arg in value.args if arg.dtype is not BOOL)
            )
    return halves if exact_float8s(value) else set()


def exact_float8s(value: Node) -> set[DType]:
    """The float8 types that a value comes from, and that hold it still. A constant only goes along."""
    match value:
        case Read():
            return {value.buffer.dtype} & _FLOAT8S
        case Cast():
            return {value.to} & _FLOAT8S
        case Apply() if is_call(value, "where", "minimum", "maximum", "abs", "negative"):
            args = [arg for arg in value.args if arg.dtype is not BOOL]
            found = [exact_float8s(arg) for arg in args if not isinstance(arg, Const)]
            constants = [arg.value for arg in args if isinstance(arg, Const)]
            common = set.intersection(*found) if found else set()
            return {dtype for dtype in common if all(map(dtype.represents, constants))}
    return {dtype for dtype in _FLOAT8S if made_of_bits(value, dtype)}


def parts_needed(value: Node, ranges: Ranges) -> int:
    """The bfloat16 parts that hold a float32 value exactly. One part is the value itself, unscaled."""
    if BFLOAT16 in exact_halves(value, ranges):
        return 1
    return max(math.ceil(_significant_bits(value, ranges) / BFLOAT16.precision), 2)


def _significant_bits(value: Node, ranges: Ranges) -> int:
    """A product has no more than its factors have together, so that of two bfloat16 values has 16."""
    bits: dict[Node, int] = {}
    for node in walk([value], lambda node: not is_call(node, "multiply", "where")):
        if is_call(node, "multiply"):
            bits[node] = min(sum(bits[factor] for factor in node.children), FLOAT32.precision)
        elif is_call(node, "where"):
            bits[node] = max(bits[choice] for choice in node.children[1:])
        elif node.dtype is FLOAT32:
            bits[node] = min(dtype.precision for dtype in (FLOAT32, *exact_halves(node, ranges)))
        else:
            bits[node] = 0  # A condition.
    return bits[value]


def part_pairs(parts: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of parts whose products reach into a float32's precision.

    The smallest come first, so that the largest are rounded once.
    """
    pairs = [(a, b) for a in range(parts[0]) for b in range(parts[1]) if a + b < MOST_PARTS]
    return sorted(pairs, key=lambda pair: (-sum(pair), -max(pair), -pair[0]))


def store_parts(
    nest: Nest, value: Node, outer: Sequence[str], line: Sequence[str], dtype: DType, count: int, name: str
) -> tuple[Nest, Parted]:
    """A nest that stores a factor's parts, contiguous along the loops of `line`, and what reads them.

    One part is the factor itself.
    """
    outer, line = ([loop for loop in loops if loop in value.axes] for loops in (outer, line))
    apart = pitch(nest.points(line), dtype)
    strides = [
        *(apart * stride for stride in dense_strides(nest.extents[loop] for loop in outer)),
        *dense_strides(nest.extents[loop] for loop in line),
    ]
    at = position(0, zip((*outer, *line), strides, strict=True))
    rest = apply("multiply", FLOAT32, value, constant(2.0**SCALE_EXPONENT, FLOAT32)) if count > 1 else value
    stores = []
    for number in range(count):
        part = cast(rest, dtype)
        stores.append(Store(dtype, Buffer(name.format(number + 1), dtype), at, part))
        rest = apply("subtract", value.dtype, rest, part)
    storing = simplify_loops(replace(nest, parallel=(*outer, *line), row=(), stores=tuple(stores)))
    return storing, Parted(value.dtype, value, tuple(Read(value.dtype, store.buffer, at) for store in stores))
