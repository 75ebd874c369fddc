"""The cheapest order in which to contract several factors, two at a time.

With a[m, k], b[k, n] and v[n], `sum(a * b * v, over=(k, n))` is `dot(a, dot(b, v, over=n), over=k)`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

from kgen.dtypes import BOOL, FLOAT32, INT64
from kgen.ir.nodes import Cast, Node, Reduce, apply, cast, constant, is_call
from kgen.ir.products import axes_of, is_indicator
from kgen.ir.program import Program
from kgen.ir.ranges import within
from kgen.passes.canonical import in_order
from kgen.passes.costs import Costs
from kgen.passes.factor_masks import kept_share
from kgen.target import SCALED_RUN

# With more factors than this, trying every order takes too long, and the last few are taken one at a time.
_MOST_SEARCHED = 6

_Group = tuple[int, ...]


@dataclass(frozen=True)
class _Step:
    """Some of the factors, multiplied together and summed as far as they can be."""

    cycles: float
    axes: frozenset[str]
    # Whether 16 bits hold it, and whether it is only 0 or 1.
    narrow: bool
    indicator: bool
    parts: tuple[_Group, ...] = ()
    # If it is a narrow value times a scale, what that costs. Tensor cores take the value, and scale its sums.
    scaling: float = 0


def times(a: Node, b: Node) -> Node:
    """A mask selects, which keeps a 16-bit factor in 16 bits."""
    if is_indicator(a) and is_indicator(b):
        return cast(apply("logical_and", BOOL, a.children[0], b.children[0]), a.dtype)
    for mask, other in ((a, b), (b, a)):
        if is_indicator(mask):
            return apply("where", a.dtype, mask.children[0], other, constant(0, a.dtype))
    return apply("multiply", a.dtype, a, b)


def cheapest_chain(
    program: Program, costs: Costs, factors: Sequence[Node], over: tuple[str, ...], mask: Node | None
) -> Node:
    """The sum of the factors' product where `mask` holds. Only the last step applies the mask."""
    whole, dtype, size = tuple(range(len(factors))), factors[0].dtype, costs.size
    early = costs.shapes.spanning(over) - (mask.axes if mask else frozenset())

    promotes = dtype is FLOAT32 and not costs.target.is_cpu
    share = kept_share(costs, mask, over) if len(factors) > 2 else 1

    def remaining(group: _Group) -> frozenset[str]:
        """A group's axes, without those that are summed and that no other factor has."""
        others = axes_of(factors[i] for i in whole if i not in group)
        return axes_of(factors[i] for i in group) - ((early - others) if group != whole else {*over})

    def is_steady(scale: frozenset[str], value: frozenset[str]) -> bool:
        """Whether what has these axes stays the same for whole runs of a value's terms."""
        return scale <= value and size((value - scale) & {*over}) % SCALED_RUN == 0

    def scales(scale: _Step, value: _Step) -> bool:
        return bool(value.narrow or value.scaling) and is_steady(scale.axes, value.axes)

    def joined(group: _Group, halves: tuple[_Group, _Group]) -> _Step:
        a, b = map(best, halves)
        points, axes = size(a.axes | b.axes), remaining(group)
        if (a.axes | b.axes) == axes:
            narrow = (a.indicator and b.narrow) or (b.indicator and a.narrow)
            cycles = costs.moving(2 * points * (2 if narrow else dtype.size))
            scaling = a.scaling + b.scaling + cycles if not narrow and (scales(a, b) or scales(b, a)) else 0
            indicator = a.indicator and b.indicator
            return _Step(a.cycles + b.cycles + cycles, axes, narrow, indicator, halves, scaling)
        sides = min(costs.about(a.axes - b.axes), costs.about(b.axes - a.axes))
        cycles = (
            costs.multiplying(points, 2 - a.narrow - b.narrow) * (share if group == whole else 1)
            if sides >= costs.target.product_side
            else costs.computing(2 * points)
        )
        is_promoted = promotes and (a.scaling or b.scaling) and all(x.narrow or x.scaling for x in (a, b))
        if is_promoted and sides >= costs.target.product_side:
            cycles = costs.multiplying(points, 0) * (share if group == whole else 1) - a.scaling - b.scaling
        cycles += costs.storing(axes, dtype) if group != whole else 0
        return _Step(a.cycles + b.cycles + cycles, axes, False, False, halves)

    @cache
    def best(group: _Group) -> _Step:
        if len(group) > 1:
            return min((joined(group, halves) for halves in _halves(group)), key=lambda step: step.cycles)
        factor = factors[group[0]]
        if (axes := remaining(group)) != factor.axes:
            return _Step(0, axes, False, False)
        if is_call(factor, "divide") and costs.widths.holders(factor.children[0])[0].is_float8:
            return _Step(0, axes, False, False, scaling=is_steady(factor.children[1].axes, axes))
        return _Step(0, axes, costs.widths.holders(factor)[0].size <= 2, is_indicator(factor))

    def built(group: _Group) -> Node:
        step = best(group)
        operands = in_order(program, map(built, step.parts)) or [factors[group[0]]]
        summed = tuple(a for a in over if a in axes_of(operands) - step.axes)
        where = mask if group == whole else None
        summed = tuple(a for a in over if a in summed or (where and a in where.axes))
        if not summed:
            return times(*operands) if len(operands) == 2 else operands[0]
        return _sum(costs, operands, summed, where)

    return built(whole)


def _halves(group: _Group) -> Iterator[tuple[_Group, _Group]]:
    if len(group) > _MOST_SEARCHED:
        yield group[:-1], group[-1:]
        return
    for count in range(1, len(group)):
        for second in combinations(group[1:], count):
            yield tuple(i for i in group if i not in second), second


def _sum(costs: Costs, operands: Sequence[Node], over: tuple[str, ...], where: Node | None) -> Node:
    dtype = operands[0].dtype
    if len(operands) == 1:
        return Reduce(dtype, "sum", tuple(operands), over, where)
    casts = (x for x in operands if isinstance(x, Cast) and x.value.dtype is INT64)
    integers = tuple(x.value for x in casts if within(costs.widths.range(x.value), x.to.exact_integers))
    if len(integers) == 2 and dtype.is_float and all(costs.widths.holders(x)[0].size == 1 for x in integers):
        # Bytes that only a moved factor had made floats are multiplied exactly, and faster, as they are.
        return cast(Reduce(INT64, "dot", integers, over, where), dtype)
    return Reduce(dtype, "dot", tuple(operands), over, where)
