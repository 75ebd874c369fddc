"""The gradients of the built-in reductions and orderings."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from kgen.dtypes import BFLOAT16, BOOL, INT64, DType
from kgen.gradients.adjoints import Adjoint, opposite
from kgen.gradients.pointwise import formula
from kgen.gradients.tape import Axes, Share, adjoint_at, flat_index, moved
from kgen.ir.algebra import ONE, ZERO, minus, plus
from kgen.ir.bounds import all_of
from kgen.ir.exponentials import selected
from kgen.ir.nodes import (
    TRUE,
    Const,
    Index,
    Node,
    Ordering,
    Reduce,
    RowOp,
    Scan,
    apply,
    cast,
    constant,
)
from kgen.ir.products import count_of, has_matrix_product, terms_of
from kgen.ir.widths import WidthsInAnyCall

_NONE = constant(-1)


def through_reduction(node: Reduce, adjoint: Adjoint) -> Iterator[Share]:
    x, dtype = node.args[0], node.dtype
    if node.empty and node.empty.dtype.is_float:
        yield node.empty, adjoint.where(_is_empty(node), soft=True), node.axes
    if x.dtype is not dtype:
        return
    if has_matrix_product([node]):
        adjoint = _as_factor(adjoint.hardened(), half_type(node))
    adjoint = adjoint.where(node.where)
    match node.how:
        case "mean":
            adjoint = adjoint.divided(cast(apply("maximum", INT64, _count(node), ONE), dtype))
        case "var" | "std":
            mean = Reduce(dtype, "mean", (x,), node.over, node.where)
            names = {"count": cast(_count(node), dtype), "ddof": node.ddof or constant(0, dtype), "f": node}
            adjoint = adjoint.times(formula("2 / maximum(count - ddof, 0)", dtype, **names))
            if node.how == "std":
                adjoint = adjoint.where(formula("f != 0", dtype, f=node), soft=True)
                adjoint = adjoint.divided(formula("2 * f", dtype, f=node))
            adjoint = adjoint.times(apply("subtract", dtype, x, mean))
        case "min" | "max":
            adjoint = adjoint.where(_is_tied(x, node), soft=True).divided(cast(_ties(node), dtype))
        case "logsumexp":
            adjoint = adjoint.times(formula("exp(x - f)", dtype, x=x, f=node))
        case "prod":
            adjoint = adjoint.times(_product_of_others(node))
    yield x, adjoint, node.axes.union(node.over)


def _count(node: RowOp) -> Node:
    return Reduce(INT64, "sum", (ONE,), node.over, node.where) if node.where else count_of(node.over)


def _is_tied(x: Node, extreme: Reduce) -> Node:
    return formula("x == f or isnan(x)", extreme.dtype, x=x, f=extreme)


def _ties(extreme: Reduce) -> Node:
    """The fills of a mask tie all together or not at all, so they are counted with no loop over them."""
    x = extreme.args[0]

    def count(*tests: Node) -> Node:
        return _count(replace(extreme, where=all_of([extreme.where or TRUE, *tests])))

    if not (found := selected(x, lambda fill: isinstance(fill, Const) and math.isinf(fill.value))):
        return count(_is_tied(x, extreme))
    keep, value = found
    fill = x.children[2 if value is x.children[1] else 1]
    fills = apply("where", INT64, _is_tied(fill, extreme), minus(_count(extreme), count(*keep)), ZERO)
    return plus(count(*keep, _is_tied(value, extreme)), fills)


def _is_empty(node: RowOp) -> Node:
    return apply("equal", BOOL, _count(node), ZERO)


def half_type(product: Reduce) -> DType | None:
    """The 16-bit type that holds both matrices of each of its terms."""
    widths, found = WidthsInAnyCall(), set[DType | None]()
    for term in terms_of(product, absorbs=False):
        summed = [factor for factor in term.factors if not factor.axes.isdisjoint(term.over)]
        for a, b in combinations(summed, 2):
            if a.axes - b.axes and b.axes - a.axes:
                both = (
                    dtype for dtype in widths.holders(a) if dtype in widths.holders(b) and dtype.size == 2
                )
                found.add(next(both, None))
    return found.pop() if len(found) == 1 and product.dtype.size == 4 else None


def _as_factor(adjoint: Adjoint, half: DType | None) -> Adjoint:
    """Rounded for the tensor cores. Float16 has so little range that its scales must come first."""
    if half is None:
        return adjoint
    scales = tuple(step for step in adjoint.steps if not step[1].axes)
    rest = [step for step in adjoint.steps if step not in scales]
    if not rest or (
        len(rest) == 1 and rest[0][0] == "multiply" and half in WidthsInAnyCall().holders(rest[0][1])
    ):
        return adjoint
    if half is not BFLOAT16:
        scales, rest = (), [*adjoint.steps]
    # A reciprocal's error is lost in the rounding, and it is worked out once for many elements.
    widest = max(len(node.axes) for _, node in rest)
    steps = [
        ("multiply", formula("1 / x", node.dtype, x=node))
        if how == "divide" and len(node.axes) < widest
        else (how, node)
        for how, node in rest
    ]
    # What the forward pass made comes first, since other gradients share its product.
    steps.sort(key=lambda step: step[1].depth)
    rounded = cast(Adjoint(adjoint.dtype, tuple(steps)).product(), half)
    return replace(adjoint, steps=(("multiply", rounded), *scales), implied=frozenset())


def _product_of_others(node: Reduce) -> Node:
    x, dtype, mask = node.args[0], node.dtype, node.where or TRUE
    if mask.axes <= x.axes:
        before, after = (
            Scan(dtype, "prod", (x,), node.over, node.where, None, back, True) for back in (False, True)
        )
        return apply("multiply", dtype, before, after)
    # A scan would run through all the entries for each bin.
    is_zero = formula("x == 0", dtype, x=x)
    zeros, others = (replace(node, where=all_of([mask, test])) for test in (is_zero, opposite(is_zero)))
    names = {"x": x, "zeros": zeros, "others": others, "count": cast(_count(zeros), dtype)}
    # The other of two zeros is written as their sum less this one, for the sake of its own derivative.
    text = (
        "others / x * zeros if x != 0 else others if count == 1 else others * (both - x) if count == 2 else 0"
    )
    return formula(text, dtype, both=replace(zeros, how="sum"), **names)


def through_ordering(node: Ordering, adjoint: Adjoint, axes: Axes) -> Iterator[Share]:
    x, dtype, whole = node.args[0], node.dtype, node.kept.union(node.over)
    place = flat_index(node.over)
    indices = replace(
        node, dtype=INT64, how=f"arg{node.how}", empty=_NONE if node.where or node.empty else None
    )
    if node.empty:
        is_past = apply("greater_equal", BOOL, flat_index(node.ranks), _count(node))
        yield node.empty, adjoint.where(is_past, soft=True), node.axes
    if x.dtype is not dtype:
        return
    if node.how == "median":
        # The two middle elements are the nearest to it from either side, and a NaN is on both.
        lower, upper = (
            Reduce(
                INT64,
                how,
                (x,),
                node.over,
                all_of([node.where or TRUE, formula(side, dtype, x=x, f=node)]),
                _NONE,
            )
            for how, side in (("argmax", "not x > f"), ("argmin", "not x < f"))
        )
        for middle in lower, upper:
            half = adjoint.where(node.where).where(apply("equal", BOOL, middle, place), soft=True)
            yield x, half.times(constant(0.5, dtype)), whole
    elif node.how == "mode":
        yield x, adjoint.where(node.where).where(apply("equal", BOOL, indices, place), soft=True), whole
    elif node.ranks == node.over[:1] == node.over and not node.where:
        # Sorting a permutation inverts it, and takes less memory than a scatter.
        rank = Ordering(INT64, "argsort", (indices,), node.over, ranks=node.over)
        yield x, adjoint_at(adjoint, {node.over[0]: rank}), whole
    else:
        twins: dict[str, Node] = {}
        for axis in (axis for axis in node.ranks if axis in node.over):
            twins[axis] = Index(INT64, axes.twin(axis, (min(twin.axes) for twin in twins.values())))
        ranks = [min(twins[axis].axes) if axis in twins else axis for axis in node.ranks]
        is_chosen = apply("equal", BOOL, moved([indices], twins)[indices], place)
        yield x, adjoint_at(adjoint, twins).where(is_chosen, soft=True).summed(ranks).where(node.where), whole
