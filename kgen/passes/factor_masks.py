"""Keeps the masks by which a matrix product can skip tiles out of its factors, however they are spelt.

sum((k <= m) * a * b, over=k)
dot(a, b, over=k, where=k <= m)
"""

from collections.abc import Sequence

from kgen.dtypes import BOOL, INT64
from kgen.ir.bounds import all_of, solve
from kgen.ir.nodes import TRUE, Index, Node, Reduce, Size, apply, cast, conjuncts, constant, is_call, is_zero
from kgen.ir.products import is_indicator, is_matrix_product
from kgen.passes.costs import Costs


def skipping_tests(
    costs: Costs, factors: Sequence[Node], masks: Sequence[Node], over: tuple[str, ...]
) -> tuple[list[Node], list[Node]]:
    """If the factors are two matrices under such tests: the factors without them, and the tests."""
    parts = [_taken_apart(factor) for factor in factors]
    values = [value for value, _ in parts if value]
    every = dict.fromkeys([*masks, *(test for _, own in parts for test in own)])
    tests = [test for test in every if len(values) == 2 and _skips(costs, test, over)]
    left = (_put_together(value, [t for t in own if t not in tests], factors[0]) for value, own in parts)
    bare = [factor for factor in left if factor]
    if tests and len(bare) == 2 and is_matrix_product(bare, tests, over):
        return bare, tests
    return list(factors), []


def _taken_apart(factor: Node) -> tuple[Node | None, list[Node]]:
    if is_indicator(factor):
        return None, conjuncts(factor.children[0])
    if is_call(factor, "where") and is_zero(factor.children[2]):
        return factor.children[1], conjuncts(factor.children[0])
    return factor, []


def _put_together(value: Node | None, tests: Sequence[Node], like: Node) -> Node | None:
    keep = all_of(tests)
    if value is None:
        return None if keep is TRUE else cast(keep, like.dtype)
    return apply("where", like.dtype, keep, value, constant(0, like.dtype))


def _skips(costs: Costs, test: Node, over: tuple[str, ...]) -> bool:
    """Whether it bounds a summed axis, or stays the same along a long run of them."""
    summed = [axis for axis in over if axis in test.axes]
    if summed and costs.size({*over} - test.axes) >= costs.target.long_section:
        return True
    return any(solve(test, Index(INT64, axis), costs.widths.range) for axis in summed)


def kept_share(costs: Costs, mask: Node | None, over: tuple[str, ...]) -> float:
    """About what share of its terms a product takes, if each row keeps a run of some outer summed axes."""
    outer = mask.axes & {*over} if mask else frozenset()
    if not (mask and outer and costs.size({*over} - outer) >= costs.target.long_section):
        return 1
    solved = (solve(mask, Index(INT64, axis), costs.widths.range) for axis in sorted(mask.axes))
    return 1 / costs.size(outer) if any(own.lower and own.upper and own.axes for own in solved) else 1


def selects_any(costs: Costs, mask: Node, over: tuple[str, ...]) -> Node:
    """Whether the mask holds anywhere along these axes. Bounds tell that without a loop."""
    axes, ranges = tuple(axis for axis in over if axis in mask.axes), costs.widths.range
    if len(axes) == 1 and costs.size(axes) > costs.target.unrolled_points:
        bounds = solve(mask, Index(INT64, axes[0]), ranges)
        if bounds and not bounds.rest:
            start, stop = bounds.clamped(Size(INT64, axes[0]), ranges)
            return TRUE if ranges(start)[1] < ranges(stop)[0] else apply("less", BOOL, start, stop)
    return Reduce(BOOL, "any", (mask,), axes) if axes else mask
